"""A built wheel, unpacked elsewhere and used from another folder."""

import json
import os
import subprocess
import sys
import zipfile
from configparser import ConfigParser
from pathlib import Path

import pytest

from tests.cli.commands import MODULES

USE = """
import gc, json, sys
gc.disable()
import cubek
from cubek.db.store import Store
from cubek.kernels.discovery import find_device
from cubek.workloads.sources import read_source
from cubek.workloads.sources import suite_files
import cubek.cli.run, cubek.cli.tune

assert Store("new.db").trial_states() == {}
suites = {name: len(read_source(name, {})) for name in suite_files()}
modules = [m.__file__ for name, m in sys.modules.items() if name.split(".")[0] == "cubek"]
sources = [str(path) for path in find_device("cpu").source_files() if path.suffix != ".py"]
files = [*modules, *sources, *map(str, suite_files().values())]
print(json.dumps({"suites": suites, "files": files, "sources": sources}))
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory, pytestconfig):
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    subprocess.run(build, cwd=pytestconfig.rootpath, check=True, capture_output=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


def test_it_finds_its_suites_kernel_source_and_migrations(site, tmp_path, pytestconfig):
    environment = os.environ | {"PYTHONPATH": str(site)}
    printed = subprocess.check_output([sys.executable, "-c", USE], cwd=tmp_path, env=environment)
    found, root = json.loads(printed), pytestconfig.rootpath
    assert [file for file in found["files"] if not file.startswith(str(site))] == []
    assert set(found["suites"]) == {path.stem for path in root.glob("configs/*.toml")}
    assert found["suites"]["demo"] > 0
    shipped = {Path(file).relative_to(site) for file in found["sources"]}
    assert shipped == {path.relative_to(root) for path in root.glob("cubek/**/*.[ch]")}


def test_it_declares_both_commands(site):
    entry_points = ConfigParser()
    entry_points.read(site.glob("*.dist-info/entry_points.txt"))
    expected = {command: f"{module}:main" for command, module in MODULES.items()}
    assert dict(entry_points["console_scripts"]) == expected
