"""A microkernel that another package registers."""

import shutil
from pathlib import Path

import pytest

import cubek
from cubek.kernels import plugins, selection
from cubek.kernels.discovery import find_device

pytestmark = pytest.mark.torch

PROBLEM = cubek.MatmulProblem(40, 24, 16)


@pytest.fixture
def install(tmp_path, monkeypatch):
    def register(target):
        shutil.copy(Path(__file__).with_name("row_blocks.py"), tmp_path)
        (info := tmp_path / "row_blocks-0.dist-info").mkdir()
        (info / "METADATA").write_text("Name: row_blocks\nVersion: 0\n")
        (info / "entry_points.txt").write_text(f"[cubek.microkernels]\nrows = {target}\n")
        monkeypatch.syspath_prepend(tmp_path)
        plugins.installed.cache_clear()

    yield register
    plugins.installed.cache_clear()


def test_it_serves_by_name_on_strided_operands(install):
    import torch

    install("row_blocks:RowBlocks")
    a, b = torch.randn(3, 40, 20)[..., 2:18], torch.randn(3, 24, 16).mT
    torch.testing.assert_close(cubek.matmul(a, b, strategy="plugin_rows"), a @ b)


def test_a_sweep_checks_and_times_it(install):
    from cubek.autotune.workers.build_pool import BuildPool
    from cubek.autotune.workers.local_executor import LocalExecutor

    device = find_device("cpu")
    before = device.toolchain()
    install("row_blocks:RowBlocks")
    assert device.toolchain().source != before.source
    offered = [each.blueprint for each in selection.offer(device, PROBLEM).candidates]
    theirs = [each for each in offered if each.strategy == "plugin_rows"]
    assert sorted(each.knobs["rows"] for each in theirs) == [8, 32]
    executor = LocalExecutor(device, BuildPool())
    try:
        assert [t.state for t in executor.trials(PROBLEM, theirs, lambda: None)] == ["ok", "ok"]
    finally:
        executor.close()


def test_a_broken_one_is_left_out_with_a_warning(install):
    install("row_blocks:Size")
    with pytest.warns(cubek.CubekWarning, match="rows .* is left out: it lacks DECLINE"):
        assert "plugin_rows" not in selection.strategy_names()
