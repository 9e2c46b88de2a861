"""Dense products over a problem's axes: a tensor-core GEMM, and a reduction for thin shapes.

Each tensor comes with its indexers (see `_indexing`). With K split in `splits` parts of `chunk`
elements, part s is written `s * split_stride` elements further on, for a second launch to add up.
"""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl

from tilemul.torch._backends.triton._post_ops import biased, write, write_skewed
from tilemul.torch._backends.triton._tile_ops import (
    banded,
    inside,
    locate,
    multiply_add,
    offsets,
    tiles_along,
)

# Neighbouring programs cover this many rows of tiles, so that they share operands in L2.
_BAND_ROWS = tl.constexpr(8)
_GROUPS_AT_ONCE = tl.constexpr(128)
_QUANTIZATION_BLOCK = tl.constexpr(32)  # the inputs that share a scale


@triton.jit
def _swap_rows(tile: tl.tensor, inner: tl.constexpr, outer: tl.constexpr) -> tl.tensor:
    """Exchange the two innermost axes that the rows run over."""
    if inner > 1:
        rows: tl.constexpr = tile.shape[0]
        cols: tl.constexpr = tile.shape[1]
        pieces = tl.reshape(tile, (rows // (inner * outer), outer, inner, cols))
        tile = tl.reshape(tl.permute(pieces, (0, 2, 1, 3)), (rows, cols))
    return tile


@triton.jit
def _bounds(ends: tl.tensor, groups: tl.tensor, each: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where each of these groups starts and stops. Those beyond the last are empty."""
    starts = tl.load(ends + tl.minimum(each, groups) - 1, each > 0, other=0)
    return starts.to(each.dtype), tl.load(ends + tl.minimum(each, groups - 1)).to(each.dtype)


@triton.jit
def check_ends(ends: tl.tensor, groups: tl.tensor, rows: tl.tensor) -> None:
    """Apart from `gemm`, where an assertion makes ptxas wait for each tensor-core instruction."""
    is_valid = tl.load(ends + groups - 1).to(tl.int64) == rows
    for step in range(tiles_along(groups, _GROUPS_AT_ONCE, tl.int64)):
        each = step * _GROUPS_AT_ONCE + tl.arange(0, _GROUPS_AT_ONCE).to(tl.int64)
        starts, stops = _bounds(ends, groups, each)
        is_valid &= tl.max((stops < starts).to(tl.int32)) == 0
    assert is_valid, "offsets must not fall or be negative, and must end at the number of rows"


@triton.jit
def _group_of(
    ends: tl.tensor, groups: tl.tensor, tile: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's group, first row and end. A spare tile is empty.

    Each group has a tile for every ROWS rows, or just one if ROWS is 0.
    """
    group, first, end, passed = tile * 0, tile * 0, tile * 0, tile * 0
    for base in range(0, groups, _GROUPS_AT_ONCE):
        each = base + tl.arange(0, _GROUPS_AT_ONCE).to(tile.dtype)
        starts, stops = _bounds(ends, groups, each)
        tiles = (stops - starts + ROWS - 1) // ROWS if ROWS else each * 0 + 1
        within = tile - passed - (tl.cumsum(tiles, 0) - tiles)
        is_mine = (within >= 0) & (within < tiles)
        group += tl.sum(tl.where(is_mine, each, 0))
        first += tl.sum(tl.where(is_mine, starts + within * ROWS, 0))
        end += tl.sum(tl.where(is_mine, stops, 0))
        passed += tl.sum(tiles)
    return group, first, end


@triton.jit
def _loaded_by_tma(
    descriptor: tl.tensor, indexers: tl.tuple, batch: tl.tensor, row: tl.tensor, col: tl.tensor
) -> tl.tensor:
    """A tile by TMA, which wants the unit stride last."""
    outer, inner = (row, col) if indexers[2].unit_stride else (col, row)
    if len(descriptor.block_shape) == 3:
        tile = descriptor.load([batch, outer, inner])
        tile = tl.reshape(tile, (tile.shape[1], tile.shape[2]))
    else:
        tile = descriptor.load([outer, inner])
    return tile if indexers[2].unit_stride else tile.T


@triton.jit
def _loaded(
    base: tl.tensor,
    indexers: tl.tuple,
    batch: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    wanted: tl.tensor,  # None, or a further mask
) -> tl.tensor:
    at, mask = locate(base + offsets(indexers[0], batch), indexers[1], row, indexers[2], col)
    if wanted is not None:
        mask &= wanted
    return tl.load(at, mask, other=0)


@triton.jit
def _dequantized(
    values: tl.tensor,  # a tile of int8 weights, as (outputs, inputs) or as its transpose
    scales: tl.tensor,  # contiguous
    outputs: tl.tensor,
    inputs: tl.tensor,
    first_output: tl.tensor,
    first_input: tl.tensor,
    INPUTS_AXIS: tl.constexpr,
) -> tl.tensor:
    ROWS: tl.constexpr = values.shape[0]
    COLS: tl.constexpr = values.shape[1]
    RUN: tl.constexpr = min(values.shape[INPUTS_AXIS], _QUANTIZATION_BLOCK)
    output = first_output + tl.arange(0, values.shape[1 - INPUTS_AXIS])
    block = first_input // _QUANTIZATION_BLOCK + tl.arange(0, values.shape[INPUTS_AXIS] // RUN)
    blocks = (inputs + _QUANTIZATION_BLOCK - 1) // _QUANTIZATION_BLOCK
    if INPUTS_AXIS == 1:
        output, block = output[:, None, None], block[None, :, None]
        values = tl.reshape(values, (ROWS, COLS // RUN, RUN))
    else:
        output, block = output[None, None, :], block[:, None, None]
        values = tl.reshape(values, (ROWS // RUN, RUN, COLS))
    factors = tl.load(scales + output * blocks + block, (output < outputs) & (block < blocks), 0.0)
    return tl.reshape(values.to(tl.float32) * factors.to(tl.float32), (ROWS, COLS))


@triton.jit
def gemm(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    bias: tl.tensor,  # this and the next three may be None
    kept: tl.tensor,  # for the activation's input
    scales: tl.tensor,  # of an int8 a
    ends: tl.tensor,  # of groups, which take the place of the batch; see `check_ends`
    more_b: tl.tensor,  # None, or b's descriptor for a tile of MORE_COLS
    a_indexers: tl.tuple,  # batch, M, K
    b_indexers: tl.tuple,  # batch, K, N
    c_indexers: tl.tuple,  # batch, M, N
    chunk: tl.tensor,
    split_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    MODE: tl.constexpr,
    INDEX: tl.constexpr,
    bias_indexers: tl.tuple = None,  # M, N
    MORE_COLS: tl.constexpr = 0,  # of a second tile beside it, since sides are powers of two
    SWAPS: tl.constexpr = (1, 1, 1, 1, 1, 1),  # `Order.swap` of M, N and K, one after the other
    DESCRIPTORS: tl.constexpr = False,  # a and b are tensor descriptors, for TMA
    PERSISTENT: tl.constexpr = False,  # a program loads its next tile while it writes the last
    SKEW: tl.constexpr = 0,  # the elements in a vector of c, if its rows are not aligned to them
    RAGGED: tl.constexpr = "",  # whether groups divide "m" or "k"
    INPUTS_AXIS: tl.constexpr = 1,  # the one of a along which elements share a scale
    BIAS_VARIES: tl.constexpr = "cols",
    ACTIVATION: tl.constexpr = "",
) -> None:
    # Triton passes a size below 2**31 in 32 bits whatever INDEX is, so rounding up could wrap.
    height, width = tl.cast(c_indexers[1].size, INDEX), tl.cast(c_indexers[2].size, INDEX)
    depth, groups = tl.cast(a_indexers[2].size, INDEX), tl.cast(c_indexers[0].size, INDEX)
    batches = groups
    tile_rows = (height + ROWS - 1) // ROWS
    tile_cols = (width + COLS + MORE_COLS - 1) // (COLS + MORE_COLS)
    if SKEW:
        tile_rows = (tile_rows + SKEW - 1) // SKEW * SKEW
        tile_cols = (width + SKEW + COLS - 2) // COLS
    if RAGGED == "m":  # as many as any offsets can need
        tile_rows, batches = tl.minimum(height, (height + groups * (ROWS - 1)) // ROWS), 1
    tiles = tile_rows * tile_cols
    turns = (tiles * batches - tl.program_id(0) - 1) // tl.num_programs(0) + 1 if PERSISTENT else 1

    for turn in tl.range(turns, flatten=PERSISTENT):
        program = tl.program_id(0).to(INDEX) + turn * tl.num_programs(0)
        tile_row, tile_col = banded(program % tiles, tile_rows, tile_cols, _BAND_ROWS)
        batch, split = program // tiles % batches, 0 if PERSISTENT else program // tiles // batches
        first_row, first_col = tile_row * ROWS, tile_col * (COLS + MORE_COLS)
        first_k = split * (chunk // DEPTH) * DEPTH
        steps = (tl.minimum(chunk, depth - first_k) + DEPTH - 1) // DEPTH
        if RAGGED == "m":
            batch, first_row, end = _group_of(ends, groups, tile_row, ROWS)
            steps = tl.where(first_row < end, steps, 0)
        elif RAGGED == "k":
            _, first_k, end = _group_of(ends, groups, batch, 0)
            steps = (end - first_k + DEPTH - 1) // DEPTH
        row = first_row + tl.arange(0, ROWS)
        if SKEW:
            # Rows that are SKEW apart are misaligned alike, so a tile of them can shift as one.
            row = (tile_row // SKEW * ROWS + tl.arange(0, ROWS)) * SKEW + tile_row % SKEW
            first_col -= tile_row % SKEW * c_indexers[1].strides[0] % SKEW
        col = first_col + tl.arange(0, COLS)

        total = tl.zeros((ROWS, COLS), tl.float32)
        if MORE_COLS:
            more_col = first_col + COLS + tl.arange(0, MORE_COLS)
            more = tl.zeros((ROWS, MORE_COLS), tl.float32)
        # If the loop could be skipped, ptxas might wait for each tensor-core instruction.
        for step in range(tl.maximum(steps, 1)):
            next_k = first_k + step * DEPTH
            k = next_k + tl.arange(0, DEPTH)
            if DESCRIPTORS:
                left = _loaded_by_tma(a, a_indexers, batch, first_row, next_k)
                right = _loaded_by_tma(b, b_indexers, batch, next_k, first_col)
            elif RAGGED == "k":
                left = _loaded(a, a_indexers, batch, row, k, (k < end)[None, :])
                right = _loaded(b, b_indexers, batch, k, col, (k < end)[:, None])
            else:
                left = _loaded(a, a_indexers, batch, row, k, None)
                right = _loaded(b, b_indexers, batch, k, col, (col >= 0)[None, :] if SKEW else None)
                right = _swap_rows(right, SWAPS[5], SWAPS[4])
            if scales is not None:
                if INPUTS_AXIS == 1:
                    left = _dequantized(left, scales, height, depth, first_row, next_k, 1)
                else:
                    left = _dequantized(left, scales, depth, height, next_k, first_row, 0)
                left = left.to(right.dtype) if MODE == "half" else left
            total = multiply_add(total, left, right, MODE)
            if MORE_COLS:
                if DESCRIPTORS:
                    beside = _loaded_by_tma(more_b, b_indexers, batch, next_k, first_col + COLS)
                else:
                    beside = _loaded(b, b_indexers, batch, k, more_col, None)
                more = multiply_add(more, left, _swap_rows(beside, SWAPS[5], SWAPS[4]), MODE)

        start = split * split_stride + offsets(c_indexers[0], batch)
        for part in tl.static_range(2 if MORE_COLS else 1):
            sums, cols = (more, more_col) if part else (total, col)
            sums = _swap_rows(sums, SWAPS[0], SWAPS[1])
            if SWAPS[2] > 1:
                sums = _swap_rows(sums.T, SWAPS[2], SWAPS[3]).T
            sums = biased(sums, bias, bias_indexers, row, cols, BIAS_VARIES)
            places, mask = locate(start, c_indexers[1], row, c_indexers[2], cols)
            if RAGGED == "m":
                mask &= (row < end)[:, None]
            if SKEW:
                write_skewed(
                    c, kept, c_indexers, row, first_col, sums, alpha, beta, SKEW, ACTIVATION
                )
            else:
                write(c, kept, places, mask, sums, alpha, beta, ACTIVATION)


@triton.jit
def reduce(
    a: tl.tensor,
    b: tl.tensor,  # None for a plain sum
    c: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    bias: tl.tensor,
    kept: tl.tensor,
    a_indexers: tl.tuple,  # all axes of the result, K
    b_indexers: tl.tuple,
    c_indexer: tl.tuple,
    chunk: tl.tensor,
    split_stride: tl.tensor,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    B_IS_VECTOR: tl.constexpr,  # the same for every row, so it is loaded once
    INDEX: tl.constexpr,
    bias_indexer: tl.tuple = None,
    ACTIVATION: tl.constexpr = "",
) -> None:
    tiles = tiles_along(c_indexer.size, ROWS, INDEX)
    program = tl.program_id(0).to(INDEX)
    split = program // tiles
    row = program % tiles * ROWS + tl.arange(0, ROWS)

    first_step = split * (chunk // DEPTH)
    steps = tl.minimum(chunk // DEPTH, tiles_along(a_indexers[1].size, DEPTH, INDEX) - first_step)
    # Lanes meet only after the loop, which is then all loads and multiply-adds.
    total = tl.zeros((ROWS, DEPTH), tl.float32)
    for step in range(steps):
        k = (first_step + step) * DEPTH + tl.arange(0, DEPTH)
        at, mask = locate(a, a_indexers[0], row, a_indexers[1], k)
        terms = tl.load(at, mask, other=0.0).to(tl.float32)
        if B_IS_VECTOR:
            vector = tl.load(b + offsets(b_indexers[1], k), inside(b_indexers[1], k), other=0.0)
            terms *= vector.to(tl.float32)[None, :]
        elif b is not None:
            at_b, mask_b = locate(b, b_indexers[0], row, b_indexers[1], k)
            terms *= tl.load(at_b, mask_b, other=0.0).to(tl.float32)
        total += terms

    sums, is_there = tl.sum(total, 1), inside(c_indexer, row)
    if bias is not None:
        sums += tl.load(bias + offsets(bias_indexer, row), is_there).to(tl.float32)
    places = split * split_stride + offsets(c_indexer, row)
    write(c, kept, places, is_there, sums, alpha, beta, ACTIVATION)
