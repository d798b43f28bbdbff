"""Filling the templates, in which every value is text unless it is marked as markup."""

from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING

from cubek.core.errors import CubekError
from cubek.core.wording import clipped, counted, duration, number, percent, ratio, share

if TYPE_CHECKING:
    from jinja2 import Environment

_LIBRARIES = ("jinja2", "matplotlib")


def require_extra() -> None:
    if missing := [name for name in _LIBRARIES if find_spec(name) is None]:
        raise CubekError(
            f"reports need {' and '.join(missing)}; from a checkout, run `pip install '.[report]'`"
        )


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
