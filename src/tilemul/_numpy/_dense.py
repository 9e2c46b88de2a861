"""NumPy's products of two operands: matmul, dot, tensordot and their kin."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

from numpy import ndarray
from numpy import transpose as _transpose  # bound now, since a program may put ours in its place
from numpy.typing import ArrayLike, DTypeLike, NDArray

from tilemul._numpy._shortcut import with_shortcut
from tilemul._ops._calls import CACHE
from tilemul._ops._matmul import Matmul
from tilemul._rules import _labels
from tilemul._rules._operands import plain_array
from tilemul._sparse import _matrix
from tilemul._sparse._matrix import BlockSparse

Out: TypeAlias = "NDArray[Any] | tuple[NDArray[Any] | None] | None"

_enter, _label_matmul = CACHE.arrays, _labels.matmul  # in a tiny product, each lookup counts

_DOT = Matmul(_labels.dot, None, None, "unsafe", "C")
_INNER = Matmul(_labels.inner, None, None, "unsafe", "C")
_VDOT = Matmul(_labels.vdot, None, None, "unsafe", "C")
_OUTER = Matmul(_labels.outer, None, None, "same_kind", "C")


def only_out(out: Any) -> Any:
    """A ufunc's `out` may come in a tuple."""
    if not isinstance(out, tuple):
        return out
    if len(out) != 1:
        raise ValueError(f"a tuple for out must hold one array, not {len(out)}")
    return out[0]


@with_shortcut(Matmul(_labels.matmul, None, None, "same_kind", "K"))
def matmul(
    a: ArrayLike | BlockSparse,
    b: ArrayLike | BlockSparse,
    /,
    out: Out | BlockSparse = None,
    *,
    alpha: complex = 1,
    beta: complex = 0,
    dtype: DTypeLike | None = None,
    casting: str = "same_kind",
    order: str | None = "K",
) -> Any:
    """The matrix product `a @ b`, as in `numpy.matmul`, with optional scaling and accumulation.

    It computes `out = alpha * (a @ b) + beta * out` in one pass. The operands are read in place at
    any strides, so no transposed, broadcast or upcast copy is made.

    Args:
        a: A vector, a matrix, a stack of matrices, or a `BlockSparse`.
        b: The right operand, of any of the same kinds. Stacks broadcast against each other.
        out: An array of any strides to write the result to. If it overlaps an operand, the result
            is still correct, at the cost of one temporary of its size. If both operands are
            block-sparse, `out` must be so too, and only its stored blocks are computed.
        alpha: A factor on the product.
        beta: A factor on what `out` holds. With 0, `out` is never read, so it may hold NaN. Any
            other value needs an `out`.
        dtype: The type of the product. By default it is the one that NumPy would give. Products of
            float16 and bfloat16 are summed in float32.
        casting: NumPy's casting rule, for the operands into `dtype` and for `dtype` into `out`.
        order: The memory layout of a new result. `"C"` and `"K"` give C order, and `"F"` Fortran
            order. `"A"` gives Fortran order if both operands have it, and C order otherwise.

    Returns:
        `out` if given. Otherwise a new array, or a `BlockSparse` if both operands are one.

    Raises:
        ValueError: If the shapes do not fit. Any bad argument raises before `out` is written.
        TypeError: If `casting` forbids a cast, or `alpha` or `beta` does not fit the type.

    Examples:
        >>> a = np.array([[1.0, 2.0], [3.0, 4.0]])
        >>> tm.matmul(a, a).tolist()
        [[7.0, 10.0], [15.0, 22.0]]
        >>> total = np.ones((2, 2))
        >>> tm.matmul(a, a, out=total, alpha=2, beta=1).tolist()
        [[15.0, 21.0], [31.0, 45.0]]
    """
    if type(a) is not ndarray or type(b) is not ndarray or type(out) is tuple:
        out = out if out is None else only_out(out)
        if isinstance(a, BlockSparse) or isinstance(b, BlockSparse):
            return _matrix.matmul(a, b, out, alpha, beta, dtype, casting, order)
    return _enter(out, alpha, beta, Matmul(_label_matmul, None, dtype, casting, order), a, b)


