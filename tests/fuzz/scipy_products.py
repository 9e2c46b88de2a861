"""SciPy's sparse products under `accelerate`, against themselves without it."""

import numpy as np
from exact import guarded_copy
from scipy import sparse

from fuzz.accelerated import at_any_size
from tilemul import _native

_TYPES = [*"dddddffFDDlqibB?"]


def contents(x):
    """All that a program can tell of a result. NaNs equal each other."""
    if not sparse.issparse(x):
        array = np.asarray(x)
        layout = array.flags.c_contiguous, array.flags.f_contiguous, array.flags.writeable
        parts = np.ascontiguousarray(array + array.dtype.type(0)).view(array.real.dtype)
        return (
            type(x),
            array.shape,
            array.dtype.char,
            layout,
            np.where(parts != parts, 0.125, parts).tobytes(),
        )
    if isinstance(x, sparse.spmatrix):  # its index type may follow uninitialized memory in SciPy
        x = type(x)((x.data, x.indices, x.indptr), x.shape)
    arrays = [x.data, x.indices, x.indptr]
    return type(x), x.shape, *map(contents, arrays), x.has_canonical_format


def _values(draw, shape, dtype):
    values = draw.values(shape, dtype)
    if values.size and values.dtype.kind in "fc" and draw.chance(0.1):
        parts = values.reshape(-1).view(values.real.dtype)
        for _ in range(draw.randint(1, 3)):
            parts[draw.randrange(parts.size)] = draw.choice([np.nan, np.inf, -np.inf])
    return values


def _index(draw, height, width, count):
    """Unsorted rows with duplicates, some of them empty and some far longer than the rest."""
    rng = np.random.default_rng(draw.getrandbits(32))
    rows = np.sort((height * rng.random(count) ** draw.choice([1, 1, 1, 8])).astype(int))
    if draw.chance(0.2):
        rows[count // 4 : count * 3 // 4] = rows[count // 2 : count // 2 + 1]
    columns = rng.integers(0, width, count)
    if draw.chance(0.4):  # a band
        columns = (rows * width // height + columns % draw.choice([3, 40])).clip(max=width - 1)
    return np.searchsorted(rows, np.arange(height + 1)), columns


def random_matrix(draw, format, grid, block, count):
    shape = grid[0] * block[0], grid[1] * block[1]
    kind = getattr(sparse, f"{format}_{draw.choice(['array', 'array', 'matrix'])}")
    starts, columns = _index(draw, *(grid[::-1] if format == "csc" else grid), count)
    data = _values(draw, [count, *block * (format == "bsr")], draw.choice(_TYPES))
    matrix = kind((data, columns, starts), shape)
    if draw.chance(0.3):
        matrix.sum_duplicates()
    index_type = draw.choice([np.int32, np.int64])
    for name, dtype in ("indptr", index_type), ("indices", index_type), ("data", data.dtype):
        array = getattr(matrix, name).astype(dtype)
        setattr(matrix, name, guarded_copy(array, draw.chance(0.7)) if draw.guarded else array)
    return matrix


def against_scipy(draw):
    format = draw.choice(["csr", "csr", "csc", "csc", "bsr"])
    sides = [draw.choice([1, 1, 2, 3, 3, 5, 8, 12, 40]) if format == "bsr" else 1 for _ in "mkn"]
    if draw.chance(0.6):
        sides = sides[:1] * 3
    area, is_sparse = sides[0] * sides[1], draw.chance(0.3)
    vectors = draw.choice([[], [], [1], [draw.randint(2, 9)], [draw.randint(2, 70)], [300]])
    budget = min(draw.budget, 20_000 if is_sparse else 600_000) // area // max(sum(vectors) // 8, 1)
    count = draw.randint(budget // 4, budget + 2)
    m, k, n = (1 + int(count ** draw.uniform(0.2, 1)) for _ in "mkn")
    a = random_matrix(draw, format, (m, k), sides[:2], count)
    if is_sparse:
        other_format = (
            format if draw.chance(0.8) or format == "bsr" else draw.choice(["csr", "csc"])
        )
        b = random_matrix(draw, other_format, (k, n), sides[1:], min(count, 40 * k))
    else:
        b = _values(draw, [a.shape[1], *vectors], draw.choice([a.dtype, a.dtype, *_TYPES, "e"]))
        b = draw.placed(b) if draw.chance(0.4) else b
    is_reversed = not is_sparse and draw.chance(0.3)
    draw.note(a=a, index=a.indices, b=b, is_reversed=is_reversed)
    product = (lambda: b.T @ a.T) if is_reversed else (lambda: a @ b)
    expected = product()
    with at_any_size():
        _native.follow_blas_threads(_native.__file__)  # which has no BLAS, and so sets no limit
        result = product()
    with np.errstate(all="ignore"):
        assert contents(result) == contents(expected), f"{result!r}, not {expected!r}"
