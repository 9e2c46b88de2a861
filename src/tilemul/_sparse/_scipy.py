"""Conversion from and to SciPy's sparse formats."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilemul._rules._blocks import Pair, PairLike, as_block, as_shape, block_grid
from tilemul._sparse._layout import Indices, Layout, as_indices

_GUESSED_SIDES = (32, 16, 8, 4, 2)
_LEAST_FILL = 0.7


def scipy_sparse() -> Any:
    try:
        return importlib.import_module("scipy.sparse")
    except ImportError as error:
        raise ImportError("SciPy's sparse formats need SciPy: pip install scipy") from error


def _stored_blocks(matrix: Any) -> tuple[Indices, Indices, NDArray[Any]]:
    """Rows, columns and values of the matrix's own blocks, which are 1x1 unless it is BSR.

    SciPy's converters trust their indices, so compressed formats are checked and expanded here.
    """
    block = matrix.blocksize if matrix.format == "bsr" else (1, 1)
    height, width = matrix.shape[0] // block[0], matrix.shape[1] // block[1]
    if matrix.format in ("bsr", "csr", "csc"):
        lines = width if matrix.format == "csc" else height
        starts = as_indices(matrix.indptr, "indptr", min(len(matrix.indices), len(matrix.data)) + 1)
        lengths = np.diff(starts)
        if len(lengths) != lines or starts[0] != 0 or (lengths < 0).any():
            raise ValueError(f"indptr must rise from 0 and have {lines + 1} entries")
        major, minor = np.repeat(np.arange(lines), lengths), matrix.indices[: starts[-1]]
        rows, cols = (minor, major) if matrix.format == "csc" else (major, minor)
        values = matrix.data[: starts[-1]]
    else:
        entries = matrix.tocoo()
        rows, cols, values = entries.row, entries.col, entries.data
    rows, cols = as_indices(rows, "rows", height), as_indices(cols, "cols", width)
    return rows, cols, values.reshape(len(values), *block)


def _split(
    rows: Indices, cols: Indices, values: NDArray[Any], part: Pair
) -> tuple[Indices, Indices, NDArray[Any]]:
    """Cut each block into smaller ones of a shape that divides it."""
    count, down, across = len(values), values.shape[1] // part[0], values.shape[2] // part[1]
    parts = values.reshape(count, down, part[0], across, part[1]).swapaxes(2, 3)
    rows, cols = np.broadcast_arrays(
        rows[:, None, None] * down + np.arange(down)[:, None],
        cols[:, None, None] * across + np.arange(across),
    )
    return rows.ravel(), cols.ravel(), parts.reshape(count * down * across, *part)


def _common_part(first: Pair, second: Pair) -> Pair:
    height, width = np.gcd(first, second).tolist()
    return height, width


def _guess_block(rows: Indices, cols: Indices, shape: Pair) -> Pair:
    """The largest square block that the entries mostly fill."""
    for side in _GUESSED_SIDES:
        if len(rows) >= side * side:
            touched = len(np.unique(rows // side * shape[1] + cols // side))
            if len(rows) >= _LEAST_FILL * touched * side * side:
                return side, side
    return 1, 1


def from_scipy(matrix: Any, block: PairLike | None) -> tuple[Layout, NDArray[Any]]:
    if not scipy_sparse().issparse(matrix):
        raise TypeError(f"expected a SciPy sparse array or matrix, not {type(matrix).__name__}")
    if len(matrix.shape) != 2:
        raise ValueError(f"the matrix must be two-dimensional, not of shape {matrix.shape}")
    shape = as_shape(matrix.shape)
    if matrix.format == "dia":
        block_grid(shape, (1, 1))  # SciPy builds a table of all rows to convert this format
    rows, cols, values = _stored_blocks(matrix)
    own = values.shape[1], values.shape[2]
    if block is None:
        block = own if matrix.format == "bsr" else _guess_block(rows, cols, shape)
    block = as_block(block)
    grid = block_grid(shape, block)

    part = _common_part(own, block)
    rows, cols, values = _split(rows, cols, values, part)
    down, across = block[0] // part[0], block[1] // part[1]
    positions, owners = np.unique(rows // down * grid[1] + cols // across, return_inverse=True)
    summed = np.zeros((len(positions), down, part[0], across, part[1]), values.dtype)
    # SciPy's meaning of a repeated entry is the sum.
    np.add.at(summed.swapaxes(2, 3), (owners, rows % down, cols % across), values)
    return Layout._from_positions(positions, block, shape), summed.reshape(len(positions), *block)


def to_scipy(layout: Layout, values: NDArray[Any]) -> Any:
    if values.dtype.name in ("float16", "bfloat16"):  # SciPy has neither
        values = values.astype(np.float32)
    # BSR has no ragged edges, so it gets the largest block that also divides the shape.
    part = _common_part(layout.block, layout.shape)
    height, width = layout.shape[0] // part[0], layout.shape[1] // part[1]
    rows, cols, values = _split(layout.rows, layout.cols, values, part)
    inside = np.flatnonzero((rows < height) & (cols < width))
    order = inside[np.lexsort((cols[inside], rows[inside]))]
    starts = np.searchsorted(rows[order], np.arange(height + 1))
    data = np.ascontiguousarray(values[order], values.dtype.newbyteorder("="))
    return scipy_sparse().bsr_array((data, cols[order], starts), shape=layout.shape, blocksize=part)
