"""What a cube works on: `cubek.core.mapping` and the schedules, on the device.

`sizes` is (m, n, k, batches, shares, the operation's own). The shares are the splits of K, or
under stream-K the cubes.
"""

import triton
import triton.language as tl


@triton.jit
def flat_index() -> tl.tensor:
    plane = tl.program_id(1) + tl.num_programs(1) * tl.program_id(2)
    return tl.program_id(0) + tl.num_programs(0) * plane


@triton.jit
def await_earlier_launch() -> None:
    """Before any access to global memory. From here on, the next launch may set itself up."""
    tl.inline_asm_elementwise(
        "griddepcontrol.wait; griddepcontrol.launch_dependents; mov.b32 $0, 0;",
        "=r,~{memory}",
        [],
        tl.int32,
        False,
        1,
    )


@triton.jit
def swizzle(
    index: tl.tensor, steps: tl.tensor, length: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    full_width = tl.minimum(length, WIDTH)
    strip = index // (steps * full_width)
    within = index % (steps * full_width)
    strip_width = tl.minimum(length - strip * WIDTH, WIDTH)
    step = within // strip_width
    across = within % strip_width
    across = tl.where(step % 2 == 1, strip_width - 1 - across, across)
    step = tl.where(strip % 2 == 1, steps - 1 - step, step)
    return step, strip * WIDTH + across


@triton.jit
def position(
    index: tl.tensor, x_cubes: tl.tensor, y_cubes: tl.tensor, WORK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """(x, y, z) of a flat index. One past the last cube gets a z past the last."""
    within = index % (x_cubes * y_cubes)
    if WORK.order == "row_major":
        x = within // y_cubes
        y = within % y_cubes
    elif WORK.order == "col_major":
        x = within % x_cubes
        y = within // x_cubes
    elif WORK.order == "swizzle_row":
        y, x = swizzle(within, y_cubes, x_cubes, WORK.order_width)
    else:
        x, y = swizzle(within, x_cubes, y_cubes, WORK.order_width)
    return x, y, index // (x_cubes * y_cubes)


@triton.jit
def count_stages(sizes: tl.tuple, WORK: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The stages down and across one matrix, and the steps along K."""
    down = tl.cdiv(sizes[0], WORK.block_m)
    return down, tl.cdiv(sizes[1], WORK.block_n), tl.cdiv(sizes[2], WORK.block_k)


@triton.jit
def stream_run(sizes: tl.tuple, WORK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Under stream-K, the steps that one cube takes, and those of all stages together."""
    down, across, steps = count_stages(sizes, WORK)
    total = down * across * sizes[3] * steps
    return tl.cdiv(total, sizes[4]), total


@triton.jit
def work_items(sizes: tl.tuple, WORK: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The range of this cube's items: first, end and stride."""
    down, across, steps = count_stages(sizes, WORK)
    if WORK.schedule == "persistent":
        first = tl.program_id(0)
        end = down * across * sizes[3]
        stride = tl.num_programs(0)
    elif WORK.schedule == "stream_k":
        each, total = stream_run(sizes, WORK)
        start = tl.program_id(0) * each
        first = start // steps
        end = tl.cdiv(tl.minimum(start + each, total), steps)
        stride = 1
    else:
        first = 0
        end = WORK.stages_m * WORK.stages_n * WORK.stages_batch
        stride = 1
    return first, end, stride


@triton.jit
def _tiled_item(item: tl.tensor, sizes: tl.tuple, WORK: tl.constexpr) -> tl.tuple:
    down, across, steps = count_stages(sizes, WORK)
    if WORK.plan == "from_problem":
        x = tl.program_id(0)
        y = tl.program_id(1)
        z = tl.program_id(2)
    else:
        x_cubes = tl.cdiv(down, WORK.stages_m)
        y_cubes = tl.cdiv(across, WORK.stages_n)
        x, y, z = position(flat_index(), x_cubes, y_cubes, WORK)
    if WORK.split:
        part = z % sizes[4]
        z = z // sizes[4]
        first = part * tl.cdiv(steps, sizes[4])
        # With more splits than steps, a run may be empty.
        last = tl.maximum(first, tl.minimum(first + tl.cdiv(steps, sizes[4]), steps))
        if WORK.in_launch:
            part += ((z * down + x) * across + y) * sizes[4]
    else:
        part = 0
        first = 0
        last = steps
    if not WORK.exact:
        x = x * WORK.stages_m + item // WORK.stages_n % WORK.stages_m
        y = y * WORK.stages_n + item % WORK.stages_n
        z = z * WORK.stages_batch + item // (WORK.stages_m * WORK.stages_n)
        # A stage outside the problem takes no steps, on rows that are all masked.
        inside = (x < down) & (y < across) & (z < sizes[3])
        x = tl.where(inside, x, down)
        y = tl.where(inside, y, 0)
        z = tl.where(inside, z, 0)
        last = tl.where(inside, last, first)
    return x, y, z, part, first, last


@triton.jit
def work_item(item: tl.tensor, sizes: tl.tuple, WORK: tl.constexpr) -> tl.tuple:
    """((batch, row, col, part), first step, last step).

    `part` numbers a partial sum: its split of K, or else its slot. Stream-K has -1 for none.
    """
    item = tl.cast(item, tl.int32)
    if WORK.schedule == "tiled":
        x, y, z, part, first, last = _tiled_item(item, sizes, WORK)
    else:
        down, across, steps = count_stages(sizes, WORK)
        x, y, z = position(item, down, across, WORK)
        part = 0
        first = 0
        last = steps
        if WORK.schedule == "stream_k":
            each, _ = stream_run(sizes, WORK)
            start = tl.program_id(0) * each - item * steps
            first = tl.maximum(start, 0)
            last = tl.minimum(start + each, steps)
            part = tl.where(last - first == steps, -1, stream_slot(tl.program_id(0), start))
    if WORK.depths is not None:
        DEPTHS: tl.constexpr = WORK.depths
        own_steps = tl.cdiv(DEPTHS.depth(z, sizes[5], DEPTHS), WORK.block_k)
        last = tl.maximum(first, tl.minimum(last, own_steps))
    return (z, x * WORK.block_m, y * WORK.block_n, part), first, last


@triton.jit
def stream_slot(cube: tl.tensor, start: tl.tensor) -> tl.tensor:
    """A cube leaves at most two stages unfinished: the one that it starts in, and a later one."""
    return 2 * cube + tl.where(start >= 0, 0, 1)


@triton.jit
def zero_from(index: tl.tensor) -> tl.tensor:
    """Offsets that hang on this are worked out for each stage, not held from one to the next.

    The compiler cannot tell that `index` is never negative. The factor keeps their alignment known.
    """
    return tl.minimum(index, 0) * 256
