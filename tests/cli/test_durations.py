"""How `--budget` and the timeouts are spelt."""

import math

import pytest

from cubek import InputError
from cubek.cli.app import parse_duration


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        (None, math.inf),
        ("90", 90),
        ("0.5s", 0.5),
        ("10m", 600),
        ("10 min", 600),
        ("1.5h", 5400),
        ("1h30m", 5400),
        (" 1H 30MIN ", 5400),
        ("2m30s", 150),
        ("1h5s", 3605),
        ("1h0m", 3600),
        ("1h2min3.5s", 3723.5),
    ],
)
def test_a_time_is_the_sum_of_its_parts(text, seconds):
    assert parse_duration("--budget", text) == seconds


@pytest.mark.parametrize(
    "text",
    [
        *("", "soon", "h", "1hm", "1d", "500ms", "1:30", "1,5h", "1e3", "inf", "1234567"),
        *("0", "0h0m", "-5m", "1h-5m"),
        *("1h30", "1 30m", "30m1h", "1h1h", "1m1min"),
    ],
)
def test_any_other_spelling_is_refused_with_one_that_works(text):
    with pytest.raises(InputError) as refused:
        parse_duration("--budget", text)
    remedy = "write it as 90s, 10m or 1h30m"
    assert str(refused.value) == f"--budget {text!r} is not a length of time; {remedy}"
