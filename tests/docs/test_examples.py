"""Every example in the README and the manual runs, as a user would type it."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from cubek.service.access import Role
from cubek.workloads.sources import read_source
from tests.service.running import service
from tests.warm_python import WARM_UNDER, warm_folder

ROOT = Path(__file__).parents[2]
README, PAGES = ROOT / "README.md", sorted((ROOT / "docs").glob("*.md"))

pytestmark = [pytest.mark.torch, pytest.mark.triton]


def blocks(page):
    """The name that the page says to save each under, if any; its language; and its text."""
    return re.findall(
        r"(?ms)(?:Save this as `([\w.]+)`:\n\n)?^```(\w*)\n(.*?)^```$", page.read_text()
    )


def run_examples(page, folder, **more):
    """Its data comes first, as `shapes.toml` or `shapes.csv`, since a command may name it."""
    environment = os.environ | {
        "XDG_DATA_HOME": str(folder / "data"),
        "CUBEK_DB": str(folder / "store.db"),
        "CUBEK_LOCKS": str(folder / "locks"),
        "PATH": os.pathsep.join([str(warm_folder()), os.environ["PATH"]]),
        **WARM_UNDER,
        **more,
    }
    # The README's programs start afresh, so that one path has all of a user's imports.
    python = sys.executable if page == README else warm_folder() / "python"
    for name, language, text in blocks(page):
        if name:
            (folder / name).write_text(text)
        elif language in ("toml", "csv"):
            (data := folder / f"shapes.{language}").write_text(text)
            assert read_source(str(data))
    for name, language, text in blocks(page):
        if name or language not in ("sh", "python"):
            continue
        (script := folder / f"example.{language}").write_text(f"{text}\n")
        command = ["bash", "-e", script] if language == "sh" else [python, script]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, f"{text}\n{done.stderr}"


@pytest.fixture(scope="module")
def after_the_readme(tmp_path_factory):
    run_examples(README, folder := tmp_path_factory.mktemp("readme"))
    return folder


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_pages_examples_run_where_the_readmes_left_off(page, after_the_readme, tmp_path):
    folder = shutil.copytree(after_the_readme, tmp_path / "folder")
    if not any("CUBEK_SERVER" in text for *_, text in blocks(page)):
        return run_examples(page, folder)
    with service(folder / "store.db", {Role.WRITE: "secret"}) as client:
        run_examples(page, folder, CUBEK_SERVER=client.url, CUBEK_TOKEN="secret", no_proxy="*")


@pytest.mark.parametrize("page", [README, *PAGES], ids=lambda page: page.stem)
def test_only_output_installs_and_benchmarks_are_left_unrun(page):
    for _, language, text in blocks(page):
        assert language in ("sh", "python", "toml", "csv", "console", "text", "json")
        for line in text.splitlines() if language == "console" else ():
            program, argument, *_ = line.replace(" -m ", " ").split()
            script = ROOT / f"{argument.replace('.', '/')}.py"
            assert program in ("make", "pip") or script.is_file(), line


@pytest.mark.parametrize("page", [README, *PAGES], ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?ms)^```.*?^```$", "", page.read_text())
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            slugs = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert anchor in slugs, f"{file}#{anchor}"
