"""What each Python under `cubek-tune capture` or `exec` runs first, by way of PYTHONPATH.

It may be any Python 3, with or without cubek and torch, and imports neither until torch loads.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class _AfterTorch:
    """An import hook. Where cubek imports torch, it waits for that module of cubek's too."""

    def __init__(self) -> None:
        self._finding = self._started = False
        self._loading = 0

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if self._finding or self._started or not (name == "torch" or name.startswith("cubek.")):
            return None
        from importlib.util import find_spec

        self._finding = True
        try:
            spec = find_spec(name)
        finally:
            self._finding = False
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec, self)  # type: ignore[assignment]
        return spec

    def load(self, loader: "Any", module: "Any") -> None:
        self._loading += 1
        try:
            loader.exec_module(module)
        finally:
            self._loading -= 1
        if not (self._loading or self._started) and "torch" in sys.modules:
            self._started = True
            _start()


class _Loader:
    """It stands in for a module's loader until the module runs."""

    def __init__(self, spec: "Any", hook: _AfterTorch) -> None:
        self._spec, self._loader, self._hook = spec, spec.loader, hook

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._hook.load(self._loader, module)


def _start() -> None:
    try:
        from cubek.runtime.intercept.children import join

        join()
    except Exception as error:
        # Not through `warnings`, which the program may have told to raise.
        message = "cubek-tune: warning: {} runs on plain torch, neither captured nor served: {}\n"
        if sys.stderr is not None:
            sys.stderr.write(message.format(sys.executable, error))


def _run_the_one_that_this_hides() -> None:
    here = os.path.dirname(os.path.abspath(__file__))  # noqa: PTH100, PTH120
    sys.path[:] = [each for each in sys.path if os.path.abspath(each) != here]  # noqa: PTH100
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AfterTorch())
    _run_the_one_that_this_hides()
