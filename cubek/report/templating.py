"""Filling the templates, in which every value is text unless it is marked as markup."""

from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING

from cubek.core.errors import CubekError

if TYPE_CHECKING:
    from jinja2 import Environment

_LIBRARIES = ("jinja2", "matplotlib")


def require_extra() -> None:
    if missing := [name for name in _LIBRARIES if find_spec(name) is None]:
        raise CubekError(
            f"reports need {' and '.join(missing)}; from a checkout, run `pip install '.[report]'`"
        )


def number(value: object) -> str:
    """Grouped in thousands, with three significant digits or more. Text is left as it is."""
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:,.0f}" if 100 <= abs(value) < 1e15 else f"{value:#.3g}".rstrip(".")
    return "\N{EN DASH}" if value is None else str(value)


def ratio(value: float | None) -> str:
    return number(None) if value is None else f"{value:,.2f}\N{MULTIPLICATION SIGN}"


def duration(time_us: float) -> str:
    for unit, size in (("s", 1e6), ("ms", 1e3)):
        if time_us >= size:
            return f"{time_us / size:,.1f} {unit}"
    return f"{time_us:.1f} us"


def percent(share: float) -> str:
    return f"{share:.0%}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def share(shown: int, problems: int) -> str:
    whole = counted(problems, "problem")
    return whole if shown == problems else f"a sample of {shown:,} of {whole}"


def clipped(value: object, most: int = 200) -> str:
    text = str(value)
    return text if len(text) <= most else text[: most - 1] + "\N{HORIZONTAL ELLIPSIS}"


@cache
def _environment() -> "Environment":
    require_extra()
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        {
            each.__name__: each
            for each in (number, ratio, duration, percent, counted, share, clipped)
        }
    )
    return environment


def fill(template: str, **values: object) -> str:
    page = _environment().get_template(template).render(values)
    # JSON can carry half of a surrogate pair, which no file or socket would take.
    return page.encode(errors="replace").decode()
