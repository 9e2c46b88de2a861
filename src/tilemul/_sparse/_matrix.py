"""The block-sparse matrix: a layout, and one array of all its blocks."""

from __future__ import annotations

import operator
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from tilemul._ops._block_sparse import Spmm, as_gate
from tilemul._rules import _types
from tilemul._rules._blocks import PairLike, as_block, as_columns, count_at_density
from tilemul._rules._operands import plain_array
from tilemul._rules._options import checked_order
from tilemul._sparse import _arithmetic, _blocks, _norms, _scipy, _spgemm, _torch
from tilemul._sparse._layout import Layout, check_layout
from tilemul._sparse._view import MatrixView


class BlockSparse(MatrixView):
    """A matrix that stores only the blocks that its layout names. All other elements are zero.

    These operators work, and give the type that NumPy would:

    - `w @ x` and `x @ w` give an array, as `numpy.matmul` does. `x` is a vector, a matrix or a
      stack of matrices, with any strides.
    - `w1 @ w2` gives a `BlockSparse`. The blocks of `w1` must be as wide as those of `w2` are high.
    - `2 * w`, `w / 2` and `-w` give a new matrix on the same layout.
    - `w1 + w2` and `w1 - w2` give a new matrix with the blocks of both. The two must have the same
      shape and the same shape of block.

    `tilemul.matmul`, `dot` and `einsum` take it too, and it can be pickled. The `fill` in its
    `repr` is the share of its stored elements that are not zero.

    Args:
        layout: Which blocks are stored.
        values: An array of shape `(layout.nblocks, *layout.block)`, in which `values[i]` is the
            block at `(layout.rows[i], layout.cols[i])`. It is shared, not copied, so the next
            product sees whatever is written to it. Its type is float32, float64, float16, bfloat16,
            complex64, complex128 or any integer type. Where a block sticks out beyond
            `layout.shape`, what it holds there is ignored, even NaN.

    Examples:
        >>> layout = tm.Layout([[True, False, True]], block=2)
        >>> w = tm.BlockSparse(layout, np.ones((2, 2, 2)))
        >>> w.shape, w.T.shape, w.H.shape, w.dtype.name, w.layout is layout
        ((2, 6), (6, 2), (6, 2), 'float64', True)
        >>> (w @ np.arange(6.0)).tolist()
        [10.0, 10.0]
        >>> w.values[1] = 5
        >>> (np.ones(2) @ w).tolist()
        [2.0, 2.0, 0.0, 0.0, 10.0, 10.0]
    """

    __module__ = "tilemul"  # what pickles name
    __slots__ = ()
    __array_ufunc__ = None  # makes `array @ matrix` defer to __rmatmul__

    @classmethod
    def from_dense(
        cls, a: ArrayLike, block: PairLike = (32, 32), *, density: float | None = None
    ) -> BlockSparse:
        """Copy blocks out of a dense matrix.

        Args:
            a: The matrix. Its shape need not be a multiple of `block`. Bools become float32.
            block: The shape of a block. One number means a square.
            density: The share of the blocks to keep, chosen by largest Frobenius norm. By default,
                every block that is not all zero is kept.

        Returns:
            A new `BlockSparse`.

        Examples:
            >>> a = np.diag([1.0, 2.0, 3.0, 4.0])
            >>> tm.BlockSparse.from_dense(a, block=2).layout.nblocks
            2
            >>> tm.BlockSparse.from_dense(a, block=2, density=0.25).diagonal().tolist()
            [0.0, 0.0, 3.0, 4.0]
        """
        a, block = plain_array(a), as_block(block)
        if a.ndim != 2:
            raise ValueError(f"the matrix must be two-dimensional, not of shape {a.shape}")
        a = a.astype(_blocks.held_type(a.dtype), copy=False)
        grid = _blocks.as_grid(a, block)
        if density is None:
            strips = grid if a.size else ()
            positions = np.flatnonzero([(strip != 0).any(axis=(1, 2)) for strip in strips])
        else:
            count = count_at_density(density, (grid.shape[0], grid.shape[1]))
            positions = _norms.strongest(grid, count)
        layout = Layout._from_positions(positions, block, (a.shape[0], a.shape[1]))
        return cls(layout, _blocks.gather(grid, layout))

    @classmethod
    def from_scipy(
        cls, s: Any, block: PairLike | None = None, *, columns: int | None = None
    ) -> BlockSparse:
        """Copy a SciPy sparse matrix, and by default choose the block that multiplies fastest.

        The choice is estimated from samples of the entries. It tries every square up to 32, and
        larger ones up to 128 that divide the shape or are multiples of 32. Only if the matrix is
        not square does it also try single rows and columns of 2, 3, 4, 8 and 16 elements, so that
        `w @ w` and `w + w.T` always work. The choice depends on the instruction set and may change
        between releases, so name the block of matrices that you will add or multiply together.

        Args:
            s: A two-dimensional sparse array or matrix, of any format. Duplicate entries are
                summed, and bools become float32.
            block: The shape of a block, where one number means a square. Such blocks are stored
                whole, as by SciPy's `tobsr`, with a warning if that takes over 20 times the memory
                of the entries. By default tilemul chooses, and the zeros with which it pads its
                blocks do not count as entries: an infinity or NaN spreads as it does in SciPy.
            columns: How many vectors a product will take at once, as a hint for the choice of
                block. The default is one. With neither argument, a BSR matrix keeps its block.

        Returns:
            A new `BlockSparse`.

        Examples:
            >>> import scipy.sparse
            >>> s = scipy.sparse.csr_array(np.diag([1.0, 2.0, 3.0, 4.0]))
            >>> (tm.BlockSparse.from_scipy(s) @ np.ones(4)).tolist()
            [1.0, 2.0, 3.0, 4.0]
            >>> tm.BlockSparse.from_scipy(s, block=2).values.shape
            (2, 2, 2)
        """
        return cls._of(*_scipy.from_scipy(s, block, as_columns(columns)))

    @classmethod
    def from_torch(cls, t: Any) -> BlockSparse:
        """Copy a block-sparse PyTorch tensor, without its gradient.

        Args:
            t: A two-dimensional tensor of layout `torch.sparse_bsr`, on any device.

        Returns:
            A new `BlockSparse` with the tensor's blocks.

        Examples:
            >>> import torch
            >>> tm.BlockSparse.from_torch(torch.eye(4).to_sparse_bsr((2, 2))).values.shape
            (2, 2, 2)
        """
        return cls(*_torch.from_torch(t))

    @classmethod
    def load(cls, path: Any, *, columns: int | None = None) -> BlockSparse:
        """Read a matrix from a file.

        It reads the files of `save` and of `scipy.sparse.save_npz`, and Matrix Market files,
        gzipped or not. The contents tell the format, not the name. Nothing is ever unpickled.

        Args:
            path: A path, or a file that is open for binary reading.
            columns: The hint of `from_scipy`, which chooses the block for SciPy's files and for
                Matrix Market ones.

        Returns:
            A new `BlockSparse`.

        Raises:
            ValueError: If the file is truncated, inconsistent, or of an unknown or newer format.

        Examples:
            >>> import scipy.sparse
            >>> scipy.sparse.save_npz("identity.npz", scipy.sparse.csr_array(np.eye(2)))
            >>> tm.BlockSparse.load("identity.npz").to_dense().tolist()
            [[1.0, 0.0], [0.0, 1.0]]
        """
        from tilemul._sparse import _storage  # zipfile and gzip are slow to import

        return _storage.load(path, as_columns(columns), cls._of)

    def apply(self, x: ArrayLike, axis: int = -1, gate: ArrayLike | None = None) -> NDArray[Any]:
        """Multiply an array by this matrix along any one axis. For the last axis, that is `x @ w`.

        Args:
            x: An array whose size along `axis` is this matrix's number of rows.
            axis: The axis of `x` to sum over.
            gate: One real factor for each stored block, in the order of `values`. A block whose
                factor is zero is skipped, and so costs nothing.

        Returns:
            An array like `x`, whose size along `axis` is this matrix's number of columns.

        Examples:
            >>> w = tm.BlockSparse.from_dense(np.ones((2, 4)), block=2)
            >>> w.apply(np.ones((5, 2, 7, 7)), axis=1).shape
            (5, 4, 7, 7)
            >>> w.apply(np.ones(2), gate=[0.5, 0.0]).tolist()
            [1.0, 1.0, 0.0, 0.0]
        """
        spec, values = self._spmm(True, operator.index(axis)), self._shared[0]
        enter = self._stored._calls.arrays
        result: NDArray[Any] = (
            enter(None, 1, 0, spec, values, x)
            if gate is None
            else enter(None, 1, 0, spec, values, x, as_gate(gate, len(values)))
        )
        return result

    def __matmul__(self, x: ArrayLike | BlockSparse) -> Any:
        if isinstance(x, BlockSparse):
            return _spgemm.multiply(self, x)
        return self._stored._calls.arrays(None, 1, 0, self._spmm(False, None), self._shared[0], x)

    def __rmatmul__(self, x: ArrayLike) -> Any:
        # As `_spmm`, whose frame would be a tenth of a tiny product's time.
        stored, flip, zeros = self._stored, not self._transposed, self._zeros
        spec = Spmm(stored._index, flip, self._conjugated, -1, None, "same_kind", "K", zeros)
        return stored._calls.arrays(None, 1, 0, spec, self._shared[0], x)

    def matvec(self, x: ArrayLike) -> Any:
        """Compute `w @ x`. SciPy's iterative solvers look for a method of this name.

        Args:
            x: A vector, or anything else that `w @ x` takes.

        Returns:
            The product.

        Examples:
            >>> w = tm.BlockSparse.from_dense([[1.0, 2.0], [0.0, 3.0]], block=1)
            >>> w.matvec(np.ones(2)).tolist()
            [3.0, 3.0]
        """
        return self @ x

    def rmatvec(self, x: ArrayLike) -> Any:
        """Compute `w.H @ x`. SciPy's iterative solvers look for a method of this name.

        Args:
            x: A vector, or anything else that `w.H @ x` takes.

        Returns:
            The product of the conjugate transpose with `x`.

        Examples:
            >>> w = tm.BlockSparse.from_dense([[1.0, 2.0], [0.0, 3.0]], block=1)
            >>> w.rmatvec(np.ones(2)).tolist()
            [1.0, 5.0]
        """
        return self.H @ x

    def dot(self, x: ArrayLike | BlockSparse) -> Any:
        """Compute `tilemul.dot(w, x)`, which follows the rules of `numpy.dot`.

        Args:
            x: An array, a number, or another `BlockSparse`.

        Returns:
            An array if `x` is one, and otherwise a `BlockSparse`.

        Examples:
            >>> w = tm.BlockSparse.from_dense([[1.0, 2.0], [0.0, 3.0]], block=1)
            >>> w.dot([10.0, 1.0]).tolist()
            [12.0, 3.0]
        """
        return dot(self, x, None)

    def as_linear_operator(self) -> Any:
        """Wrap this matrix for SciPy's routines that multiply many columns at once.

        Given the matrix itself, `lobpcg`, `svds` and the like multiply the columns one by one.

        Returns:
            A `scipy.sparse.linalg.LinearOperator` that shares this matrix's values.

        Examples:
            >>> w = tm.BlockSparse.from_dense(np.diag([1.0, 2.0]), block=1)
            >>> w.as_linear_operator().matmat(np.ones((2, 3))).tolist()
            [[1.0, 1.0, 1.0], [2.0, 2.0, 2.0]]
        """
        times, adjoint_times = self.matvec, self.rmatvec
        return _scipy.scipy_sparse(".linalg").LinearOperator(
            self.shape, times, adjoint_times, times, self.dtype, adjoint_times
        )

    def __mul__(self, factor: complex) -> BlockSparse:
        return _arithmetic.scaled(np.multiply, self, factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: complex) -> BlockSparse:
        return _arithmetic.scaled(np.true_divide, self, divisor)

    def __neg__(self) -> BlockSparse:
        return self._derived(self.layout, -self._values_to_read())

    def __add__(self, other: BlockSparse) -> BlockSparse:
        if not isinstance(other, BlockSparse):
            return NotImplemented
        return _arithmetic.combined(np.add, self, other)

    def __sub__(self, other: BlockSparse) -> BlockSparse:
        if not isinstance(other, BlockSparse):
            return NotImplemented
        return _arithmetic.combined(np.subtract, self, other)

    def astype(self, dtype: DTypeLike) -> BlockSparse:
        """Copy the matrix with values of another type.

        Args:
            dtype: Any type that a `BlockSparse` can hold.

        Returns:
            A new `BlockSparse` on the same layout.

        Examples:
            >>> tm.BlockSparse.from_dense(np.eye(4), block=2).astype(np.float32).dtype.name
            'float32'
        """
        _blocks.check_dtype(np.dtype(dtype))
        return self._derived(self.layout, self._values_to_read().astype(dtype, order="C"))

    def diagonal(self) -> NDArray[Any]:
        """Copy the main diagonal.

        Returns:
            A new vector, with zeros where no block is stored.

        Examples:
            >>> tm.BlockSparse.from_dense(np.diag([1, 2, 0, 0]), block=2).diagonal().tolist()
            [1, 2, 0, 0]
        """
        found = _blocks.diagonal(self._stored, self._stored_values())
        return found.conj() if self._conjugated and found.dtype.kind == "c" else found

    def prune(self, density: float) -> BlockSparse:
        """Copy the matrix with only its blocks of largest Frobenius norm.

        Args:
            density: The share of all blocks, stored or not, to keep. No block is added if fewer
                are stored. Only a density of 0 keeps none.

        Returns:
            A new `BlockSparse`, with its blocks in row-major order.

        Examples:
            >>> w = tm.BlockSparse.from_dense([[1, -4], [3, 2]], block=1)
            >>> w.prune(0.5).to_dense().tolist()
            [[0, -4], [3, 0]]
        """
        count = count_at_density(density, self.layout._grid)
        layout, values = self._row_major()
        kept = _norms.strongest(values, count)
        pruned = Layout._from_positions(layout._positions()[kept], layout.block, layout.shape)
        return self._derived(pruned, values[kept])

    def with_layout(self, layout: Layout) -> BlockSparse:
        """Copy the matrix to another layout.

        Blocks that both layouts have keep their values. New blocks are zero.

        Args:
            layout: A layout with the same `shape` and `block` as this matrix's.

        Returns:
            A new `BlockSparse` on `layout`.

        Examples:
            >>> w = tm.BlockSparse.from_dense([[1, 2], [0, 3]], block=1)
            >>> lower = tm.Layout([[True, False], [True, True]], block=1)
            >>> w.with_layout(lower).values.ravel().tolist()
            [1, 0, 3]
        """
        check_layout(layout)
        return self._derived(layout, _blocks.move(self.layout, self._resolved_values(), layout))

    def to_dense(self) -> NDArray[Any]:
        """Copy the matrix to a dense array.

        Returns:
            A new array in C order, with zeros where no block is stored.

        Examples:
            >>> layout = tm.Layout([[False, True]], block=(1, 2))
            >>> tm.BlockSparse(layout, [[[7, 8]]]).to_dense().tolist()
            [[0, 0, 7, 8]]
        """
        return _blocks.to_dense(self.layout, self._resolved_values())

    def to_scipy(self) -> Any:
        """Copy the matrix to SciPy's BSR format.

        SciPy has no half precision, so float16 and bfloat16 become float32. If the block does not
        divide the shape, the copy has smaller blocks that do. A matrix that `from_scipy` has padded
        with zeros gets blocks of one element.

        Returns:
            A `scipy.sparse.bsr_array`, with int32 indices where they fit.

        Examples:
            >>> s = tm.BlockSparse.from_dense(np.eye(4), block=2).to_scipy()
            >>> s.format, s.data.shape
            ('bsr', (2, 2, 2))
        """
        return _scipy.to_scipy(*self._exported())

    def to_torch(self) -> Any:
        """Copy the matrix to a block-sparse PyTorch tensor.

        It gets smaller blocks in the same cases as in `to_scipy`.

        Returns:
            A tensor of layout `torch.sparse_bsr`, on the CPU.

        Examples:
            >>> tm.BlockSparse.from_dense(np.eye(4), block=2).to_torch().layout
            torch.sparse_bsr
        """
        return _torch.to_torch(*self._exported())

    def save(self, path: Any) -> None:
        """Write the matrix to an .npz file that `load` reads.

        It writes a complete draft first and then renames that into place, so a failure leaves an
        older file whole. Where a rename would change more than the contents, it copies the draft
        instead: to a pipe or a device, and to a file that has hard links, another owner or a
        read-only folder. Only then can a reader see, or a crash leave, half a file.

        Args:
            path: A path, to which no suffix is added, or a file that is open for binary writing.

        Raises:
            OSError: If `open` could not write to the path either.

        Examples:
            >>> w = tm.BlockSparse.from_dense(np.eye(4), block=2)
            >>> w.save("weight.npz")
            >>> tm.BlockSparse.load("weight.npz").layout == w.layout
            True
        """
        from tilemul._sparse import _storage  # zipfile and gzip are slow to import

        _storage.save(path, *self._row_major(), self._resolved_zeros())

    def __getstate__(self) -> dict[str, Any]:
        return {
            "layout": self._stored,
            "values": self._stored_values(),
            "shared": self._shared,  # a matrix and its views, pickled together, stay one
            "transposed": self._transposed,
            "conjugated": self._conjugated,
            "zeros": self._zeros,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        BlockSparse.__init__(self, state["layout"], state["values"])
        self._transposed, self._conjugated = state["transposed"], state["conjugated"]
        self._shared = state.get("shared", self._shared)
        self._zeros = state.get("zeros")

    def __copy__(self) -> BlockSparse:
        """On the same array, but with assignments of its own."""
        twin = object.__new__(type(self))
        twin.__setstate__({**self.__getstate__(), "shared": [self.values]})
        return twin

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise TypeError("a dense array is needed here, not a BlockSparse; to_dense() makes one")

    def _repr_png_(self) -> bytes:
        return self.layout._repr_png_()

    def __repr__(self) -> str:
        stored = BlockSparse(self._stored, self.values)
        fill = _blocks.filled_share(self._stored, stored._values_to_read())
        return f"BlockSparse({self.layout._summary()}, fill={100 * fill:.3g}%, dtype={self.dtype})"


def matmul(
    a: Any, b: Any, out: Any, alpha: complex, beta: complex, dtype: Any, casting: Any, order: Any
) -> Any:
    """Where one operand or both are block-sparse."""
    if not isinstance(a, BlockSparse):
        w, x, spec = b, a, b._spmm(True, -1, dtype, casting, order)
    elif not isinstance(b, BlockSparse):
        w, x, spec = a, b, a._spmm(False, None, dtype, casting, order)
    elif isinstance(out, BlockSparse | None):
        checked_order(order)
        return _spgemm.multiply(a, b, out, alpha, beta, dtype, casting)
    else:
        raise TypeError(
            "the product of two block-sparse matrices is one too, "
            f"so out must be a BlockSparse, not {type(out).__name__}"
        )
    return w._stored._calls.arrays(out, alpha, beta, spec, w._shared[0], x)


def dot(a: Any, b: Any, out: Any) -> Any:
    """The same for `numpy.dot`, whose result has all of a's other axes before those of b."""
    a, b = (x if isinstance(x, BlockSparse) else plain_array(x) for x in (a, b))
    if not a.shape or not b.shape:
        if out is not None:
            raise TypeError("dot: a block-sparse matrix times a number takes no out")
        return a * b
    dtype = _types.result_type((a.dtype, b.dtype), None, None, "unsafe")
    _types.check_dot_out(dtype, getattr(out, "dtype", None))
    if len(b.shape) <= 2:
        return matmul(a, b, out, 1, 0, None, "same_kind", "K")
    spec = a._spmm(False, 0)
    return a._stored._calls.arrays(out, 1, 0, spec, a.values, np.moveaxis(b, -2, 0))
