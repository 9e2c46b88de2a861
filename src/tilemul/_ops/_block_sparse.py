"""The block-sparse products: their rules for shapes and types, and their specs."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilemul import _native
from tilemul._rules import _types
from tilemul._rules._blocks import Pair, block_grid
from tilemul._rules._geometry import Shape, Strided, check_out, checked_axis, dense
from tilemul._rules._operands import plain_array
from tilemul._rules._options import axes_in, result_order


def applied_shape(x: Shape, axis: Any, summed: int, made: int) -> tuple[Shape, int]:
    """The shape of a sparse product along an axis of x, and that axis as a non-negative number."""
    if not x:
        raise ValueError("the dense operand is a scalar, but needs an axis")
    axis = checked_axis("the dense operand", axis, len(x))
    if x[axis] != summed:
        raise ValueError(
            f"axis {axis} of the dense operand has size {x[axis]} (shape {x}): "
            f"that is {x[axis]} features, but the sparse matrix takes {summed}"
        )
    return (*x[:axis], made, *x[axis + 1 :]), axis


def check_gate(shape: Shape, dtype: object, is_real: bool, nblocks: int) -> None:
    if not is_real:
        raise TypeError(f"gate must hold real numbers, not {dtype}")
    if shape != (nblocks,):
        raise ValueError(
            f"the layout has {nblocks} blocks, so gate must have shape ({nblocks},), not {shape}"
        )


def shape_of_sum(lefts: Sequence[Shape], rights: Sequence[Shape]) -> Pair | None:
    """The shape of a sum of matrix products, if it has any."""
    if len(lefts) != len(rights):
        raise ValueError(f"a lists {len(lefts)} matrices, but b lists {len(rights)}")
    for i, (left, right) in enumerate(zip(lefts, rights, strict=True)):
        which = f" (pair {i})" if len(lefts) > 1 else ""
        if len(left) != 2 or len(right) != 2 or left[1] != right[0]:
            are_matrices = len(left) == len(right) == 2
            raise ValueError(
                f"a and b must be matrices (M, N) and (N, K), not {left} and {right}{which}"
                + (f": a has {left[1]} columns but b has {right[0]} rows" if are_matrices else "")
            )
        if left[0] != lefts[0][0] or right[1] != rights[0][1]:
            raise ValueError(
                f"a @ b has shape {left[0], right[1]}{which}, "
                f"but {lefts[0][0], rights[0][1]} for the first pair"
            )
    return (lefts[0][0], rights[0][1]) if lefts else None


def check_sampled(shape: Pair | None, layout_shape: Pair) -> None:
    if shape is not None and shape != layout_shape:
        raise ValueError(f"a @ b has shape {shape}, but the layout has shape {layout_shape}")


def grid_of_scores(shape: Pair | None, block: Pair) -> Pair:
    if shape is None:
        raise ValueError("a and b must list at least one pair of matrices")
    return block_grid(shape, block)


def as_gate(gate: Any, nblocks: int) -> NDArray[Any]:
    gate = plain_array(gate)
    is_real = gate.dtype.kind in "biuf" or _types.is_bfloat16(gate.dtype)
    check_gate(gate.shape, gate.dtype, is_real, nblocks)
    return np.asarray(gate, np.float32 if gate.dtype == np.float32 else np.float64)


def _result_type(
    operands: Sequence[Strided], out: Strided | None, dtype: Any, casting: Any, gated: bool
) -> _types.DType:
    dtypes = tuple(dict.fromkeys(operand.dtype for operand in operands))
    out_dtype = None if out is None else out.dtype
    result = _types.result_type(dtypes, None, dtype, casting)
    if gated and result.kind in "biu":
        if dtype is not None:
            raise TypeError(f"a gate needs a floating-point product, not one of type {result}")
        result = np.dtype(np.float64)
    _types.require_kernels("block-sparse", result, dtypes, out_dtype)
    return _types.result_type(dtypes, out_dtype, result, casting)


@_native.fast_constructor
class Spmm(NamedTuple):
    """Sparse times dense, along any axis of the dense operand."""

    pattern: _native.BlockIndex
    transposed: bool
    conjugated: bool
    axis: int | None  # that of x which is summed; None for the one that matmul sums
    dtype: Any
    casting: Any
    order: Any
    stored_zeros: bytes | None  # of a padded matrix: each one's row and column, as int64

    def plan(
        self,
        out: Strided | None,
        values: Strided,
        x: Strided,
        gate: Strided | None = None,
        bias: Strided | None = None,
    ) -> _native.Call:
        made, summed = self.pattern.shape[:: -1 if self.transposed else 1]
        axis = max(len(x.shape) - 2, 0) if self.axis is None else self.axis
        shape, axis = applied_shape(x.shape, axis, summed, made)
        order = result_order(self.order, (x,))
        dtype = _result_type((values, x), out, self.dtype, self.casting, gate is not None)
        if out is None:
            out = dense(shape, dtype, axes_in(order, len(shape)))
        check_out("the sparse product", out.shape, shape)
        packed = self.stored_zeros
        zeros = None if packed is None else list(struct.iter_unpack("<qq", packed))
        return self.pattern.plan_spmm(
            self.transposed, self.conjugated, values, x, axis, out, dtype, gate, bias, zeros
        )


@_native.fast_constructor
class Sddmm(NamedTuple):
    """Dense times dense, at the stored blocks. The operands are each a and b, and then any gate."""

    pattern: _native.BlockIndex
    dtype: Any

    def plan(self, out: Strided | None, *operands: Strided) -> _native.Call:
        matrices, gate = (operands[:-1], operands[-1]) if len(operands) % 2 else (operands, None)
        dtype = _result_type(matrices, out, self.dtype, "same_kind", gate is not None)
        values = dense(self.pattern.values_shape, dtype, range(3)) if out is None else out
        return self.pattern.plan_sddmm(matrices, values, dtype, gate)


@_native.fast_constructor
class Factor(NamedTuple):
    """A sparse operand of SpGEMM, without its values."""

    pattern: _native.BlockIndex
    transposed: bool
    conjugated: bool


@_native.fast_constructor
class Spgemm(NamedTuple):
    """Sparse times sparse, at the stored blocks of the result."""

    pattern: _native.BlockIndex
    a: Factor
    b: Factor
    dtype: Any
    casting: Any
    has_all_blocks: bool  # of the product

    def plan(self, out: Strided | None, a: Strided, b: Strided) -> _native.Call:
        dtype = _result_type((a, b), out, self.dtype, self.casting, False)
        values = dense(self.pattern.values_shape, dtype, range(3)) if out is None else out
        factors = self.a, self.b
        return self.pattern.plan_spgemm(factors, (a, b), values, dtype, self.has_all_blocks)
