"""What a block-sparse matrix holds: stored blocks, which it may read transposed or conjugated."""

from __future__ import annotations

from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilemul._ops._block_sparse import Spmm
from tilemul._rules._blocks import Pair
from tilemul._rules._operands import plain_array
from tilemul._sparse import _blocks, _padding
from tilemul._sparse._layout import Layout, check_layout
from tilemul._sparse._padding import StoredZeros

Matrix = TypeVar("Matrix", bound="MatrixView")


def _checked_values(layout: Layout, values: ArrayLike) -> NDArray[Any]:
    values = plain_array(values)
    if values.shape != layout._values_shape:
        raise ValueError(
            f"values must have shape {layout._values_shape} (blocks, rows, columns) "
            f"for this layout, not {values.shape}"
        )
    _blocks.check_dtype(values.dtype)
    return values


class MatrixView:
    """The state of a `BlockSparse`, which adds the operations that are written in terms of it."""

    __slots__ = ("__weakref__", "_conjugated", "_shared", "_stored", "_transposed", "_zeros")

    def __init__(self, layout: Layout, values: ArrayLike) -> None:
        check_layout(layout)
        self._stored = layout
        self._shared = [_checked_values(layout, values)]  # so that views see an assignment
        self._transposed = self._conjugated = False
        self._zeros: StoredZeros = None  # as stored, not transposed

    @classmethod
    def _of(cls: type[Matrix], layout: Layout, values: ArrayLike, zeros: StoredZeros) -> Matrix:
        matrix = cls(layout, values)
        matrix._zeros = zeros
        return matrix

    def _derived(self: Matrix, layout: Layout, values: ArrayLike) -> Matrix:
        """A new matrix, whose stored zeros lie where this view shows its own."""
        return self._of(layout, values, self._resolved_zeros())

    @property
    def layout(self) -> Layout:
        """The `Layout` of this matrix. That of `w.T` is the transpose of that of `w`."""
        return self._stored._transpose[0] if self._transposed else self._stored

    @property
    def values(self) -> NDArray[Any]:
        """The stored blocks, as an array of shape `(nblocks, block height, block width)`.

        Write into it, or assign another array of that shape, which leaves the old one as it was.
        Either change is seen by all views of the matrix, and by graphs.

        `w.T.values` and `w.H.values` are `w.values` itself, in the order and orientation of `w`.
        """
        return self._shared[0]

    @values.setter
    def values(self, values: ArrayLike) -> None:  # `w.values -= step` assigns
        self._shared[0] = _checked_values(self._stored, values)

    @property
    def shape(self) -> Pair:
        """The shape of the matrix, in elements."""
        shape = self._stored._shape
        return shape[::-1] if self._transposed else shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of its values."""
        return self._shared[0].dtype

    @property
    def T(self: Matrix) -> Matrix:
        """The transpose, as a view. For a transposed copy, use `w.T.with_layout(w.T.layout)`."""
        return self._flipped(self._conjugated)

    @property
    def H(self: Matrix) -> Matrix:
        """The conjugate transpose, as a view."""
        return self._flipped(not self._conjugated)

    def _flipped(self: Matrix, conjugated: bool) -> Matrix:
        view = object.__new__(type(self))
        view._stored, view._shared, view._zeros = self._stored, self._shared, self._zeros
        view._transposed, view._conjugated = not self._transposed, conjugated
        return view

    @property
    def _block(self) -> Pair:
        """`layout.block`, without building the layout of a transposed view."""
        block = self._stored._block
        return block[::-1] if self._transposed else block

    def _stored_values(self) -> NDArray[Any]:
        """`values`, checked again, as an array can be reshaped in place."""
        return _checked_values(self._stored, self.values)

    def _resolved_values(self) -> NDArray[Any]:
        """A copy of the blocks in the order and orientation of `layout`, zero beyond the shape."""
        values = self._stored_values()
        if self._transposed:
            values = values.swapaxes(1, 2).take(self._stored._transpose[1], axis=0)
        else:
            values = values.copy()
        if self._conjugated and values.dtype.kind == "c":
            np.conjugate(values, out=values)
        _blocks.clear_overhang(self.layout, values)
        return values

    def _row_major(self) -> tuple[Layout, NDArray[Any]]:
        """The layout and a copy of the blocks, in the order that other formats need."""
        layout, order = self.layout._row_major()
        return layout, self._resolved_values()[order]

    def _resolved_zeros(self) -> StoredZeros:
        if self._zeros and self._transposed:
            return _padding.packed(*_padding.unpacked(self._zeros)[::-1])
        return self._zeros

    def _unpadded(self) -> tuple[Layout, NDArray[Any]]:
        """A copy of the entries, as blocks of one element."""
        values = self._values_to_read()
        singles, places = _padding.entries(self.layout, values, self._resolved_zeros())
        return singles, values.take(places).reshape(-1, 1, 1)

    def _exported(self) -> tuple[Layout, NDArray[Any]]:
        """For other libraries, in which padding would count as entries."""
        return self._row_major() if self._zeros is None else self._unpadded()

    def _values_to_read(self) -> NDArray[Any]:
        """`_resolved_values`, without the copy where none is needed."""
        (height, width), block = self._stored._shape, self._stored._block
        if self._transposed or self._conjugated or height % block[0] or width % block[1]:
            return self._resolved_values()
        return self._stored_values()

    def _values_to_write(self) -> NDArray[Any]:
        """The stored blocks, for a product that has this as its `out`."""
        if self._conjugated and self.dtype.kind == "c":
            raise ValueError("out is a conjugated view, which cannot be written")
        return self.values

    def _spmm(
        self,
        flipped: bool,
        axis: int | None,
        dtype: Any = None,
        casting: Any = "same_kind",
        order: Any = "K",
    ) -> Spmm:
        """The spec of this matrix, or if `flipped` of its transpose, times a dense operand."""
        index, transposed = self._stored._index, self._transposed != flipped
        return Spmm(index, transposed, self._conjugated, axis, dtype, casting, order, self._zeros)
