"""A command loads only what it needs, since torch alone takes seconds."""

import pytest

from cubek.core.toolchain import version_of
from cubek.kernels.discovery import current_toolchain, find_device
from tests.lookup.child_python import ROOT, run_python

_LOADED = """
import atexit, sys
from cubek.cli.tune import main
atexit.register(lambda: print(*{"torch", "triton", "fastapi"} & sys.modules.keys()))
main()
"""


@pytest.mark.parametrize("command", ["show", "export --from"])
def test_judging_a_table_imports_no_framework(command, tmp_path):
    output = [tmp_path / "out.json"] * command.startswith("export")
    printed = run_python(_LOADED, *command.split(), ROOT / "tests/formats/table_v1.json", *output)
    assert printed.splitlines()[-1] == ""


@pytest.mark.torch
@pytest.mark.triton
def test_the_versions_that_are_read_are_those_of_an_import():
    import torch
    import triton

    toolchain = current_toolchain(find_device("h100").hardware)
    assert toolchain.torch == str(torch.__version__)
    assert toolchain.compiler == f"triton {triton.__version__}"


def test_a_version_that_is_computed_is_imported(tmp_path, monkeypatch):
    (tmp_path / "computed_version.py").write_text("__version__ = '1.0'\n__version__ += '+git'\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert version_of("computed_version", "computed_version.py") == "1.0+git"
    assert version_of("no_such_package") is None
