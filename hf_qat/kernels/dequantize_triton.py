"""Kernels that read the packed weights of any grid. `dequantize.TritonWeights` describes the arguments."""

import triton
import triton.language as tl


@triton.jit
def _of_expert(pointer: tl.tensor, addresses: tl.tensor, expert: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    if addresses is not None:
        pointer = tl.load(addresses + 6 * expert + FIELD).to(pointer.dtype)
    return pointer


@triton.jit
def _factors(pointer: tl.tensor, places: tl.tensor, FLOAT8: tl.constexpr) -> tl.tensor:
    """Most GPUs have no 8-bit floats. Ours are positive and normal, so moving their bits is enough."""
    stored = tl.load(pointer + places)
    if FLOAT8 == 1:  # E8M0
        stored = (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif FLOAT8 == 2:  # E4M3
        stored = ((stored.to(tl.int32) + (120 << 3)) << 20).to(tl.float32, bitcast=True)
    return stored.to(tl.float32)


@triton.jit
def _unsigned_codes(
    codes: tl.tensor,
    rows: tl.tensor,
    runs: tl.tensor,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    TILES: tl.constexpr,
) -> tl.tensor:
    within = tl.arange(0, 8)[None, None, :]
    if TILES > 0:  # `CudaInt4Layout`
        tile = rows // 8 * (WIDTH // (16 * TILES)) + runs // (2 * TILES)
        word = (tile * 32 + rows % 8 * 4 + within // 2) * (TILES // 2) + runs % (2 * TILES) // 4
        found = (tl.load(codes + word) >> (4 * (runs % 4) + 16 * (within % 2))) & 15
    else:
        WORDS: tl.constexpr = (WIDTH * BITS + 31) // 32
        word, bit = runs * BITS // 4, runs * BITS % 4 * 8
        stream = tl.load(codes + rows * WORDS + word)
        if BITS != 2 and BITS != 4:  # a run can span two words
            high = tl.load(codes + rows * WORDS + tl.minimum(word + 1, WORDS - 1))
            stream = (stream.to(tl.int64) & 0xFFFFFFFF) | (high.to(tl.int64) << 32)
        found = (stream >> (bit + BITS * within)).to(tl.int32) & ((1 << BITS) - 1)
    return found


@triton.jit(do_not_specialize=["first", "height"])
def read_weights(
    inputs: tl.tensor,
    outputs: tl.tensor,
    experts: tl.tensor,
    first: int,
    height: int,
    addresses: tl.tensor,
    table: tl.tensor,
    codes: tl.tensor,
    scale: tl.tensor,
    zero_point: tl.tensor,
    sub_scale: tl.tensor,
    minimum: tl.tensor,
    sub_minimum: tl.tensor,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    TILES: tl.constexpr,
    SIGN_BIT: tl.constexpr,
    LOWEST: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    SCALE_FLOAT8: tl.constexpr,
    SUB_FLOAT8: tl.constexpr,
    ROWS: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    """Multiplies `ROWS` rows by one token of `inputs` or, without any, writes those rows of one expert.

    The outputs have `height` rows of the weight, from the `first`.
    Tensors are `[run, row, place]`, where a run is eight codes of one group. Threads lie along the first.
    """
    entry = tl.program_id(1).to(tl.int64)
    expert = entry if experts is None else tl.load(experts + entry)
    wanted = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    rows = first + tl.minimum(wanted, height - 1)[None, :, None]
    sums = tl.zeros((RUNS, ROWS, 8), tl.float32)
    for start in range(0, WIDTH // 8, RUNS):
        runs = start + tl.arange(0, RUNS)[:, None, None]
        is_inside, columns = runs < WIDTH // 8, 8 * runs + tl.arange(0, 8)[None, None, :]
        runs = tl.minimum(runs, WIDTH // 8 - 1)
        groups = rows * (WIDTH // GROUP) + runs // (GROUP // 8)
        blocks = rows * ROW_STRIDE + runs // (BLOCK // 8) * BLOCK_STRIDE

        code = _unsigned_codes(_of_expert(codes, addresses, expert, 0), rows, runs, WIDTH, BITS, TILES)
        level = ((code ^ SIGN_BIT) + LOWEST).to(tl.float32) if table is None else tl.load(table + code)
        step = _factors(_of_expert(scale, addresses, expert, 1), blocks, SCALE_FLOAT8)
        if zero_point is not None:
            level -= _factors(_of_expert(zero_point, addresses, expert, 2), groups, 0)
        if sub_scale is not None:
            step *= _factors(_of_expert(sub_scale, addresses, expert, 3), groups, SUB_FLOAT8)
        weight = level * step
        if minimum is not None:
            offset = _factors(_of_expert(minimum, addresses, expert, 4), blocks, 0)
            weight -= offset * _factors(_of_expert(sub_minimum, addresses, expert, 5), groups, 0)

        if inputs is None:
            is_real = is_inside & (wanted < height)[None, :, None]
            tl.store(outputs + (entry * height + rows - first) * WIDTH + columns, weight, is_real)
        else:
            sums = tl.fma(
                weight, tl.load(inputs + entry * WIDTH + columns, is_inside, 0.0).to(tl.float32), sums
            )
    if inputs is not None:
        tl.store(outputs + entry * height + wanted, tl.sum(tl.sum(sums, 2), 0), wanted < height)
