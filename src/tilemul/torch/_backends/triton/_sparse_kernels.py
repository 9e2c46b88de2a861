"""SpMM, SDDMM, and the norms behind block scores.

A line is a row or a column of blocks. `_tables` says how their blocks are listed.
"""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl

from tilemul.torch._backends.triton._tile_ops import (
    has_nan,
    inside,
    locate,
    multiple,
    multiply_add,
    offsets,
    store,
    tiles_along,
)


@triton.jit
def _features(
    indexer: tl.tuple, block: tl.tensor, within: tl.tensor, SIDE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where places `within` a block lie along a dense axis, and whether they exist."""
    feature = block * SIDE + within
    return offsets(indexer, feature), (within < SIDE) & inside(indexer, feature)


@triton.jit
def _line_product(
    x: tl.tensor,
    values: tl.tensor,
    gate: tl.tensor,
    sources: tl.tensor,  # the first entry
    blocks: tl.tensor,  # the first of its numbers that is wanted
    length: tl.tensor,
    x_indexers: tl.tuple,
    value_indexers: tl.tuple,
    row: tl.tensor,
    col: tl.tensor,  # within its block
    col_inside: tl.tensor,
    STRIDE: tl.constexpr,  # of the entries
    LINES: tl.constexpr,
    DEPTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    PITCH: tl.constexpr,
    MODE: tl.constexpr,
) -> tl.tensor:
    """The entries' blocks count as one long K, so that a step can span several small blocks, or a
    part of a large one."""
    COLS: tl.constexpr = col.shape[0]
    x_rows = x + offsets(x_indexers[0], row)[:, None]
    row_inside = inside(x_indexers[0], row)[:, None]
    value_cols = values + offsets(value_indexers[2], col.to(row.dtype))[None, :]
    total = tl.zeros((row.shape[0], COLS), tl.float32)
    lane = tl.arange(0, DEPTH).to(row.dtype)
    for step in range((length * PITCH + DEPTH - 1) // DEPTH):
        if PITCH % DEPTH == 0:
            entry = step // (PITCH // DEPTH)
            within = step % (PITCH // DEPTH) * DEPTH + lane
        else:
            k = step * DEPTH + lane
            entry = tl.minimum(k // PITCH, length - 1)
            within = k % PITCH
        source = tl.load(sources + entry * STRIDE).to(row.dtype)
        x_cols, k_inside = _features(x_indexers[1], source, within, HEIGHT)
        if PITCH % DEPTH != 0:
            k_inside &= k // PITCH < length
        if LINES == 1:
            block = tl.load(blocks + entry * STRIDE).to(row.dtype)
            if STRIDE > 2:  # one line of a bundle
                k_inside &= tl.full((DEPTH,), block, row.dtype) >= 0
            if gate is not None:
                scale = tl.load(gate + block).to(tl.float32)
                k_inside &= tl.full((DEPTH,), scale, tl.float32) != 0
            places = (offsets(value_indexers[0], block) + offsets(value_indexers[1], within))[
                :, None
            ]
            mask = k_inside[:, None] & col_inside[None, :]
        else:
            tl.static_assert(DEPTH == PITCH)
            block = tl.full((1, COLS), -1, row.dtype)
            for line in tl.static_range(LINES):
                is_line = (tl.arange(0, COLS) // (COLS // LINES) == line)[None, :]
                block = tl.where(is_line, tl.load(blocks + entry * STRIDE + line), block)
            places = offsets(value_indexers[0], block) + offsets(value_indexers[1], within)[:, None]
            mask = k_inside[:, None] & col_inside[None, :] & (block >= 0)
        left = tl.load(x_rows + x_cols[None, :], row_inside & k_inside[None, :], other=0.0)
        right = tl.load(value_cols + places, mask, other=0.0)
        if gate is None:
            total = multiply_add(total, left, right, MODE)
        else:
            # Scaling the block instead would round it to half precision a second time.
            total += scale * multiply_add(tl.zeros_like(total), left, right, MODE)
    return total


@triton.jit
def _write(
    y: tl.tensor,
    bias: tl.tensor,  # contiguous, or None
    y_indexers: tl.tuple,
    row: tl.tensor,
    line: tl.tensor,
    col: tl.tensor,
    total: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    y_cols, col_inside = _features(y_indexers[1], line, col, WIDTH)
    if bias is not None:
        total += tl.load(bias + line * WIDTH + col, col_inside).to(tl.float32)[None, :]
    at = y + offsets(y_indexers[0], row)[:, None] + y_cols[None, :]
    store(at, inside(y_indexers[0], row)[:, None] & col_inside[None, :], total, 1.0, None)


@triton.jit(do_not_specialize=["entries_start", "segments_start"])
def spmm(
    x: tl.tensor,
    values: tl.tensor,
    gate: tl.tensor,  # or None
    bias: tl.tensor,  # or None
    y: tl.tensor,
    parts: tl.tensor,  # float32 (part, row, WIDTH); None if no line is cut
    tables: tl.tensor,
    entries_start: tl.tensor,  # see `Lines`
    segments_start: tl.tensor,
    x_indexers: tl.tuple,  # the other axes, the features
    value_indexers: tl.tuple,  # blocks, along x's features, along y's features
    y_indexers: tl.tuple,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,  # of each line
    LINES: tl.constexpr,  # that lie side by side in a tile, and share their loads of x
    DEPTH: tl.constexpr,
    HEIGHT: tl.constexpr,  # a block is HEIGHT of x's features by WIDTH of y's
    WIDTH: tl.constexpr,
    PITCH: tl.constexpr,  # HEIGHT; with gates, rounded up so that a step stays in one block
    MODE: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One tile of y, from one segment of a line of blocks, or of a bundle of lines."""
    col_tiles: tl.constexpr = (WIDTH + COLS - 1) // COLS
    row_tiles = tiles_along(y_indexers[0].size, ROWS, INDEX)
    program = tl.program_id(0).to(INDEX)
    # Segments vary fastest: programs that run together then share their rows of x in L2.
    count = tl.num_programs(0) // (col_tiles * row_tiles)
    segment = tables + segments_start + program // col_tiles % count * 4
    row = program // col_tiles // count * ROWS + tl.arange(0, ROWS)
    first_line, length = tl.load(segment).to(INDEX) * LINES, tl.load(segment + 2).to(INDEX)
    sources = tables + entries_start + tl.load(segment + 1) * (1 + LINES)
    col = program % col_tiles * COLS + tl.arange(0, LINES * COLS) % COLS
    line = first_line + tl.arange(0, LINES * COLS) // COLS if LINES > 1 else first_line

    _, col_inside = _features(y_indexers[1], line, col, WIDTH)
    total = _line_product(
        x, values, gate, sources, sources + 1, length, x_indexers, value_indexers, row, col,
        col_inside, 1 + LINES, LINES, DEPTH, HEIGHT, PITCH, MODE,
    )  # fmt: skip
    is_final = True
    if parts is not None:
        part = tl.load(segment + 3).to(INDEX)
        is_final = part < 0
        if part >= 0:
            at_part = parts + (part * y_indexers[0].size + row)[:, None] * WIDTH + col[None, :]
            tl.store(at_part, total, inside(y_indexers[0], row)[:, None] & col_inside[None, :])
    if LINES > 1:
        # A NaN may have come from an infinite x and the zeros of an absent block.
        is_final = not has_nan(total)
    if is_final:
        _write(y, bias, y_indexers, row, line, col, total, WIDTH)
    elif LINES > 1:
        own_col = tl.arange(0, COLS)
        for slot in range(LINES):
            own_inside = _features(y_indexers[1], first_line + slot, own_col, WIDTH)[1]
            own = _line_product(
                x, values, gate, sources, sources + 1 + slot, length, x_indexers, value_indexers,
                row, own_col, own_inside, 1 + LINES, 1, DEPTH, HEIGHT, PITCH, MODE,
            )  # fmt: skip
            _write(y, bias, y_indexers, row, first_line + slot, own_col, own, WIDTH)


@triton.jit(do_not_specialize=["cuts_start"])
def add_segments(
    parts: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    tables: tl.tensor,
    cuts_start: tl.tensor,  # see `Lines`
    y_indexers: tl.tuple,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    WIDTH: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One tile of y in a line that was cut: the sum of its segments' parts, in their order."""
    col_tiles: tl.constexpr = (WIDTH + COLS - 1) // COLS
    row_tiles = tiles_along(y_indexers[0].size, ROWS, INDEX)
    program = tl.program_id(0).to(INDEX)
    col = program % col_tiles * COLS + tl.arange(0, COLS)
    row = program // col_tiles % row_tiles * ROWS + tl.arange(0, ROWS)
    cut = tables + cuts_start + program // col_tiles // row_tiles * 3
    line, first = tl.load(cut).to(INDEX), tl.load(cut + 1).to(INDEX)
    _, col_inside = _features(y_indexers[1], line, col, WIDTH)
    mask = inside(y_indexers[0], row)[:, None] & col_inside[None, :]

    total = tl.zeros((ROWS, COLS), tl.float32)
    for step in range(tl.load(cut + 2)):
        at = parts + ((first + step) * y_indexers[0].size + row)[:, None] * WIDTH + col[None, :]
        total += tl.load(at, mask, other=0.0)
    _write(y, bias, y_indexers, row, line, col, total, WIDTH)


@triton.jit(do_not_specialize=["runs_start", "run_count"])
def sddmm(
    a: tl.tensor,
    b: tl.tensor,
    gate: tl.tensor,  # or None
    out: tl.tensor,
    tables: tl.tensor,  # which start with `Contents.blocks`
    alpha: tl.tensor,
    beta: tl.tensor,
    a_indexers: tl.tuple,  # M, K
    b_indexers: tl.tuple,  # K, N
    out_indexers: tl.tuple,  # blocks, their rows, their columns
    runs_start: tl.tensor,  # see `Contents`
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
    run = tables + runs_start + program // (col_tiles * row_tiles) % run_count * 3
    split = program // (col_tiles * row_tiles) // run_count
    row = program // col_tiles % row_tiles * ROWS + tl.arange(0, ROWS)
    col = program % col_tiles * COLS + tl.arange(0, RUN * COLS) % COLS
    slot, length = tl.arange(0, RUN * COLS) // COLS, tl.load(run + 2)
    entry = tables + 2 * (tl.load(run + 1) + tl.minimum(slot, tl.maximum(length - 1, 0)))
    block = tl.load(entry + 1).to(INDEX)
    a_rows, row_inside = _features(a_indexers[0], tl.load(run).to(INDEX), row, HEIGHT)
    b_cols, col_inside = _features(b_indexers[1], tl.load(entry).to(INDEX), col, WIDTH)
    col_inside &= slot < length

    first_step = split * (chunk // DEPTH)
    steps = tl.minimum(chunk // DEPTH, tiles_along(a_indexers[1].size, DEPTH, INDEX) - first_step)
    steps = tl.where(length > 0, steps, 0)
    if gate is not None:
        scale = tl.load(gate + block).to(tl.float32)
        col_inside &= scale != 0
        steps *= tl.max(col_inside.to(tl.int32))
    total = tl.zeros((ROWS, RUN * COLS), tl.float32)
    for step in range(steps):
        k = (first_step + step) * DEPTH + tl.arange(0, DEPTH)
        at_a = a + a_rows[:, None] + offsets(a_indexers[1], k)[None, :]
        at_b = b + offsets(b_indexers[0], k)[:, None] + b_cols[None, :]
        left = tl.load(at_a, row_inside[:, None] & inside(a_indexers[1], k)[None, :], other=0.0)
        right = tl.load(at_b, inside(b_indexers[0], k)[:, None] & col_inside[None, :], other=0.0)
        total = multiply_add(total, left, right, MODE)
    if gate is not None:
        total *= scale[None, :]
    total = tl.where(row_inside[:, None] & col_inside[None, :], total, 0.0)

    out += split * multiple(split_stride, out_indexers[0].vector)
    at, mask = locate(out, out_indexers[1], row, out_indexers[2], col)
    at += offsets(out_indexers[0], block)[None, :]
    store(at, mask & (slot < length)[None, :], total, alpha, beta)


@triton.jit
def block_norms(
    x: tl.tensor,
    out: tl.tensor,  # (blocks, samples), each row contiguous
    x_indexers: tl.tuple,  # features, samples
    out_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    SIDE: tl.constexpr,
    L2: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """The largest magnitude, or the L2 norm, of one block of features in COLS samples."""
    blocks = tiles_along(x_indexers[0].size, SIDE, INDEX)
    program = tl.program_id(0).to(INDEX)
    block = program % blocks
    sample = program // blocks * COLS + tl.arange(0, COLS)
    x_cols = x + offsets(x_indexers[1], sample)[None, :]
    largest = tl.zeros((COLS,), tl.float32)
    squares = tl.zeros((COLS,), tl.float32)  # in units of largest**2, which may overflow
    for step in range((SIDE + ROWS - 1) // ROWS):
        within = tl.cast(step, INDEX) * ROWS + tl.arange(0, ROWS)
        x_rows, row_inside = _features(x_indexers[0], block, within, SIDE)
        mask = row_inside[:, None] & inside(x_indexers[1], sample)[None, :]
        tile = tl.abs(tl.load(x_cols + x_rows[:, None], mask, other=0.0).to(tl.float32))
        # tl.max drops NaN. Magnitudes order as their bits do, and there NaN is the greatest.
        bits = tl.max(tile.to(tl.int32, bitcast=True), 0)
        grown = tl.maximum(bits, largest.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
        if L2:
            divisor = tl.where((grown > 0) & (grown < float("inf")), grown, 1.0)
            scaled = tile / divisor[None, :]
            squares = squares * (largest / divisor) * (largest / divisor) + tl.sum(
                scaled * scaled, 0
            )
        largest = grown
    if L2:
        largest *= tl.sqrt(squares)
    tl.store(out + block * out_stride + sample, largest, inside(x_indexers[1], sample))
