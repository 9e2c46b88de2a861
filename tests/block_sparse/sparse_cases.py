"""Block-sparse matrices of small integers, each beside a dense twin built without tilemul."""

import ml_dtypes
import numpy as np

import tilemul as tm

DTYPES = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16, np.complex64, np.complex128]


def integers(rng, shape, dtype=np.float64):
    """Entries whose products, and sums of products, are exact in the accumulator."""
    values = rng.integers(-3, 4, shape).astype(np.float64)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.integers(-3, 4, shape)
    return values.astype(dtype)


def wide(array):
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def windows(layout):
    height, width = layout.block
    for row, col in zip(layout.rows, layout.cols, strict=True):
        yield np.s_[row * height : (row + 1) * height, col * width : (col + 1) * width]


def densify(layout, values, gate=None):
    dense = wide(np.zeros(layout.shape, values.dtype))
    for i, window in enumerate(windows(layout)):
        height, width = dense[window].shape
        dense[window] = wide(values[i, :height, :width]) * (1 if gate is None else gate[i])
    return dense


def random_layout(rng, shape, block, density=0.5):
    grid = -(-shape[0] // block[0]), -(-shape[1] // block[1])
    return tm.Layout(rng.random(grid) < density, block, shape)


def random_matrix(rng, shape=(21, 30), block=(4, 8), dtype=np.float64, density=0.5):
    """A matrix with NaN wherever its values lie beyond the shape, and its dense twin."""
    layout = random_layout(rng, shape, block, density)
    values = integers(rng, (layout.nblocks, *block), dtype)
    dense = densify(layout, values)
    if values.dtype.kind not in "iu":
        for i, window in enumerate(windows(layout)):
            height, width = dense[window].shape
            values[i, height:] = values[i, :, width:] = np.nan
    return tm.BlockSparse(layout, values), dense


def assert_same(actual, expected, dtype=None):
    """Equal once `expected` is rounded to the type of `actual`, and free of NaN."""
    assert actual.shape == expected.shape
    assert dtype is None or actual.dtype == dtype
    assert np.array_equal(wide(actual), wide(expected.astype(actual.dtype)))
