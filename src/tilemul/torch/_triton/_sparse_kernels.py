"""The two block-sparse products, and the norms behind block scores."""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl

from tilemul.torch._triton._tile_ops import inside, locate, multiple, multiply_add, offsets, store


@triton.jit
def _features(
    walk: tl.tuple, block: tl.tensor, within: tl.tensor, SIDE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where places `within` a block lie along a dense axis, and whether they exist."""
    feature = block * SIDE + within
    return offsets(walk, feature), (within < SIDE) & inside(walk, feature)


@triton.jit
def apply(
    x: tl.tensor,
    values: tl.tensor,
    gate: tl.tensor,  # or None
    y: tl.tensor,
    parts: tl.tensor,  # float32 (part, row, WIDTH); None if no line is cut
    segments: tl.tensor,  # see `Lines`
    entries: tl.tensor,
    x_walks: tl.tuple,  # the other axes, the features
    value_walks: tl.tuple,  # blocks, along x's features, along y's features
    y_walks: tl.tuple,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    HEIGHT: tl.constexpr,  # a block is HEIGHT of x's features by WIDTH of y's
    WIDTH: tl.constexpr,
    PITCH: tl.constexpr,  # HEIGHT; with gates, rounded up so that a step stays in one block
    MODE: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One tile of y, from one segment of a line of blocks.

    The segment's blocks count as one long K, so that a step spans several small blocks, or a part
    of a large one, and the tensor cores get the same deep steps whatever the block.
    """
    col_tiles: tl.constexpr = (WIDTH + COLS - 1) // COLS
    row_tiles = (y_walks[0].size + ROWS - 1) // ROWS
    program = tl.program_id(0).to(INDEX)
    # Segments vary fastest: programs that run together then share their rows of x in L2.
    count = tl.num_programs(0) // (col_tiles * row_tiles)
    col = program % col_tiles * COLS + tl.arange(0, COLS)
    segment = segments + program // col_tiles % count * 4
    row = program // col_tiles // count * ROWS + tl.arange(0, ROWS)
    line, first, length = tl.load(segment), tl.load(segment + 1), tl.load(segment + 2)

    x_rows = x + offsets(x_walks[0], row)[:, None]
    row_inside = inside(x_walks[0], row)[:, None]
    y_cols, col_inside = _features(y_walks[1], line.to(INDEX), col, WIDTH)
    value_cols = values + offsets(value_walks[2], col)[None, :]
    entries += first.to(INDEX) * 2

    total = tl.zeros((ROWS, COLS), tl.float32)
    for step in range((length.to(INDEX) * PITCH + DEPTH - 1) // DEPTH):
        if PITCH % DEPTH == 0:
            entry = step // (PITCH // DEPTH)
            within = step % (PITCH // DEPTH) * DEPTH + tl.arange(0, DEPTH)
        else:
            k = step * DEPTH + tl.arange(0, DEPTH)
            entry = tl.minimum(k // PITCH, length - 1)
            within = k % PITCH
        source = tl.load(entries + entry * 2).to(INDEX)
        block = tl.load(entries + entry * 2 + 1).to(INDEX)
        x_cols, k_inside = _features(x_walks[1], source, within, HEIGHT)
        if PITCH % DEPTH != 0:
            k_inside &= k // PITCH < length
        if gate is not None:
            scale = tl.load(gate + block).to(tl.float32)
            k_inside &= tl.full((DEPTH,), scale, tl.float32) != 0
        value_rows = offsets(value_walks[0], block) + offsets(value_walks[1], within)
        left = tl.load(x_rows + x_cols[None, :], row_inside & k_inside[None, :], other=0.0)
        mask = k_inside[:, None] & col_inside[None, :]
        right = tl.load(value_cols + value_rows[:, None], mask, other=0.0)
        if gate is None:
            total = multiply_add(total, left, right, MODE)
        else:
            # Scaling the block instead would round it to half precision a second time.
            total += scale * multiply_add(tl.zeros_like(total), left, right, MODE)

    whole = True
    if parts is not None:
        part = tl.load(segment + 3).to(INDEX)
        whole = part < 0
        if part >= 0:
            at_part = parts + (part * y_walks[0].size + row)[:, None] * WIDTH + col[None, :]
            tl.store(at_part, total, row_inside & (col < WIDTH)[None, :])
    if whole:
        at = y + offsets(y_walks[0], row)[:, None] + y_cols[None, :]
        store(at, inside(y_walks[0], row)[:, None] & col_inside[None, :], total, 1.0, None)


@triton.jit
def join(
    parts: tl.tensor,
    y: tl.tensor,
    cuts: tl.tensor,  # see `Lines`
    y_walks: tl.tuple,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    WIDTH: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One tile of y in a line that was cut: the sum of its segments' parts, in their order."""
    col_tiles: tl.constexpr = (WIDTH + COLS - 1) // COLS
    row_tiles = (y_walks[0].size + ROWS - 1) // ROWS
    program = tl.program_id(0).to(INDEX)
    col = program % col_tiles * COLS + tl.arange(0, COLS)
    row = program // col_tiles % row_tiles * ROWS + tl.arange(0, ROWS)
    cut = cuts + program // col_tiles // row_tiles * 3
    y_cols, col_inside = _features(y_walks[1], tl.load(cut).to(INDEX), col, WIDTH)
    mask = inside(y_walks[0], row)[:, None] & col_inside[None, :]

    first = tl.load(cut + 1).to(INDEX)
    total = tl.zeros((ROWS, COLS), tl.float32)
    for step in range(tl.load(cut + 2)):
        at = parts + ((first + step) * y_walks[0].size + row)[:, None] * WIDTH + col[None, :]
        total += tl.load(at, mask, other=0.0)
    store(y + offsets(y_walks[0], row)[:, None] + y_cols[None, :], mask, total, 1.0, None)


@triton.jit(do_not_specialize=["run_count"])
def sampled(
    a: tl.tensor,
    b: tl.tensor,
    gate: tl.tensor,  # or None
    out: tl.tensor,
    runs: tl.tensor,  # see `Tables`
    block_cols: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    a_walks: tl.tuple,  # M, K
    b_walks: tl.tuple,  # K, N
    out_walks: tl.tuple,  # blocks, their rows, their columns
    run_count: tl.tensor,
    chunk: tl.tensor,  # K is split as in the dense kernels
    split_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,  # of each block
    RUN: tl.constexpr,
    DEPTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    MODE: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One tile of a run of stored blocks of a @ b. Beyond a ragged edge the product is zero.

    Small blocks wait on L2, so the blocks of a run lie side by side in the tile and share a.
    """
    col_tiles: tl.constexpr = (WIDTH + COLS - 1) // COLS
    row_tiles: tl.constexpr = (HEIGHT + ROWS - 1) // ROWS
    program = tl.program_id(0).to(INDEX)
    run = runs + program // (col_tiles * row_tiles) % run_count * 3
    split = program // (col_tiles * row_tiles) // run_count
    row = program // col_tiles % row_tiles * ROWS + tl.arange(0, ROWS)
    col = program % col_tiles * COLS + tl.arange(0, RUN * COLS) % COLS
    slot, length = tl.arange(0, RUN * COLS) // COLS, tl.load(run + 2)
    block = tl.load(run + 1).to(INDEX) + tl.minimum(slot, length - 1)
    a_rows, row_inside = _features(a_walks[0], tl.load(run).to(INDEX), row, HEIGHT)
    b_cols, col_inside = _features(b_walks[1], tl.load(block_cols + block).to(INDEX), col, WIDTH)
    col_inside &= slot < length

    first_step = split * (chunk // DEPTH)
    steps = tl.minimum(chunk // DEPTH, (a_walks[1].size + DEPTH - 1) // DEPTH - first_step)
    if gate is not None:
        scale = tl.load(gate + block).to(tl.float32)
        col_inside &= scale != 0
        steps *= tl.max(col_inside.to(tl.int32))
    total = tl.zeros((ROWS, RUN * COLS), tl.float32)
    for step in range(steps):
        k = (first_step + step) * DEPTH + tl.arange(0, DEPTH)
        at_a = a + a_rows[:, None] + offsets(a_walks[1], k)[None, :]
        at_b = b + offsets(b_walks[0], k)[:, None] + b_cols[None, :]
        left = tl.load(at_a, row_inside[:, None] & inside(a_walks[1], k)[None, :], other=0.0)
        right = tl.load(at_b, inside(b_walks[0], k)[:, None] & col_inside[None, :], other=0.0)
        total = multiply_add(total, left, right, MODE)
    if gate is not None:
        total *= scale[None, :]
    total = tl.where(row_inside[:, None] & col_inside[None, :], total, 0.0)

    out += split * multiple(split_stride, out_walks[0].grain)
    at, mask = locate(out, out_walks[1], row, out_walks[2], col)
    at += offsets(out_walks[0], block)[None, :]
    store(at, mask & (slot < length)[None, :], total, alpha, beta)


@triton.jit
def norms(
    x: tl.tensor,
    out: tl.tensor,  # (blocks, samples), each row contiguous
    x_walks: tl.tuple,  # features, samples
    out_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    SIDE: tl.constexpr,
    L2: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """The largest magnitude, or the L2 norm, of one block of features in COLS samples."""
    blocks = (x_walks[0].size + SIDE - 1) // SIDE
    program = tl.program_id(0).to(INDEX)
    block = program % blocks
    sample = program // blocks * COLS + tl.arange(0, COLS)
    x_cols = x + offsets(x_walks[1], sample)[None, :]
    largest = tl.zeros((COLS,), tl.float32)
    squares = tl.zeros((COLS,), tl.float32)  # in units of largest**2, which may overflow
    for start in range(0, SIDE, ROWS):
        x_rows, row_inside = _features(x_walks[0], block, start + tl.arange(0, ROWS), SIDE)
        mask = row_inside[:, None] & inside(x_walks[1], sample)[None, :]
        tile = tl.abs(tl.load(x_cols + x_rows[:, None], mask, other=0.0).to(tl.float32))
        # tl.max drops NaN. Magnitudes order as their bits do, and there NaN is the greatest.
        bits = tl.max(tile.to(tl.int32, bitcast=True), 0)
        grown = tl.maximum(bits, largest.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
        if L2:
            unit = tl.where((grown > 0) & (grown < float("inf")), grown, 1.0)
            scaled = tile / unit[None, :]
            squares = squares * (largest / unit) * (largest / unit) + tl.sum(scaled * scaled, 0)
        largest = grown
    if L2:
        largest *= tl.sqrt(squares)
    tl.store(out + block * out_stride + sample, largest, inside(x_walks[1], sample))
