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
from typing import Protocol

from cubek.core.codec import text_digest
from cubek.core.errors import Cause, CubekError, Refusal
from cubek.core.files import INTERNAL, replacing
from cubek.core.folders import cache_folder, is_own
from cubek.kernels.cpu import declarations

HEADERS = Path(__file__).parent  # those that templates share

# Contraction fuses a multiply into its add and nothing more: NaN, infinity and order are kept.
_FLAGS = ("-O2", "-std=gnu11", "-fPIC", "-ffp-contract=fast")

# Clang's OpenMP is another library than torch's, and would start a second pool of threads.
_OPENMP_PROBE = "#if defined(__clang__) || !defined(_OPENMP)\n#error\n#endif\n"
_PROBE = "#include <stdlib.h>\nvoid probe(int *x) {\n#pragma omp parallel\n*x = 1;\n}\n"


@dataclass(frozen=True)
class Isa:
    name: str
    lanes: int  # floats in a vector
    registers: int
    flags: tuple[str, ...]
    bf16_dot: bool = False  # it multiplies pairs of bf16, and serves no other type
    byte_dot: bool = False  # it multiplies fours of bytes, and serves only integer weights
    part_of: str = ""  # the processor's feature, where that has another name

    @property
    def feature(self) -> str:
        return self.part_of or self.name

    @property
    def is_general(self) -> bool:
        return not (self.bf16_dot or self.byte_dot)


ELEMENTS = ("fp32", "bf16", "fp16")  # as element.h numbers them
STRIP, CHUNK = 16, 8  # the columns and the depth of a packed weight's unit, as in panels.h
_AVX512 = ("-mavx512f", "-mavx512bw", "-mavx512vl", "-mfma", "-mf16c")
_AVX2 = ("-mavx2", "-mfma", "-mf16c")

# Widest first.
ISAS = {
    isa.name: isa
    for isa in (
        Isa("avx512", 16, 32, _AVX512),
        Isa("avx512bf16", 16, 32, (*_AVX512, "-mavx512bf16"), bf16_dot=True),
        Isa("avx512vnni", 16, 32, (*_AVX512, "-mavx512vnni"), byte_dot=True),
        Isa("avx2", 8, 16, _AVX2),
        Isa("avx2bytes", 8, 16, _AVX2, byte_dot=True, part_of="avx2"),
        Isa("avx2words", 8, 16, _AVX2, byte_dot=True, part_of="avx2"),
        Isa("neon", 4, 32, ("-fno-schedule-insns",)),  # GCC would hoist loads, and spill sums
    )
}


class Tile(Protocol):
    """A register tile, which a template is built around."""

    @property
    def isa(self) -> Isa: ...

    @property
    def defines(self) -> dict[str, int]: ...

    @property
    def registers(self) -> int: ...


@dataclass(frozen=True)
class Library:
    """One build of a template."""

    template: Path
    tile: Tile
    fused: bool = False
    dtype: str = "fp32"

    @property
    def defines(self) -> dict[str, int]:
        return {
            "LANES": self.tile.isa.lanes,
            "BF16_DOT": int(self.tile.isa.bf16_dot),
            "ELEMENT": ELEMENTS.index(self.dtype),
            **self.tile.defines,
            "FUSED": int(self.fused),
        }

    @property
    def name(self) -> str:
        return f"{self.template.name} {self.tile.isa.name} {self.defines}"

    @cache  # noqa: B019 (there are a few dozen)
    def digest(self) -> str:
        """Under one compiler, equal for libraries that are the same program."""
        program = declarations.reached(self.template, self.defines, HEADERS)
        return text_digest(repr((program, _FLAGS, self.tile.isa.flags)))


class CompileError(CubekError):
    pass


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    version: str
    openmp: bool

    def __str__(self) -> str:
        return self.version if self.openmp else f"{self.version}, no OpenMP"

    def arguments(self, library: Library) -> list[str]:
        return [
            *self.command,
            *_FLAGS,
            *library.tile.isa.flags,
            f"-I{HEADERS}",
            *(["-fopenmp"] if self.openmp else []),
            *(f"-D{name}={value:d}" for name, value in library.defines.items()),
        ]

    def assembly(self, library: Library) -> str:
        return _run([*self.arguments(library), "-S", "-o", "-", str(library.template)])

    def library(self, library: Library) -> Path:
        """The shared library for it, built unless the cache has it whole."""
        arguments = [*self.arguments(library), "-shared"]
        headers = (*library.template.parent.glob("*.h"), *HEADERS.glob("*.h"))
        source = b"".join(path.read_bytes() for path in (library.template, *sorted(headers)))
        # Every installation of the same source shares a library, wherever its headers are.
        flags = [each for each in arguments if each != f"-I{HEADERS}"]
        key = hashlib.sha256(source + repr((self.version, flags)).encode())
        path = cache_folder() / f"{library.template.stem}-{key.hexdigest()[:20]}.so"
        if not _is_sealed(path):
            with replacing(path, INTERNAL) as draft:
                draft.touch()  # an unwritable cache is then an OSError, not the candidate's fault
                _run([*arguments, "-o", str(draft), str(library.template)])
                _seal(draft)
            path.chmod(0o755)  # whatever the umask
        return path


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
