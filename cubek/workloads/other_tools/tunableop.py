"""Reading the tuned and untuned files of PyTorch's TunableOp."""

import re
import reprlib
from collections.abc import Iterator

from cubek.core.errors import InputError
from cubek.workloads.other_tools.blas import BlasCall, BlasOperand
from cubek.workloads.other_tools.records import Record, read_records
from cubek.workloads.reading import Reading, UnsupportedError
from cubek.workloads.work import Work

_MARGIN = r"""[ \t,;|"'\ufeff]*"""
_GAP = r"""[ \t,;|"']+"""
_SIGN = re.compile(
    rf"(?mi)^{_MARGIN}(Validator{_GAP}\w+_(VERSION|NAME)\b|\w+TunableOp_[\w:<>]+{_GAP}[nt]{{2}}_)"
)
_NO_CALL = re.compile(rf"(?i){_MARGIN}(#|Validator\b|\x1a?$)")
_SIZE = "[0-9]{1,18}"
_PARAMETERS = re.compile(
    rf"(?P<transposes>[ntc]{{2}})_(?P<m>{_SIZE})_(?P<n>{_SIZE})_(?P<k>{_SIZE})"
    rf"(_b_(?P<batch>{_SIZE}))?(_ld_(?P<lda>{_SIZE})_(?P<ldb>{_SIZE})_{_SIZE})?"
    r"(_rw_(?P<rowwise>[01]))?(_bias_(?P<bias>[a-z0-9]+))?"
)
_OPERATION = re.compile(
    r"(?P<kind>gemm|gemmandbias|gemmstridedbatched|scaledgemm)tunableop_(?P<dtypes>.+)_[ntc]{2}"
)


def is_tunableop(head: str) -> bool:
    return bool(_SIGN.search(head))


def read_tunableop(text: str, reading: Reading) -> list[Work]:
    return read_records(_records(text), reading)


def _records(text: str) -> Iterator[Record]:
    for number, line in enumerate(text.split("\n"), start=1):
        if not _NO_CALL.match(line):
            # What follows the first two cells is TunableOp's own winner and time.
            cells = re.split(_GAP, line.lstrip(" \t,;|\"'\ufeff"), maxsplit=2)
            yield Record(number, _parse, " ".join(cells[:2]))


def _parse(text: str, reading: Reading) -> list[Work]:
    name, _, signature = text.partition(" ")
    if not (operation := _OPERATION.fullmatch(name.lower())):
        shown = reprlib.repr(name.partition("_")[0])
        raise UnsupportedError(f"{shown} is not one of TunableOp's matmuls")
    kind, sizes = operation["kind"], _PARAMETERS.fullmatch(signature.lower())
    if not sizes or (kind == "gemmstridedbatched") != bool(sizes["batch"]):
        raise InputError("its sizes are cut off, or are not as in tn_64_8_32_ld_32_32_64")
    dtypes = re.findall("float[48]_[^_]+(?:_x2)?|[^_]+", operation["dtypes"])
    is_tf32 = dtypes == ["tf32"]
    if len(dtypes) == 1:
        dtypes = ["float" if is_tf32 else dtypes[0]] * 3
    if len(dtypes) != 3:
        raise InputError(f"{reprlib.repr(operation['dtypes'])} is neither one dtype nor three")
    has_bias = kind == "gemmandbias" or sizes["bias"] not in (None, "none")
    scaling = "row" if sizes["rowwise"] == "1" else "tensor"
    call = BlasCall(
        int(sizes["m"]),
        int(sizes["n"]),
        int(sizes["k"]),
        BlasOperand(dtypes[0], sizes["transposes"][0], int(sizes["lda"] or 0)),
        BlasOperand(dtypes[1], sizes["transposes"][1], int(sizes["ldb"] or 0)),
        out_dtype=dtypes[2],
        batch=int(sizes["batch"] or 1),
        precision="tf32" if is_tf32 else reading.defaults.get("precision", "ieee"),
        epilogue="bias" if has_bias else "none",
        scaling=scaling if kind == "scaledgemm" else "none",
    )
    return [Work(call.problem())]
