"""Dense products over a problem's axes: a tensor-core GEMM, and a reduction for thin shapes.

Each tensor comes with its walks (see `_walks`). With K split in `splits` parts of `chunk`
elements, part s is written `s * split_stride` elements further on, for a second launch to add up.
"""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl

from tilemul.torch._triton._tile_ops import inside, locate, multiply_add, offsets, store

# Neighbouring programs cover this many rows of tiles, so that they share operands in L2.
_GROUP_ROWS = tl.constexpr(8)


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
def gemm(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    a_walks: tl.tuple,  # batch, M, K
    b_walks: tl.tuple,  # batch, K, N
    c_walks: tl.tuple,  # batch, M, N
    chunk: tl.tensor,
    split_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    SWAPS: tl.constexpr,  # `Order.swap` of M, N and K, one after the other
    DESCRIPTORS: tl.constexpr,  # a and b are tensor descriptors, for Hopper's copy engine
    MODE: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    tile_rows = (c_walks[1].size + ROWS - 1) // ROWS
    tile_cols = (c_walks[2].size + COLS - 1) // COLS
    program = tl.program_id(0).to(INDEX)
    tile = program % (tile_rows * tile_cols)
    batch = program // (tile_rows * tile_cols) % c_walks[0].size
    split = program // (tile_rows * tile_cols) // c_walks[0].size

    group_start = tile // tile_cols // _GROUP_ROWS * _GROUP_ROWS
    group_rows = tl.minimum(tile_rows - group_start, _GROUP_ROWS)
    in_group = tile - group_start * tile_cols
    first_row = (group_start + in_group % group_rows) * ROWS
    first_col = in_group // group_rows * COLS
    row = first_row + tl.arange(0, ROWS)
    col = first_col + tl.arange(0, COLS)

    first_step = split * (chunk // DEPTH)
    steps = tl.minimum(chunk // DEPTH, (a_walks[2].size + DEPTH - 1) // DEPTH - first_step)
    total = tl.zeros((ROWS, COLS), tl.float32)
    for step in range(steps):
        first_k = (first_step + step) * DEPTH
        if DESCRIPTORS:
            left = (
                a.load([first_row, first_k]) if a_walks[2].unit else a.load([first_k, first_row]).T
            )
            right = (
                b.load([first_k, first_col]) if b_walks[2].unit else b.load([first_col, first_k]).T
            )
        else:
            k = first_k + tl.arange(0, DEPTH)
            at, mask = locate(a + offsets(a_walks[0], batch), a_walks[1], row, a_walks[2], k)
            left = tl.load(at, mask, other=0.0)
            at_b, mask_b = locate(b + offsets(b_walks[0], batch), b_walks[1], k, b_walks[2], col)
            right = _swap_rows(tl.load(at_b, mask_b, other=0.0), SWAPS[5], SWAPS[4])
        total = multiply_add(total, left, right, MODE)

    total = _swap_rows(total, SWAPS[0], SWAPS[1])
    if SWAPS[2] > 1:
        total = _swap_rows(total.T, SWAPS[2], SWAPS[3]).T
    c += split * split_stride + offsets(c_walks[0], batch)
    at_c, mask_c = locate(c, c_walks[1], row, c_walks[2], col)
    store(at_c, mask_c, total, alpha, beta)


@triton.jit
def reduce(
    a: tl.tensor,
    b: tl.tensor,  # None for a plain sum
    c: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    a_walks: tl.tuple,  # all axes of the result, K
    b_walks: tl.tuple,
    c_walk: tl.tuple,
    chunk: tl.tensor,
    split_stride: tl.tensor,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    B_IS_VECTOR: tl.constexpr,  # the same for every row, so it is loaded once
    INDEX: tl.constexpr,
) -> None:
    tiles = (c_walk.size + ROWS - 1) // ROWS
    program = tl.program_id(0).to(INDEX)
    split = program // tiles
    row = program % tiles * ROWS + tl.arange(0, ROWS)

    first_step = split * (chunk // DEPTH)
    steps = tl.minimum(chunk // DEPTH, (a_walks[1].size + DEPTH - 1) // DEPTH - first_step)
    # Lanes meet only after the loop, which is then all loads and multiply-adds.
    total = tl.zeros((ROWS, DEPTH), tl.float32)
    for step in range(steps):
        k = (first_step + step) * DEPTH + tl.arange(0, DEPTH)
        at, mask = locate(a, a_walks[0], row, a_walks[1], k)
        terms = tl.load(at, mask, other=0.0).to(tl.float32)
        if B_IS_VECTOR:
            vector = tl.load(b + offsets(b_walks[1], k), inside(b_walks[1], k), other=0.0)
            terms *= vector.to(tl.float32)[None, :]
        elif b is not None:
            at_b, mask_b = locate(b, b_walks[0], row, b_walks[1], k)
            terms *= tl.load(at_b, mask_b, other=0.0).to(tl.float32)
        total += terms

    at_c = c + split * split_stride + offsets(c_walk, row)
    store(at_c, inside(c_walk, row), tl.sum(total, 1), alpha, beta)
