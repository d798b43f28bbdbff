"""What a sweep says that its winners would save."""

import inspect

import pytest

from cubek import MatmulProblem
from cubek.cli.problems import read_workload
from cubek.core.result import Timing
from cubek.db.store import Store
from cubek.report.savings import savings
from cubek.workloads.ranges import ShapeRange, Span
from cubek.workloads.toml_file import write_sweep_file
from cubek.workloads.work import Work
from tests.cli.commands import call

pytestmark = pytest.mark.torch

WON, LOST, FAILED = (MatmulProblem(m, 24, 16) for m in (8, 9, 10))
WORKS = [Work(WON, 100), Work(LOST, 2000), Work(FAILED, 7)]


@pytest.fixture
def results(single_threaded):
    """Ours takes 10 us for both. Torch takes 100 us for one and 5 us for the other."""
    from cubek.kernels.discovery import find_device
    from tests.runtime.tables import cpu_blueprint, result

    hardware, ours = find_device("cpu").hardware, cpu_blueprint()
    return [result(hardware, WON, ours), result(hardware, LOST, ours, vendor=Timing(5.0, 0.0))]


def test_each_gain_is_weighed_by_its_calls(results):
    (saving,) = savings(results, WORKS, 90_000)
    assert str(saving).endswith(
        "expect to save 9.0 ms: 45% of the 20.0 ms that 2,100 calls take untuned, and "
        "10% of the 90.0 ms that the captured program ran from its first call to its last; "
        "7 more calls were not timed"
    )


def test_a_ranges_points_count_only_where_a_capture_counted_them(results):
    works = [Work(WON, 100, ranges=(ShapeRange(LOST, ((0, Span(8, 9)),)),))]
    assert savings(results, works, None) == []
    assert savings(results, works, 90_000)[0].saved_us == 9000


def test_a_capture_that_outran_this_device_gives_no_share(results):
    (saving,) = savings(results, WORKS, 1000)
    assert saving.captured_share is None and "captured" not in str(saving)


def test_the_program_has_a_time_only_if_every_source_is_a_capture(tmp_path):
    def captured_us(sources):
        unset = dict.fromkeys(inspect.signature(read_workload).parameters)
        return read_workload(**unset | {"sources": sources}).captured_us

    captured, typed = tmp_path / "captured.toml", tmp_path / "typed.toml"
    write_sweep_file(captured, WORKS, captured_us=40)
    write_sweep_file(typed, WORKS)
    assert captured_us([str(captured)] * 2) == 80
    assert captured_us([str(captured), str(typed)]) is None
    assert captured_us([str(captured), "resnet50"]) is None


def test_a_sweep_reports_it(results, tmp_path, monkeypatch):
    from cubek.autotune.sweep.run import Report
    from cubek.autotune.sweep.tuner import Outcome

    report = Report([Outcome(each, 0) for each in results])
    monkeypatch.setattr("cubek.cli.sweep.sweep", lambda *_: report)
    write_sweep_file(tmp_path / "shapes.toml", WORKS, captured_us=90_000)
    done = call("cubek-tune sweep --device cpu --json", tmp_path / "shapes.toml")
    (saving,) = done.json["savings"]
    assert (saving["saved_us"], saving["share"], saving["captured_share"]) == (9000, 0.45, 0.1)
    assert "expect to save 9.0 ms" in done.err
    (usage,) = Store().usages()
    assert (usage.name, usage.captured_us) == (str(tmp_path / "shapes.toml"), 90_000)
    assert dict(zip(usage.problems, usage.calls, strict=True)) == {WON: 100, LOST: 2000, FAILED: 7}
