"""Which blocks of a matrix are stored."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilemul import _native
from tilemul._rules._blocks import (
    MAX_BLOCKS_ALONG_SIDE,
    Pair,
    PairLike,
    as_block,
    as_shape,
    block_grid,
)
from tilemul._rules._operands import plain_array
from tilemul._sparse import _plotting

Indices = NDArray[np.int64]


def as_indices(indices: ArrayLike, name: str, count: int) -> Indices:
    """A checked vector of integers in range(count)."""
    array = plain_array(indices)
    if array.ndim != 1:
        raise ValueError(f"{name} must be one-dimensional, not of shape {array.shape}")
    if array.size:
        if array.dtype.kind not in "iu":
            raise ValueError(f"{name} must hold 64-bit or narrower integers, not {array.dtype}")
        for index in (int(array.min()), int(array.max())):
            if not 0 <= index < count:
                raise ValueError(f"index {index} in {name} is out of range for size {count}")
    return array.astype(np.int64, copy=False)


class Layout:
    """The set of stored blocks of a matrix. Immutable, hashable and comparable.

    `mask` has one truth value per block. `shape` is the size of the matrix in elements, and is
    needed only when the last block row or column is cut short.
    """

    __module__ = "tilemul"  # what pickles name

    def __init__(
        self, mask: ArrayLike, block: PairLike = (32, 32), shape: PairLike | None = None
    ) -> None:
        mask = plain_array(mask)
        if mask.ndim != 2:
            raise ValueError(f"mask must be two-dimensional, not of shape {mask.shape}")
        if mask.dtype.kind not in "biuf":
            raise TypeError(f"mask must hold truth values, not {mask.dtype}")
        block = as_block(block)
        if shape is None:
            shape = mask.shape[0] * block[0], mask.shape[1] * block[1]
        shape = as_shape(shape)
        grid = block_grid(shape, block)
        if grid != mask.shape:
            raise ValueError(
                f"shape {shape} with block {block} needs a mask of shape {grid}, not {mask.shape}"
            )
        self._fill(np.flatnonzero(mask), block, shape)

    @classmethod
    def from_blocks(
        cls,
        rows: ArrayLike,
        cols: ArrayLike,
        block: PairLike = (32, 32),
        shape: PairLike | None = None,
    ) -> Layout:
        """The layout with blocks at (rows[i], cols[i]), sorted row-major. Builds no mask.

        The default shape is the smallest that holds them.
        """
        block = as_block(block)
        if shape is None:
            shape = [
                (int(as_indices(indices, name, MAX_BLOCKS_ALONG_SIDE).max(initial=-1)) + 1) * side
                for indices, name, side in ((rows, "rows", block[0]), (cols, "cols", block[1]))
            ]
        shape = as_shape(shape)
        grid = block_grid(shape, block)
        rows, cols = as_indices(rows, "rows", grid[0]), as_indices(cols, "cols", grid[1])
        if len(rows) != len(cols):
            raise ValueError(f"rows has {len(rows)} entries but cols has {len(cols)}")
        positions = np.sort(rows * grid[1] + cols, kind="stable")  # linear if already sorted
        repeated = positions[1:][positions[1:] == positions[:-1]]
        if len(repeated):
            raise ValueError(f"duplicate block {divmod(int(repeated[0]), grid[1])}")
        return cls._from_positions(positions, block, shape)

    @classmethod
    def _from_positions(cls, positions: NDArray[Any], block: Pair, shape: Pair) -> Layout:
        """From strictly increasing row-major block numbers, which are taken on trust."""
        layout = cls.__new__(cls)
        layout._fill(positions, block, shape)
        return layout

    def _fill(self, positions: NDArray[Any], block: Pair, shape: Pair) -> None:
        self._block, self._shape, self._grid = block, shape, block_grid(shape, block)
        self._values_shape = (len(positions), *block)
        rows, cols = np.divmod(positions.astype(np.int64, copy=False), self._grid[1])
        # Kept as bytes: unlike a read-only array, a view of them can never be made writable.
        self._rows, self._cols = rows.tobytes(), cols.tobytes()

    @property
    def rows(self) -> Indices:
        """The block row of each stored block (read-only)."""
        return np.frombuffer(self._rows, np.int64)

    @property
    def cols(self) -> Indices:
        """The block column of each stored block (read-only)."""
        return np.frombuffer(self._cols, np.int64)

    @property
    def mask(self) -> NDArray[np.bool_]:
        """One bool per block, built anew on each use."""
        mask = np.zeros(self._grid, bool)
        mask[self.rows, self.cols] = True
        return mask

    @property
    def block(self) -> Pair:
        """The shape of one block."""
        return self._block

    @property
    def shape(self) -> Pair:
        """The shape of the matrix, in elements."""
        return self._shape

    @property
    def nblocks(self) -> int:
        """The number of stored blocks."""
        return self._values_shape[0]

    @property
    def density(self) -> float:
        """The share of blocks that are stored."""
        return self.nblocks / max(1, self._grid[0] * self._grid[1])

    def plot(self, ax: Any = None) -> Any:
        """Draw the stored blocks on matplotlib axes (new ones by default), and return those."""
        return _plotting.plot(self, ax)

    def _repr_png_(self) -> bytes:
        return _plotting.png(self)

    def _positions(self) -> Indices:
        """The row-major number of each stored block, increasing."""
        return self.rows * self._grid[1] + self.cols

    @cached_property
    def _index(self) -> _native.BlockIndex:
        return _native.BlockIndex(self.rows, self.cols, self._block, self._shape)

    @cached_property
    def _calls(self) -> _native.CallCache:
        """Its own, so that its plans die with it and no other layout's crowd them out."""
        return _native.CallCache((2 << 20) + 8 * self._index.nbytes)

    @cached_property
    def _transpose(self) -> tuple[Layout, Indices]:
        """The transposed layout, and which of our blocks each of its blocks is."""
        positions = self.cols * self._grid[0] + self.rows
        order = np.argsort(positions)
        return self._from_positions(positions[order], self._block[::-1], self._shape[::-1]), order

    def _identity(self) -> tuple[Pair, Pair, bytes, bytes]:
        return self._shape, self._block, self._rows, self._cols

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Layout):
            return NotImplemented
        return self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __getstate__(self) -> dict[str, Any]:
        return {"rows": self.rows, "cols": self.cols, "block": self._block, "shape": self._shape}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(Layout.from_blocks(**state)))

    def _summary(self) -> str:
        return (
            f"shape={self._shape}, block={self._block}, "
            f"nblocks={self.nblocks}, density={self.density:.3g}"
        )

    def __repr__(self) -> str:
        return f"Layout({self._summary()})"


def check_layout(layout: object) -> None:
    if not isinstance(layout, Layout):
        raise TypeError(f"layout must be a Layout, not {type(layout).__name__}")
