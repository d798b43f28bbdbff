"""`cached_property` with no lock. Python 3.11's has one, which a forked child can find held."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from functools import cached_property as cached_property
else:

    class cached_property:
        def __init__(self, compute):  # noqa: ANN001, ANN204
            self._compute, self.__doc__ = compute, compute.__doc__

        def __get__(self, instance, owner=None):  # noqa: ANN001, ANN204
            if instance is None:
                return self
            return vars(instance).setdefault(self._compute.__name__, self._compute(instance))
