"""Which blocks of a matrix are stored."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilemul import _native
from tilemul._rules import _blocks
from tilemul._rules._blocks import Pair, PairLike, as_block, as_shape, block_grid
from tilemul._rules._operands import plain_array
from tilemul._sparse import _plotting

Indices = NDArray[np.int64]
# The block rows that store any block, how many each, and the block columns of all, row-major.
Pattern = tuple[NDArray[Any], NDArray[Any], NDArray[Any]]
# The same as bytes, each number as narrow as the grid allows; and then each block's position among
# the values, or nothing if they are row-major too.
Packed = tuple[bytes, bytes, bytes, bytes]

_UNSIGNED = [np.dtype(name) for name in ("uint8", "uint16", "uint32")]


def checked_indices(indices: ArrayLike, name: str, count: int) -> NDArray[Any]:
    """A vector of integers in range(count)."""
    array = plain_array(indices)
    if array.ndim != 1:
        raise ValueError(f"{name} must be one-dimensional, not of shape {array.shape}")
    if array.size:
        if array.dtype.kind not in "iu":
            raise ValueError(f"{name} must hold 64-bit or narrower integers, not {array.dtype}")
        for index in (int(array.min()), int(array.max())):
            if not 0 <= index < count:
                raise ValueError(f"index {index} in {name} is out of range for size {count}")
    return array


def as_indices(indices: ArrayLike, name: str, count: int) -> Indices:
    return checked_indices(indices, name, count).astype(np.int64, copy=False)


def _narrow_types(grid: Pair) -> list[np.dtype[Any]]:
    """Of a `Pattern`'s three arrays. `numpy.min_scalar_type` would slow a tiny SpGEMM down."""
    largest = grid[0] - 1, grid[1], grid[1] - 1
    return [_UNSIGNED[(most > 0xFF) + (most > 0xFFFF)] for most in largest]


def _packed(pattern: Pattern, grid: Pair) -> Packed:
    parts = zip(pattern, _narrow_types(grid), strict=True)
    rows, lengths, cols = [part.astype(dtype, copy=False).tobytes() for part, dtype in parts]
    return rows, lengths, cols, b""


def _unpacked(packed: Packed, grid: Pair) -> Pattern:
    rows, lengths, cols = map(np.frombuffer, packed[:3], _narrow_types(grid))
    return rows, lengths, cols


def _order_of(packed: Packed, count: int) -> NDArray[Any]:
    return np.frombuffer(packed[3], np.min_scalar_type(count) if packed[3] else np.uint8)


def coordinates_of(packed: Packed, grid: Pair) -> tuple[Indices, Indices]:
    """The block row and column of each stored block, in the order of the values, as new arrays."""
    rows, lengths, cols = _unpacked(packed, grid)
    sides = np.repeat(rows.astype(np.int64), lengths.astype(np.intp)), cols.astype(np.int64)
    for side in sides if packed[3] else ():
        side[_order_of(packed, len(cols))] = side.copy()
    return sides


def _pattern_of(positions: NDArray[Any], width: int) -> Pattern:
    rows, cols = np.divmod(positions.astype(np.int64, copy=False), width)
    starts = np.flatnonzero(np.diff(rows, prepend=-1))
    return rows[starts], np.diff(starts, append=len(rows)), cols


