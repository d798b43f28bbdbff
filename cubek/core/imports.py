"""Acting on another package once the program has imported it, without importing it ourselves."""

import sys
from collections.abc import Callable, Collection
from importlib.util import find_spec
from typing import Any


def after_import(names: Collection[str], act: Callable[[], None]) -> None:
    """Run `act` now, and whenever one of these modules has been run.

    It may find any of them absent or half run, and must then do what it can.
    """
    sys.meta_path.insert(0, _Watcher(names, act))
    act()


def loaded(module: str, name: str) -> Any:
    """A member of a module, or None if the program has not imported that far."""
    return getattr(sys.modules.get(module), name, None)


class _Watcher:
    def __init__(self, names: Collection[str], act: Callable[[], None]) -> None:
        self._names, self._act = set(names), act

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name not in self._names:
            return None
        self._names.discard(name)  # so that the search below passes this finder by
        try:
            spec: Any = find_spec(name)
        finally:
            self._names.add(name)
        if spec is not None:
            spec.loader = _Loader(spec, self._act)
        return spec


class _Loader:
    """It stands in for a module's loader until the module runs."""

    def __init__(self, spec: Any, act: Callable[[], None]) -> None:
        self._spec, self._loader, self._act = spec, spec.loader, act

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._act()
