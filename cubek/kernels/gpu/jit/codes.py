"""A quantized weight's words as floats, exactly, and before any scale.

A card converts integers slowly. So two codes at a time are masked into the bits of two 16-bit
floats, which one subtraction or product then makes right.
"""

import triton
import triton.language as tl

_BOTH = tl.constexpr(0x0001_0001)  # repeats a pattern in each half of a word


@triton.jit
def _halves(pairs: tl.tensor, CODES: tl.constexpr) -> tl.tensor:
    HALF: tl.constexpr = tl.bfloat16 if CODES.half == "bf16" else tl.float16
    return tl.join(pairs, pairs >> 16).to(tl.int16).to(HALF, bitcast=True)


@triton.jit
def _values(pairs: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """Of the code in the lowest bits of each half, along a new last axis."""
    CODES: tl.constexpr = FORM.codes
    SIGNS: tl.constexpr = _BOTH << (CODES.bits - 1)
    SIZES: tl.constexpr = SIGNS - _BOTH
    UNITS: tl.constexpr = CODES.units * _BOTH
    if CODES.format == "fp8" or CODES.format == "mxfp4":  # a weight holds no NaN
        floats = (pairs & SIZES) << CODES.shift | (pairs & SIGNS) << (16 - CODES.bits)
        values = _halves(floats, CODES) * CODES.gain
    elif FORM.buffers > 0:  # only in Gluon: Triton would pass these floats through shared memory
        # One instruction can mask and merge, if it has just one constant: so add a zero.
        units = UNITS + (tl.program_id(2) >= tl.num_programs(2)).to(tl.int32)
        if CODES.format == "int4":
            whole, taken = pairs & (SIGNS | SIZES) | units, UNITS | SIGNS
        else:
            whole, taken = pairs & SIZES | units, pairs & SIGNS | units
        terms = (taken, tl.cast(CODES.minus_ones, tl.int32), whole)
        # Left to itself, Triton 3.9 takes many halves one by one, which doubles the main loop.
        less = tl.inline_asm_elementwise(CODES.packed_fma, "=r,r,r,r", terms, tl.int32, True, 1)
        values = _halves(less, CODES)
    elif CODES.format == "int4":
        values = _halves(pairs & (SIGNS | SIZES) | UNITS, CODES) - CODES.centre
    else:
        values = _halves(pairs & SIZES | UNITS, CODES) - _halves(pairs & SIGNS | UNITS, CODES)
    return values


@triton.jit
def unpack(words: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """From [words, N], as `Words` lays them out, to [K, N]."""
    CHUNKS: tl.constexpr = words.shape[0] // 4
    COLS: tl.constexpr = words.shape[1]
    FIELDS: tl.constexpr = 16 // FORM.codes.bits
    pairs = tl.join(words, words >> 8)
    if FIELDS == 4:
        pairs = tl.join(pairs, pairs >> 4)
    values = tl.reshape(_values(pairs, FORM), (CHUNKS, 4, COLS, FIELDS, 2))
    return tl.reshape(tl.permute(values, (0, 3, 1, 4, 2)), (CHUNKS * FIELDS * 8, COLS))


@triton.jit
def in_fours(tile: tl.tensor) -> tl.tensor:
    """[lines, K] with K reordered, so that each lane's two pairs in sixteen become neighbours.

    Behind a join, Triton gives each lane of mma.sync four neighbours. With both operands reordered
    to suit, no value leaves the lane that decoded it.
    """
    LINES: tl.constexpr = tile.shape[0]
    DEPTH: tl.constexpr = tile.shape[1]
    pairs = tl.reshape(tile, (LINES, DEPTH // 16, 2, 4, 2))
    return tl.reshape(tl.permute(pairs, (0, 1, 3, 2, 4)), (LINES, DEPTH))
