import warnings
from functools import lru_cache
from typing import NamedTuple

import pytest

from cubek import Blueprint, CubekWarning, MatmulProblem
from cubek.core.routine import gather

_gathered = lru_cache(256)(gather)


class Run(NamedTuple):
    problem: MatmulProblem
    blueprint: Blueprint


@pytest.fixture(autouse=True)
def fresh_runtime(monkeypatch):
    """As in a new process, with one thread, and with any unexpected warning of ours an error."""
    import torch

    from cubek.kernels.discovery import current_toolchain, find_device
    from cubek.runtime.dispatch import first_check, serving
    from cubek.runtime.sources.built_in import DefaultPlanner
    from cubek.runtime.sources.store import default_table

    if not find_device("cpu").hardware.features:
        pytest.skip("this CPU has no AVX2, AVX-512 or NEON")
    monkeypatch.setattr(serving, "current", serving.Serving(DefaultPlanner(default_table), {}))
    monkeypatch.setattr(first_check, "_verdicts", {})
    monkeypatch.setattr(first_check, "_turned_away", set())
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with warnings.catch_warnings():
        warnings.simplefilter("error", CubekWarning)
        yield
    torch.set_num_threads(threads)
    current_toolchain.cache_clear()


@pytest.fixture(autouse=True)
def remembered_listings(monkeypatch):
    """These tests plan the same few problems again and again, and none changes how."""
    monkeypatch.setattr(
        "cubek.kernels.selection.gather",
        lambda routines, *subject, **options: _gathered(tuple(routines), *subject, **options),
    )


@pytest.fixture
def no_first_checks(monkeypatch):
    """Every binary passes without running, for tests that count launches or compute nothing."""
    monkeypatch.setattr("cubek.runtime.dispatch.first_check._check", lambda *_: None)


@pytest.fixture
def runs(monkeypatch, no_first_checks):
    """Each launch of one of our kernels, as it ends. The vendor's calls are not among them."""
    from cubek.kernels import selection

    record, prepare = [], selection.prepare

    def recording_prepare(device, problem, blueprint, geometry):
        launch = prepare(device, problem, blueprint, geometry)

        def recording_launch(*operands, **out):
            out = launch(*operands, **out)
            record.append(Run(problem, blueprint))
            return out

        return launch if blueprint.is_vendor else recording_launch

    monkeypatch.setattr(selection, "prepare", recording_prepare)
    return record


@pytest.fixture
def raw_kernels(monkeypatch, runs):
    """Every strategy runs every convolution, by a stand-in that is recorded in `runs`."""
    from cubek.kernels import selection
    from tests.runtime.conv_operands import RAW, raw_launch

    def prepare(device, problem, blueprint, geometry):
        def launch(a, b, *rest, out=None):
            assert device.hardware.kind == "cpu" or a.data_ptr() % 16 == b.data_ptr() % 16 == 0
            runs.append(Run(problem, blueprint))
            return raw_launch(problem)(a, b, *rest)

        return launch

    monkeypatch.setattr(selection, "infer", lambda *_: RAW)
    monkeypatch.setattr(selection, "force", lambda device, problem, blueprint: blueprint)
    monkeypatch.setattr(selection, "prepare", prepare)