@with_shortcut(_DOT)
def dot(
    a: ArrayLike | BlockSparse,
    b: ArrayLike | BlockSparse,
    out: NDArray[Any] | BlockSparse | None = None,
) -> Any:
    """The dot product of two arrays, as in `numpy.dot`.

    It sums over the last axis of `a` and the second-to-last axis of `b`, or its only axis.

    Args:
        a: An array, a number, or a `BlockSparse`.
        b: The right operand, of any of the same kinds.
        out: An array to write the result to, or a `BlockSparse` if both operands are one. It must
            have exactly the result's type. Unlike in NumPy, it may have any strides.

    Returns:
        `out` if given, and otherwise the new product.

    Examples:
        >>> tm.dot([[1, 2], [3, 4]], [10, 1]).tolist()
        [12, 34]
    """
    if isinstance(a, BlockSparse) or isinstance(b, BlockSparse):
        return _matrix.dot(a, b, out)
    return _enter(out, 1, 0, _DOT, a, b)


def tensordot(a: ArrayLike, b: ArrayLike, axes: int | Sequence[Any] = 2) -> Any:
    """Sum the products of two arrays over the given axes, as in `numpy.tensordot`.

    Unlike NumPy's function, it makes no transposed copies of the operands.

    Args:
        a: The first array.
        b: The second array.
        axes: A number `n`, to pair the last `n` axes of `a` with the first `n` of `b`. Or two
            lists, of the axes of `a` and of those of `b` that they are paired with.

    Returns:
        An array with the remaining axes of `a`, followed by those of `b`.

    Examples:
        >>> a, b = np.ones((3, 4, 5)), np.ones((4, 3, 2))
        >>> tm.tensordot(a, b, axes=([0, 1], [1, 0])).shape
        (5, 2)
    """
    hashable = axes if type(axes) is int else _labels.summed_axes(axes)
    return _enter(None, 1, 0, Matmul(_labels.tensordot, hashable, None, "unsafe", "C"), a, b)


@with_shortcut(_INNER)
def inner(a: ArrayLike, b: ArrayLike, /) -> Any:
    """Sum the products of two arrays over their last axes, as in `numpy.inner`.

    Args:
        a: The first array.
        b: The second array, whose last axis is as long as that of `a`.

    Returns:
        An array with the other axes of `a`, followed by those of `b`. Two vectors give a scalar.

    Examples:
        >>> tm.inner([[1, 2], [3, 4]], [[1, 0], [1, 1]]).tolist()
        [[1, 3], [3, 7]]
    """
    return _enter(None, 1, 0, _INNER, a, b)


def vdot(a: ArrayLike, b: ArrayLike, /) -> Any:
    """The sum of `conj(a) * b` over all elements, as in `numpy.vdot`.

    Args:
        a: The array that is conjugated.
        b: An array with as many elements. If the shapes differ, elements are paired in C order.

    Returns:
        A scalar.

    Examples:
        >>> complex(tm.vdot([1j, 2], [1j, 3]))
        (7+0j)
    """
    x, y = plain_array(a), plain_array(b)
    if x.shape != y.shape:
        if x.size != y.size:
            raise ValueError(f"vdot: the operands have {x.size} and {y.size} elements")
        x, y = (x.reshape(y.shape), y) if x.flags.c_contiguous else (x, y.reshape(x.shape))
    return _enter(None, 1, 0, _VDOT, x, y)


def outer(a: ArrayLike, b: ArrayLike, out: NDArray[Any] | None = None) -> Any:
    """Each element of `a` times each element of `b`, as in `numpy.outer`.

    Args:
        a: The first vector. An array with more axes is flattened.
        b: The second vector, flattened likewise.
        out: An array of any strides to write the result to.

    Returns:
        A matrix of shape `(a.size, b.size)`, which is `out` if given.

    Examples:
        >>> tm.outer([1, 2], [1, 10, 100]).tolist()
        [[1, 10, 100], [2, 20, 200]]
    """
    return _enter(only_out(out), 1, 0, _OUTER, *(plain_array(x).reshape(-1) for x in (a, b)))


