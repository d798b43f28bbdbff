"""Tables and the progress bar on a terminal of 80 columns."""

import io
import json
import re
from dataclasses import replace
from functools import partial

import pytest
from rich.console import Console

from cubek.cli import display, progress
from cubek.ops.matmul.problem import MatmulProblem
from tests.autotune.planted import PlantedDevice
from tests.lookup.made_up import CONV, result

HEADERS = (*display.RESULT_HEADERS, ">trials")
ROW = [
    *("8192x28672x4096 bf16 b=col", "matmul_double_tma_cmma (stale, no-vendor)"),
    *("1,402", "1,511", "1.08x", "686", "1,402", "32"),
]


def terminal(screen, width, **options):
    return Console(file=screen, force_terminal=True, width=width, height=24, _environ={}, **options)


def plain(screen):
    return re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", screen.getvalue())


@pytest.mark.parametrize("width", [40, 80, 100, 200])
def test_a_table_cuts_no_word_and_fits_where_it_can(monkeypatch, width):
    screen = io.StringIO()
    monkeypatch.setattr(display, "Console", partial(terminal, screen, width))
    display.print_table(HEADERS, [ROW])
    lines = plain(screen).splitlines()
    words = " ".join([*HEADERS, *ROW]).replace(">", "").split()
    assert sorted(word for word in plain(screen).split() if "─" not in word) == sorted(words)
    assert max(map(len, lines)) <= max(width, 80)
    assert (len(lines) == 3) == (width == 200)


def test_a_table_in_a_pipe_has_one_line_for_each_row(capsys):
    display.print_table(("problem", ">us"), [["[b] " * 40, None]])
    assert capsys.readouterr().out.splitlines()[2].split() == ["[b]"] * 40 + ["-"]


def test_a_long_name_leaves_room_for_the_bars_figures(monkeypatch):
    screen, device = io.StringIO(), PlantedDevice()
    monkeypatch.setattr(progress, "messages", terminal(screen, 80))
    problem = replace(CONV, stride=2, dilation=2, pass_="weight_grad")
    with progress.SweepProgress([device], [problem]) as bar:
        bar.advanced(device, problem, 1.0)
        bar._bar.refresh()
    assert re.search(r"[━╸]{5} +99% \S+ \S+ left", plain(screen))


def test_the_bar_keeps_its_place_and_ends_full_with_no_time_left(monkeypatch):
    screen, device = io.StringIO(), PlantedDevice()
    monkeypatch.setattr(progress, "messages", terminal(screen, 80))
    problems = [MatmulProblem(8, 8, 8), MatmulProblem(64, 1024, 768, batch=12, b_layout="col")]
    with progress.SweepProgress([device], problems) as bar:
        for problem in problems:
            for share in (0.0, 0.5, 1.0):
                bar.advanced(device, problem, share)
                bar._bar.refresh()
        bar.complete()
    frames = [frame for frame in re.split("[\r\n]", plain(screen)) if frame]
    assert len({re.search("[━╺╸]", frame).start() for frame in frames}) == 1
    assert max(map(len, frames)) <= 80
    assert any(frame.startswith(str(problems[1])) for frame in frames)
    assert re.fullmatch(r"done +━+ 100% \S+ 0:00:00 left", frames[-1])


def test_a_contended_race_is_marked_and_is_no_win_for_the_vendor():
    contended = replace(result(), contended=True)
    assert display.result_row(contended)[1] == "vendor (contended)"
    assert display.result_row(contended, "stale", "")[1] == "vendor (stale, contended)"
    (caveat,) = display.caveats([contended])
    assert caveat.startswith("1 of 1 contended")


def test_a_long_document_has_an_item_on_each_line(capsys):
    display.print_json(document := {"results": [{"m": m} for m in range(2000)], "file": None})
    text = capsys.readouterr().out
    assert json.loads(text) == document and len(text.splitlines()) == 2005
