"""A copy of the package that a test may edit, and run in a fresh interpreter."""

import ast
import json
import shutil

from tests.lookup.child_python import ROOT, run_python


class Tree:
    def __init__(self, folder):
        self.folder = folder
        shutil.copytree(
            ROOT / "cubek", folder / "cubek"
        )  # its bytecode too, which an edit outdates

    def file(self, name):
        return self.folder / "cubek" / name

    def replace(self, name, old, new):
        text = self.file(name).read_text()
        assert old in text
        self.file(name).write_text(text.replace(old, new))

    def append(self, name, text):
        with self.file(name).open("a") as file:
            file.write(text)

    def rewrite(self, name, change):
        """`change` edits a Python file's syntax tree. Its comments and layout are lost."""
        tree = ast.parse(self.file(name).read_text())
        change(tree)
        self.file(name).write_text(ast.unparse(tree) + "\n")

    def run(self, code, *arguments, **environment):
        """The JSON on the last line that `code` prints."""
        places = {"PYTHONPATH": f"{self.folder}:{ROOT}", "PYTHONSAFEPATH": "1"}
        printed = run_python(code, *arguments, **places, OMP_NUM_THREADS="1", **environment)
        return json.loads(printed.splitlines()[-1])
