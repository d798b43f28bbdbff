"""Building a template with the host's C compiler, into a cache on disk."""

import errno
import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from cubek.core.codec import text_digest
from cubek.core.errors import Cause, CubekError, Refusal
from cubek.core.files import INTERNAL, replacing
from cubek.core.folders import cache_folder, is_own
from cubek.kernels.cpu import declarations
from cubek.kernels.cpu.isa import Tile

TEMPLATE = Path(__file__).with_name("gemm.c")
HEADERS = tuple(sorted(TEMPLATE.parent.glob("*.h")))

# Contraction fuses a multiply into its add and nothing more: NaN, infinity and order are kept.
_FLAGS = ("-O2", "-std=gnu11", "-fPIC", "-ffp-contract=fast")

# Clang's OpenMP is another library than torch's, and would start a second pool of threads.
_OPENMP_PROBE = "#if defined(__clang__) || !defined(_OPENMP)\n#error\n#endif\n"
_PROBE = "#include <stdlib.h>\nvoid probe(int *x) {\n#pragma omp parallel\n*x = 1;\n}\n"


class CompileError(CubekError):
    pass


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    version: str
    openmp: bool

    def __str__(self) -> str:
        return self.version if self.openmp else f"{self.version}, no OpenMP"

    def arguments(self, tile: Tile, fused: bool = False) -> list[str]:
        return [
            *self.command,
            *_FLAGS,
            *tile.isa.flags,
            *(["-fopenmp"] if self.openmp else []),
            *(f"-D{name}={value:d}" for name, value in defines_of(tile, fused).items()),
        ]

    def assembly(self, tile: Tile, fused: bool = False) -> str:
        return _run([*self.arguments(tile, fused), "-S", "-o", "-", str(_template(tile))])

    def library(self, tile: Tile, fused: bool = False) -> Path:
        """The shared library for `tile`, built unless the cache has it whole."""
        arguments = [*self.arguments(tile, fused), "-shared"]
        source = b"".join(path.read_bytes() for path in (_template(tile), *HEADERS))
        key = hashlib.sha256(source + repr((self.version, arguments)).encode())
        path = cache_folder() / f"{_template(tile).stem}-{key.hexdigest()[:20]}.so"
        if not _is_sealed(path):
            with replacing(path, INTERNAL) as draft:
                draft.touch()  # an unwritable cache is then an OSError, not the candidate's fault
                _run([*arguments, "-o", str(draft), str(_template(tile))])
                _seal(draft)
            path.chmod(0o755)  # whatever the umask
        return path


def defines_of(tile: Tile, fused: bool) -> dict[str, int]:
    return {"LANES": tile.isa.lanes, **tile.defines, "FUSED": fused}


@cache
def library_digest(tile: Tile, fused: bool) -> str:
    """Under one compiler, equal for libraries that are the same program."""
    program = declarations.reached(_template(tile), defines_of(tile, fused))
    return text_digest(repr((program, _FLAGS, tile.isa.flags)))


def _template(tile: Tile) -> Path:
    return TEMPLATE.with_name(tile.template)


def _seal(library: Path) -> None:
    """Append its digest, which loaders ignore. Loading a truncated library is a bus error."""
    content = library.read_bytes()
    library.write_bytes(content + hashlib.sha256(content).digest())


def _is_sealed(library: Path) -> bool:
    if not (library.exists() and is_own(library)):
        return False
    content, size = library.read_bytes(), hashlib.sha256().digest_size
    return hashlib.sha256(content[:-size]).digest() == content[-size:]


def _run(arguments: list[str], source: str = "") -> str:
    done = subprocess.run(arguments, input=source, capture_output=True, text=True, check=False)
    if done.returncode == 0:
        return done.stdout
    if os.strerror(errno.ENOSPC) in done.stderr:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(cache_folder()))
    raise CompileError(done.stderr.strip()[-2000:] or f"{arguments[0]} exited {done.returncode}")


def _builds(command: tuple[str, ...], source: str, *flags: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "probe.so")
        try:
            _run([*command, *flags, "-fPIC", "-shared", "-x", "c", "-", "-o", str(output)], source)
        except CompileError:
            return False
        return output.exists()


def find_compiler() -> Compiler | Refusal:
    """`$CC`, or else the first usual compiler on the path."""
    usual = next(filter(shutil.which, ("gcc", "cc", "clang")), "cc")
    return _probe(os.environ.get("CC", "").strip() or usual)


@cache
def _probe(name: str) -> Compiler | Refusal:
    try:
        command = tuple(shlex.split(name))
        version = _run([*command, "--version"]).partition("\n")[0]
        openmp = _builds(command, _OPENMP_PROBE + _PROBE, "-fopenmp")
        if openmp or _builds(command, _PROBE):
            # The first word is only the name that it was called by.
            return Compiler(command, f"cc {version.partition(' ')[2]}", openmp)
    except (OSError, ValueError, CompileError):
        pass
    return Refusal(
        Cause.TOOLCHAIN, f"no working C compiler (tried {name!r}); install gcc, or set CC"
    )