class Layout:
    """The sparsity pattern of a block-sparse matrix: which blocks are stored, and in what order.

    Layouts are immutable and hashable, and can be pickled. Any number of matrices can share one.
    Two layouts are equal if their shapes, blocks and order are. The order is row-major, except in
    the layout of a PyTorch layer that has been rewired. `tilemul.layouts` generates usual patterns.

    Args:
        mask: A matrix with one truth value for each block, true where the block is stored.
        block: The shape of a block, in elements. One number means a square.
        shape: The shape of the matrix, in elements. It is needed only if the last row or column
            of blocks is cut short.

    Raises:
        ValueError: If `mask` does not fit `shape` and `block`, or a size is past its limit. Along
            each side, a matrix has at most `2**36` elements and `2**28` blocks, and a block at most
            `2**28` elements.

    Examples:
        >>> layout = tm.Layout([[True, False, True], [False, True, False]], block=(16, 32))
        >>> layout.shape, layout.block, layout.nblocks, layout.density
        ((32, 96), (16, 32), 3, 0.5)
        >>> layout.rows.tolist(), layout.cols.tolist()
        ([0, 0, 1], [0, 2, 1])
        >>> tm.Layout(layout.mask, layout.block, shape=(30, 70)).shape
        (30, 70)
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
        self._fill(_pattern_of(np.flatnonzero(mask), grid[1]), block, shape)

    @classmethod
    def from_blocks(
        cls,
        rows: ArrayLike,
        cols: ArrayLike,
        block: PairLike = (32, 32),
        shape: PairLike | None = None,
    ) -> Layout:
        """Make a layout from the positions of its blocks.

        It builds no mask, so it suits very large matrices. The blocks are sorted into row-major
        order, which the values of a `BlockSparse` must then follow.

        Args:
            rows: The block row of each stored block.
            cols: The block column of each stored block.
            block: The shape of a block, in elements. One number means a square.
            shape: The shape of the matrix, in elements. By default, the smallest that holds the
                blocks.

        Returns:
            A new `Layout`.

        Raises:
            ValueError: If a block is listed twice, or lies outside `shape`.

        Examples:
            >>> layout = tm.Layout.from_blocks([1, 0], [0, 2], block=4)
            >>> layout.shape, layout.rows.tolist(), layout.cols.tolist()
            ((8, 12), [0, 1], [2, 0])
        """
        return cls._from_list(rows, cols, block, shape, keeps_order=False)

    @classmethod
    def _from_list(
        cls,
        rows: ArrayLike,
        cols: ArrayLike,
        block: PairLike,
        shape: PairLike | None,
        keeps_order: bool = True,
    ) -> Layout:
        block = as_block(block)
        if shape is None:
            most = _blocks.MAX_BLOCKS_ALONG_SIDE
            sides = as_indices(rows, "rows", most), as_indices(cols, "cols", most)
            shape = [(int(x.max(initial=-1)) + 1) * n for x, n in zip(sides, block, strict=True)]
        shape = as_shape(shape)
        grid = block_grid(shape, block)
        rows, cols = as_indices(rows, "rows", grid[0]), as_indices(cols, "cols", grid[1])
        if len(rows) != len(cols):
            raise ValueError(f"rows has {len(rows)} entries but cols has {len(cols)}")
        positions, order = rows * grid[1] + cols, None
        if keeps_order and (positions[1:] < positions[:-1]).any():
            order = np.argsort(positions, kind="stable")
        # A stable sort is linear if they are sorted already.
        positions = np.sort(positions, kind="stable") if order is None else positions[order]
        repeated = positions[1:][positions[1:] == positions[:-1]]
        if len(repeated):
            raise ValueError(f"duplicate block {divmod(int(repeated[0]), grid[1])}")
        layout = cls._from_positions(positions, block, shape)
        if order is not None:
            narrow = order.astype(np.min_scalar_type(len(order)))
            layout._packed = (*layout._packed[:3], narrow.tobytes())
        return layout

    @classmethod
    def _from_positions(cls, positions: NDArray[Any], block: Pair, shape: Pair) -> Layout:
        """From strictly increasing row-major block numbers, which are taken on trust."""
        return cls._from_pattern(_pattern_of(positions, block_grid(shape, block)[1]), block, shape)

    @classmethod
    def _from_pattern(cls, pattern: Pattern, block: Pair, shape: Pair) -> Layout:
        layout = cls.__new__(cls)
        layout._fill(pattern, block, shape)
        return layout

    @classmethod
    def _from_index(cls, index: _native.BlockIndex) -> Layout:
        layout = cls.__new__(cls)
        count, height, width = index.values_shape
        rows, columns = index.shape
        layout._set_sizes(count, (height, width), (rows, columns))
        layout._index = index
        return layout

    def _set_sizes(self, count: int, block: Pair, shape: Pair) -> None:
        self._block, self._shape, self._grid = block, shape, block_grid(shape, block)
        self._values_shape = (count, *block)

    def _fill(self, pattern: Pattern, block: Pair, shape: Pair) -> None:
        self._set_sizes(len(pattern[2]), block, shape)
        self._packed = _packed(pattern, self._grid)

    @cached_property
    def _packed(self) -> Packed:
        """A product's layout starts as an index, which is all that further products need."""
        return _packed(_native.pattern_of_index(self._index), self._grid)

    def _row_major(self) -> tuple[Layout, NDArray[Any] | slice]:
        """The same blocks in row-major order, and the index that puts the values in it."""
        if not self._packed[3]:
            return self, slice(None)
        pattern = _unpacked(self._packed, self._grid)
        order = _order_of(self._packed, self.nblocks)
        return self._from_pattern(pattern, self._block, self._shape), order

    def _coordinates(self) -> tuple[Indices, Indices]:
        """`rows` and `cols`, but not kept: they can take more memory than the values."""
        return coordinates_of(self._packed, self._grid)

    @cached_property
    def _coordinate_bytes(self) -> tuple[bytes, ...]:
        """`rows` and `cols` as bytes, since no view of bytes can be made writable."""
        return tuple(side.tobytes() for side in self._coordinates())

    @property
    def rows(self) -> Indices:
        """The block row of each stored block, in the order of the values, as read-only int64.

        It is built on first use, together with `cols`, and then kept.
        """
        return np.frombuffer(self._coordinate_bytes[0], np.int64)

    @property
    def cols(self) -> Indices:
        """The block column of each stored block, in the order of the values, as read-only int64."""
        return np.frombuffer(self._coordinate_bytes[1], np.int64)

    @property
    def mask(self) -> NDArray[np.bool_]:
        """A matrix of bools, true for each stored block. Each use builds a new array."""
        mask = np.zeros(self._grid, bool)
        mask[self._coordinates()] = True
        return mask

    @property
    def block(self) -> Pair:
        """The shape of one block, in elements."""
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
        """The share of all blocks that are stored, from 0 to 1."""
        return self.nblocks / max(1, self._grid[0] * self._grid[1])

    def plot(self, ax: Any = None) -> Any:
        """Draw the stored blocks with matplotlib.

        A notebook shows a picture of a layout or a `BlockSparse` by itself, without matplotlib.

        Args:
            ax: The matplotlib axes to draw on. By default, those of a new figure.

        Returns:
            The axes.

        Examples:
            >>> from matplotlib.figure import Figure
            >>> ax = tm.layouts.banded(128, 1).plot(Figure().add_subplot())
            >>> ax.get_title()
            '10 blocks of 32x32, 62.5% dense'
        """
        height, width = self._block
        title = f"{self.nblocks} blocks of {height}x{width}, {self.density:.1%} dense"
        return _plotting.plot(self._picture(), self._shape, self._block, title, ax)

    def _repr_png_(self) -> bytes:
        return _plotting.png(self._picture())

    def _picture(self) -> _plotting.Picture:
        return _plotting.draw(self._grid, *self._coordinates())

    def _positions(self) -> Indices:
        """The row-major number of each stored block, in the order of the values."""
        rows, cols = self._coordinates()
        return rows * self._grid[1] + cols

    @cached_property
    def _index(self) -> _native.BlockIndex:
        pattern, order = _unpacked(self._packed, self._grid), _order_of(self._packed, self.nblocks)
        return _native.BlockIndex(pattern, order, self._block, self._shape)

    @cached_property
    def _calls(self) -> _native.CallCache:
        """A cache of its own, so that its plans die with it and no others crowd them out."""
        return _native.CallCache((2 << 20) + 256 * self.nblocks + 64 * sum(self._grid))

    @cached_property
    def _transpose(self) -> tuple[Layout, Indices]:
        """The transposed layout, and which of our blocks each of its blocks is."""
        rows, cols = self._coordinates()
        positions = cols * self._grid[0] + rows
        order = np.argsort(positions)
        return self._from_positions(positions[order], self._block[::-1], self._shape[::-1]), order

    def _identity(self) -> tuple[Pair, Pair, Packed]:
        return self._shape, self._block, self._packed

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Layout):
            return NotImplemented
        return self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __getstate__(self) -> dict[str, Any]:
        narrow = _narrow_types(self._grid)[::2]
        rows, cols = map(np.ndarray.astype, self._coordinates(), narrow)
        state = {"rows": rows, "cols": cols, "block": self._block, "shape": self._shape}
        # An older release would sort the blocks; the extra key makes it refuse the pickle.
        return state | {"keeps_order": True} if self._packed[3] else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(Layout._from_list(**state)))

    def _summary(self) -> str:
        return (
            f"shape={self._shape}, block={self._block}, "
            f"nblocks={self.nblocks}, density={self.density:.3g}"
            + (", reordered" if self._packed[3] else "")
        )

    def __repr__(self) -> str:
        return f"Layout({self._summary()})"


def check_layout(layout: object) -> None:
    if not isinstance(layout, Layout):
        raise TypeError(f"layout must be a Layout, not {type(layout).__name__}")
