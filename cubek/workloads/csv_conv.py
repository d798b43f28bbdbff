"""A convolution that has a column for each size, as in DeepBench, restated in torch's shapes."""

from typing import Any

from cubek.core.errors import InputError
from cubek.core.fields import parse_extent
from cubek.ops.conv.problem import MAX_SIZE, MAX_STRIDE
from cubek.workloads.conv_fields import OPEN_BATCH, SHAPES

AXES = ("d", "h", "w")  # in torch's order, whatever the columns' is
# By the prefix of its columns: the field that it goes to.
PER_AXIS = {
    "in": "input",
    "filter": "weight",
    "pad": "padding",
    "stride": "stride",
    "dilation": "dilation",
}
SIZE_COLUMNS = (
    "in_channels",
    "out_channels",
    *(f"{prefix}_{axis}" for prefix in PER_AXIS for axis in AXES),
)
NEEDED_SIZES = ("in_w", "in_channels", "out_channels", "filter_w")


def fold_size_columns(fields: dict[str, Any]) -> None:
    """Replace the `SIZE_COLUMNS` in `fields`, which are numbers, with a convolution's fields."""
    sizes = {name: _size(name, fields.pop(name)) for name in SIZE_COLUMNS if name in fields}
    first = min((AXES.index(name[-1]) for name in sizes if name[-2] == "_"), default=len(AXES) - 1)
    for prefix, field in PER_AXIS.items():
        names = [f"{prefix}_{axis}" for axis in AXES[first:]]
        given = [name for name in names if name in sizes]
        if field in fields and (given or field in SHAPES):
            other = (given or [*sizes, *names])[0]
            raise InputError(f"has both {field} and {other}; keep one of the two forms")
        if given or field in SHAPES:
            fields[field] = _all_of(names, sizes)
    inputs, outputs = _all_of(["in_channels", "out_channels"], sizes)
    groups = parse_extent("groups", fields.get("groups", 1))
    for name in ("in_channels", "out_channels"):
        if sizes[name] % groups:
            raise InputError(f"groups = {groups} does not divide {name} = {sizes[name]}")
    if "batch" in fields:
        parse_extent("batch", fields["batch"], most=MAX_SIZE)
    fields["input"][:0] = OPEN_BATCH, inputs
    fields["weight"][:0] = outputs, inputs // groups


def _size(name: str, value: int) -> int:
    most = MAX_STRIDE if name.startswith("stride") else MAX_SIZE
    return parse_extent(name, value, 0 if name.startswith("pad") else 1, most)


def _all_of(names: list[str], sizes: dict[str, int]) -> list[int]:
    if missing := [name for name in names if name not in sizes]:
        raise InputError(
            f"no value for {', '.join(missing)}; give every size, separated as in the header, "
            "or start the line with # to skip it"
        )
    return [sizes[name] for name in names]