@with_shortcut(Matmul(_labels.vecdot, -1, None, "same_kind", "K"))
def vecdot(
    a: ArrayLike,
    b: ArrayLike,
    axis: int = -1,
    *,
    out: Out = None,
    dtype: DTypeLike | None = None,
    casting: str = "same_kind",
    order: str | None = "K",
) -> Any:
    """The sum of `conj(a) * b` along one axis, as in `numpy.vecdot`.

    Args:
        a: A vector or a stack of vectors. It is conjugated.
        b: A vector or a stack of vectors. The two stacks broadcast against each other.
        axis: The axis of each operand along which its vectors lie.
        out: An array of any strides to write the result to.
        dtype: The type of the product, as in `matmul`.
        casting: NumPy's casting rule, as in `matmul`.
        order: The memory layout of a new result, as in `matmul`.

    Returns:
        One number for each pair of vectors, in `out` if given.

    Examples:
        >>> points = np.array([[3.0, 4.0], [1.0, 0.0]])
        >>> tm.vecdot(points, points).tolist()
        [25.0, 1.0]
    """
    spec = Matmul(_labels.vecdot, operator.index(axis), dtype, casting, order)
    return _enter(out if out is None else only_out(out), 1, 0, spec, a, b)


@with_shortcut(Matmul(_labels.matvec, None, None, "same_kind", "K"))
def matvec(
    a: ArrayLike,
    b: ArrayLike,
    /,
    out: Out = None,
    *,
    dtype: DTypeLike | None = None,
    casting: str = "same_kind",
    order: str | None = "K",
) -> Any:
    """Multiply each matrix of a stack by its vector, as in `numpy.matvec`.

    Args:
        a: Matrices of shape `(..., M, N)`.
        b: Vectors of shape `(..., N)`. The leading axes broadcast against those of `a`.
        out: An array of any strides to write the result to.
        dtype: The type of the product, as in `matmul`.
        casting: NumPy's casting rule, as in `matmul`.
        order: The memory layout of a new result, as in `matmul`.

    Returns:
        Vectors of shape `(..., M)`, in `out` if given.

    Examples:
        >>> quarter_turn = [[0, -1], [1, 0]]
        >>> tm.matvec(quarter_turn, [[1, 0], [0, 1], [2, 3]]).tolist()
        [[0, 1], [-1, 0], [-3, 2]]
    """
    return _enter(only_out(out), 1, 0, Matmul(_labels.matvec, None, dtype, casting, order), a, b)


@with_shortcut(Matmul(_labels.vecmat, None, None, "same_kind", "K"))
def vecmat(
    a: ArrayLike,
    b: ArrayLike,
    /,
    out: Out = None,
    *,
    dtype: DTypeLike | None = None,
    casting: str = "same_kind",
    order: str | None = "K",
) -> Any:
    """Multiply each conjugated vector of a stack by its matrix, as in `numpy.vecmat`.

    Args:
        a: Vectors of shape `(..., M)`. They are conjugated.
        b: Matrices of shape `(..., M, N)`. The leading axes broadcast against those of `a`.
        out: An array of any strides to write the result to.
        dtype: The type of the product, as in `matmul`.
        casting: NumPy's casting rule, as in `matmul`.
        order: The memory layout of a new result, as in `matmul`.

    Returns:
        Vectors of shape `(..., N)`, in `out` if given.

    Examples:
        >>> tm.vecmat([[1, 0], [1, 1]], [[1, 2], [3, 4]]).tolist()
        [[1, 2], [4, 6]]
    """
    return _enter(only_out(out), 1, 0, Matmul(_labels.vecmat, None, dtype, casting, order), a, b)


def transpose(a: ArrayLike, axes: Sequence[int] | None = None) -> NDArray[Any]:
    """Permute the axes of an array, as in `numpy.transpose`.

    tilemul's products read the transposed view in place, so it needs no copy afterwards.

    Args:
        a: The array.
        axes: The axes of `a` in their new order. By default they are reversed.

    Returns:
        A view of `a`.

    Examples:
        >>> tm.transpose(np.ones((2, 3, 4)), (2, 0, 1)).shape
        (4, 2, 3)
    """
    return _transpose(a, axes)
