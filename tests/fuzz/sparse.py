"""Block-sparse products against dense ones in a wider type."""

import numpy as np
from exact import FLOATS, assert_same, assert_surroundings_untouched, promoted, rounded, wide

import tilemul as tm

_SIDES = [1, 2, 3, 4, 5, 8, 8, 16, 16, 24, 32, 32, 64, 100, 300]


def _cut(draw, shape):
    block = [draw.choice([x for x in _SIDES if x <= 2 * size + 2]) for size in shape]
    if draw.chance(0.5):
        shape = [max(size // side, 1) * side for size, side in zip(shape, block, strict=True)]
    return shape, block


def reordered(draw, layout):
    """With some of its blocks in each other's places, as rewiring leaves them."""
    rng, order = np.random.default_rng(draw.getrandbits(32)), np.arange(layout.nblocks)
    moving = rng.random(layout.nblocks) < draw.choice([0.2, 1])
    order[moving] = rng.permutation(order[moving])
    return tm.Layout._from_list(layout.rows[order], layout.cols[order], layout.block, layout.shape)


def random_layout(draw, shape, block=None):
    shape, block = (shape, block) if block else _cut(draw, shape)
    grid = [-(-size // side) for size, side in zip(shape, block, strict=True)]
    mask = draw.values(grid, np.int8) >= draw.choice([-2, -1, 0, 1, 2, 2, 3])
    if mask.size and draw.chance(0.2):  # a hub
        mask[draw.randrange(grid[0])] = True
    layout = tm.Layout(mask, tuple(block), tuple(shape))
    if draw.chance(0.3):
        layout = reordered(draw, layout)
    draw.note(layout=layout)
    return layout


def _tiles(layout, dtype):
    """Zeros over whole blocks, and a view of them by block."""
    (rows, columns), (height, width) = layout.mask.shape, layout.block
    padded = np.zeros((rows * height, columns * width), dtype)
    return padded, padded.reshape(rows, height, columns, width).transpose(0, 2, 1, 3)


def as_dense(layout, values):
    padded, tiles = _tiles(layout, values.dtype)
    tiles[layout.rows, layout.cols] = values
    return padded[: layout.shape[0], : layout.shape[1]]


def as_blocks(layout, dense):
    padded, tiles = _tiles(layout, dense.dtype)
    padded[: layout.shape[0], : layout.shape[1]] = dense
    return tiles[layout.rows, layout.cols]


def random_matrix(draw, layout, dtype):
    """It has NaN beyond its shape, where the type allows."""
    values = draw.values((layout.nblocks, *layout.block), dtype)
    if dtype.kind not in "iu":
        values[~as_blocks(layout, np.ones(layout.shape, bool))] = np.nan
    values = draw.placed(values)
    draw.note(values=values)
    return tm.BlockSparse(layout, values)


def _in_order(draw, layout, dtype):
    """A matrix, mostly in C order, which the kernels for small blocks need."""
    w = random_matrix(draw, layout, dtype)
    return tm.BlockSparse(layout, np.ascontiguousarray(w.values)) if draw.chance(0.8) else w


def _gate(draw, layout):
    gate = draw.placed(draw.values([layout.nblocks], draw.choice("fd")) / 2)
    draw.note(gate=gate)
    return gate


def product(draw, dtypes=None):
    draw.budget = min(draw.budget, 2_000_000)
    rows, columns, *free = draw.sizes(2 + draw.choice([0, 1, 1, 1, 1, 2, 3]))
    dtypes, layout = dtypes or draw.dtypes(2), random_layout(draw, (rows, columns))
    _check_product(draw, random_matrix(draw, layout, dtypes[0]), free, dtypes)


def small_blocks(draw, dtypes=None):
    """Times a few vectors, and often large enough for threads to share."""
    side = draw.choice([1, 1, 1, 1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 16, 21, 32])
    block = draw.choice(
        [(side, side), (side, side), (side, 1), (1, side), (draw.randint(1, 6), side)]
    )
    shape = [draw.randint(1, draw.choice([30, 100, 600])) for _ in "mk"]
    if draw.budget > 100_000 and draw.chance(0.3):  # rows so long that threads share them
        shape = [draw.randint(1, 8), draw.randint(20_000, 60_000)]
    dtypes, layout = dtypes or draw.dtypes(2), random_layout(draw, shape, block)
    free = draw.choice([[], [], [draw.randint(1, 5)], [draw.randint(1, 40)]])
    _check_product(draw, _in_order(draw, layout, dtypes[0]), free, dtypes)


def _check_product(draw, w, free, dtypes):
    layout, dtype = w.layout, promoted(*dtypes)
    form, view = draw.choice(["w @ x", "x @ w", "apply"]), draw.choice(["", "T", "H"])
    gate = _gate(draw, layout) if form == "apply" and draw.chance(0.6) else None
    dense = as_dense(layout, wide(w.values) * (1 if gate is None else gate[:, None, None]))
    if view:
        w, dense = getattr(w, view), dense.conj().T if view == "H" else dense.T

    axis = {"w @ x": max(len(free) - 1, 0), "x @ w": len(free)}.get(form)
    axis = draw.randint(0, len(free)) if axis is None else axis
    dense = dense.T if form == "w @ x" else dense
    x = draw.operand([*free[:axis], len(dense), *free[axis:]], dtypes[1])
    expected = np.moveaxis(np.moveaxis(wide(x), axis, -1) @ dense, -1, axis)
    draw.note(form=form, view=view, x=x, axis=axis)
    if form == "apply":
        dtype = np.dtype(float) if gate is not None and dtype.kind in "iu" else dtype
        return assert_same(w.apply(x, axis, gate), expected, dtype)

    operands, (alpha, beta) = (w, x) if form == "w @ x" else (x, w), draw.factors(dtype)
    if draw.chance(0.3):
        return assert_same(tm.matmul(*operands, alpha=alpha), alpha * expected, dtype)
    out = draw.target(expected.shape, np.float32 if dtype.char == "e" else dtype, beta)
    draw.note(out=out, alpha=alpha, beta=beta)
    expected = alpha * expected + (beta * wide(out) if beta else 0)
    assert tm.matmul(*operands, out, alpha=alpha, beta=beta) is out
    assert_same(out, expected)
    assert_surroundings_untouched(out)


def _factor(draw, shape, block, dtype):
    """A matrix or a view, and its dense twin."""
    view = draw.choice(["", "", "T", "H"])
    layout = random_layout(draw, *((shape[::-1], block[::-1]) if view else (shape, block)))
    w = _in_order(draw, layout, dtype)
    dense = as_dense(layout, wide(w.values))
    draw.note(view=view)
    return (getattr(w, view), dense.conj().T if view == "H" else dense.T) if view else (w, dense)


def pairs(draw, dtypes=None):
    draw.budget = min(draw.budget, 1_000_000)
    (m, k, n), (down, deep, across) = _cut(draw, draw.sizes(3))
    if draw.chance(0.5):
        down = across = draw.randint(1, 8)
    dtypes = dtypes or draw.dtypes(2)
    a, left = _factor(draw, (m, k), (down, deep), dtypes[0])
    b, right = _factor(draw, (k, n), (deep, across), dtypes[1])
    dtype = promoted(*dtypes)
    alpha, beta = draw.factors(dtype)
    draw.note(alpha=alpha, beta=beta)
    if draw.chance(0.5):
        result = tm.matmul(a, b, alpha=alpha)
        assert np.array_equal(result.layout.mask, a.layout.mask @ b.layout.mask)
        return assert_same(result.values, as_blocks(result.layout, alpha * (left @ right)), dtype)

    layout = random_layout(draw, (m, n), (down, across))
    values = draw.target((layout.nblocks, down, across), dtype, beta)
    draw.note(out=values)
    before = beta * as_dense(layout, wide(values)) if beta else 0
    out = tm.BlockSparse(layout, values)
    if draw.chance(0.3):
        out, a, b = out.T, b.T, a.T
    assert tm.matmul(a, b, out, alpha=alpha, beta=beta) is out
    assert_same(values, as_blocks(layout, alpha * (left @ right) + before))
    assert_surroundings_untouched(values)


def _factors(draw, shape, depth, dtypes):
    depths = [depth, *(draw.randint(0, depth) for _ in range(draw.choice([0, 0, 1, 2])))]
    lefts = [draw.operand((shape[0], k), dtypes[0]) for k in depths]
    rights = [draw.operand((k, shape[1]), dtypes[1]) for k in depths]
    draw.note(a=lefts, b=rights)
    return lefts, rights


def sampled(draw, dtypes=None):
    draw.budget = min(draw.budget, 2_000_000)
    rows, columns, depth = draw.sizes(3)
    dtypes, layout = dtypes or draw.dtypes(2), random_layout(draw, (rows, columns))
    lefts, rights = _factors(draw, layout.shape, depth, dtypes)
    dtype = promoted(*dtypes)
    gate = _gate(draw, layout) if dtype.kind not in "iu" and draw.chance(0.4) else None
    alpha, beta = draw.factors(dtype)
    total = sum(wide(a) @ wide(b) for a, b in zip(lefts, rights, strict=True))
    expected = alpha * as_blocks(layout, total) * (1 if gate is None else gate[:, None, None])
    draw.note(alpha=alpha, beta=beta)
    if draw.chance(0.4):
        result = tm.sampled_matmul(lefts, rights, layout, alpha=alpha, gate=gate)
        return assert_same(result.values, expected, dtype)

    values = draw.target(expected.shape, dtype, beta)
    draw.note(out=values)
    if beta:
        expected = expected + beta * as_blocks(layout, as_dense(layout, wide(values)))
    out = tm.BlockSparse(layout, values)
    if draw.chance(0.3):
        out, lefts, rights = out.T, [x.T for x in rights], [x.T for x in lefts]
    assert (
        tm.sampled_matmul(lefts, rights, out.layout, out, alpha=alpha, beta=beta, gate=gate) is out
    )
    assert_same(values, expected)
    assert_surroundings_untouched(values)


def _norms(x, block, norm):
    """Along the first axis."""
    padded = np.zeros((-(-len(x) // block) * block, x.shape[1]))
    padded[: len(x)] = abs(wide(x))
    runs = padded.reshape(len(padded) // block, block, x.shape[1])
    return runs.max(1) if norm == "max" else np.sqrt((runs**2).sum(1))


def scores(draw, dtypes=None):
    draw.budget = min(draw.budget, 200_000)
    *shape, depth = draw.sizes(3)
    lefts, rights = _factors(draw, shape, depth, dtypes or draw.choices(FLOATS, k=2))
    block, norm = tuple(draw.choices(_SIDES, k=2)), draw.choice(["max", "l2"])
    draw.note(block=block, norm=norm)
    expected = sum(
        _norms(a, block[0], norm) @ _norms(b.T, block[1], norm).T
        for a, b in zip(lefts, rights, strict=True)
    )
    actual = tm.block_scores(lefts, rights, block, norm)
    assert actual.shape == expected.shape
    assert np.allclose(actual, rounded(expected, actual.dtype), rtol=1e-4, atol=0)
