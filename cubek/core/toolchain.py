"""The software that a measurement belongs to."""

import re
from dataclasses import dataclass, fields
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path


def version_of(package: str, file: str = "__init__.py") -> str | None:
    """Its `__version__`, read from the file that sets it, since an import takes seconds.

    A distribution's own name and version may differ from its package's. None: it is not installed.
    """
    if not (spec := find_spec(package)):
        return None
    path = Path(spec.origin or package).with_name(file)
    text = path.read_text(encoding="utf-8") if path.is_file() else ""
    found = re.findall(r"(?m)^\s*__version__\b.*", text)
    plain = len(found) == 1 and re.fullmatch(r"""__version__ = ['"]([\w.+-]+)['"]""", found[0])
    return plain[1] if plain else getattr(import_module(package), "__version__", None)


@dataclass(frozen=True, kw_only=True)
class Toolchain:
    source: str  # a hash of all of a back end's source; `Result.expected` says when it matters
    compiler: str  # Triton, or the C compiler
    torch: str
    timing: str  # times taken by different methods never compete

    def changed_parts(self, current: "Toolchain") -> list[str]:
        names = (field.name for field in fields(self))
        return [name for name in names if getattr(self, name) != getattr(current, name)]

    def changes(self, current: "Toolchain") -> list[str]:
        """What differs in `current`, in words."""
        return [
            f"{name} {getattr(self, name)} is now {getattr(current, name)}"
            for name in self.changed_parts(current)
        ]
