"""The block-sparse functions on tensors."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilemul._ops._block_norms import check_norm
from tilemul._ops._block_sparse import check_sampled, grid_of_scores, shape_of_sum
from tilemul._rules import _blocks
from tilemul._rules._blocks import PairLike
from tilemul._sparse._layout import Layout, check_layout
from tilemul.torch import _checks
from tilemul.torch._autocast import autocast, is_autocasting
from tilemul.torch._dispatch import compute, is_compiling
from tilemul.torch._ops import _block_scores
from tilemul.torch._ops._block_sparse import SddmmSpec, joined, sddmm, spmm
from tilemul.torch._ops._blocks import Blocks

Matrices = Tensor | Sequence[Tensor]


def sparse_matmul(
    x: Tensor,
    values: Tensor,
    layout: Layout,
    *,
    axis: int = -1,
    transpose: bool = False,
    gate: Tensor | None = None,
) -> Tensor:
    """Multiply one axis of a tensor by a block-sparse matrix `w`. By default that is `x @ w`.

    It is differentiable in `x`, `values` and `gate`.

    Args:
        x: The dense operand. If `w` has shape `(C, K)`, the size of its `axis` is `C`.
        values: The stored blocks of `w`, of shape `(nblocks, block rows, block columns)` and of
            the type of `x`.
        layout: The `tilemul.Layout` that gives the shape of `w` and the place of each block.
        axis: The axis of `x` to multiply.
        transpose: Whether to multiply by `w.T` instead, which takes size `K` to size `C`.
        gate: One real factor for each stored block. A zero skips the block and its cost.

    Returns:
        A tensor shaped like `x`, except that `axis` has size `K`, or `C` with `transpose`.

    Examples:
        >>> layout = tm.Layout([[True, False], [False, True]], block=2)
        >>> x, values = torch.tensor([1.0, 2.0, 3.0, 4.0]), torch.ones(2, 2, 2)
        >>> tt.sparse_matmul(x, values, layout).tolist()
        [3.0, 3.0, 7.0, 7.0]
        >>> tt.sparse_matmul(x, values, layout, gate=torch.tensor([2.0, 0.0])).tolist()
        [6.0, 6.0, 0.0, 0.0]
    """
    check_layout(layout)
    blocks = Blocks(layout, None, layout._shape, None)
    return multiply(blocks, axis, bool(transpose), x, values, gate)


def multiply(
    blocks: Blocks,
    axis: int,
    transpose: bool,
    x: Tensor,
    values: Tensor,
    gate: Tensor | None,
    bias: Tensor | None = None,
    probe: Tensor | None = None,
) -> Tensor:
    """`sparse_matmul`, with what only a layer has."""
    if is_autocasting():
        x, values = autocast(x), autocast(values)
    tensors = [values, x] if gate is None else [values, x, _as_gate(gate, values)]
    if bias is not None:
        tensors.append(bias)
    if probe is not None:
        tensors.append(probe)
    return compute(spmm(blocks, axis, transpose, gate is not None, probe is not None), tensors)


def _as_gate(gate: Any, like: Any) -> Any:
    """In the type that the kernels take. What is no gate at all is left for the rules to refuse."""
    if not isinstance(gate, Tensor) or not isinstance(like, Tensor) or gate.is_complex():
        return gate
    dtype = _checks.real_dtype(like.dtype)
    return gate if gate.dtype == dtype else gate.to(dtype)


def sampled_matmul(
    a: Matrices,
    b: Matrices,
    layout: Layout,
    out: Tensor | None = None,
    *,
    alpha: complex = 1,
    beta: complex = 0,
    gate: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Compute only those blocks of `a @ b` that a layout stores (SDDMM).

    The gradient of a block-sparse weight is such a product. It is differentiable in `a`, `b` and
    `gate`, unless `out` is given.

    Args:
        a: A matrix of shape `(M, K)`, or a list of matrices.
        b: A matrix of shape `(K, N)`, or an equally long list. The products of lists are summed.
        layout: A `tilemul.Layout` of shape `(M, N)`.
        out: A tensor that receives `alpha * blocks + beta * out`. No argument may then need a
            gradient.
        alpha: A factor for the product.
        beta: A factor for what `out` holds. With 0, `out` is never read.
        gate: One real factor for each stored block of the product.
        dtype: The type of the product. Without it, all matrices must have the same type.

    Returns:
        The blocks in the layout's order, as a tensor of shape `(nblocks, block rows, block
        columns)`. `sparse_matmul` takes it as its `values`.

    Examples:
        >>> layout = tm.Layout([[True, False], [False, True]], block=2)
        >>> column = torch.tensor([[1.0], [2.0], [3.0], [4.0]])
        >>> tt.sampled_matmul(column, column.T, layout).tolist()
        [[[1.0, 2.0], [2.0, 4.0]], [[9.0, 12.0], [12.0, 16.0]]]
    """
    check_layout(layout)
    is_usual = out is None and gate is None and dtype is None and not is_autocasting()
    if is_usual and not is_compiling():  # making the operator would slow a tiny product by a third
        spec = SddmmSpec(weakref.ref(layout), None)
        result = layout._calls.plain_tensors(None, alpha, beta, spec, a, b)
        if type(result) is Tensor:
            return result
    blocks = Blocks(layout, None, layout._shape, None)
    if is_usual and isinstance(a, Tensor):
        return compute(sddmm(blocks, layout._block, None), (a, b), None, alpha, beta)

    named, shape = _matrices(a, b, out=out, gate=gate)
    check_sampled(shape, layout.shape)
    if is_autocasting() and out is None and dtype is None:
        named = {name: autocast(tensor) for name, tensor in named.items()}
    dtype = _checks.result_dtype(named, dtype, out, "same_kind")
    # As in every product, a narrower type rounds the operands.
    matrices = [
        x if torch.promote_types(x.dtype, dtype) == dtype else x.to(dtype) for x in named.values()
    ]
    _checks.check_gate(gate, layout.nblocks)
    gate = None if gate is None else gate.to(_checks.real_dtype(dtype))
    alpha, beta = _checks.check_update(out, alpha, beta, (*matrices, gate))
    _checks.check_factors(dtype if out is None else out.dtype, alpha, beta)
    if out is not None:
        _checks.check_out("sampled_matmul", out, layout._values_shape)
    count = len(matrices) // 2
    operator = sddmm(blocks, layout.block, dtype if out is None else out.dtype)
    return compute(operator, joined(matrices[:count], matrices[count:], gate), out, alpha, beta)


def block_scores(
    a: Matrices,
    b: Matrices,
    block: PairLike = (32, 32),
    norm: str = "max",
    out: Tensor | None = None,
    alpha: float = 1,
    beta: float = 0,
) -> Tensor:
    """Bound the norm of every block of `a @ b`, at a small part of the product's cost.

    The scores are those of `tilemul.block_scores`. `Rewiring` uses them to find where a weight's
    gradient is largest. They have no gradient.

    Args:
        a: A matrix of shape `(M, K)`, or a list of matrices.
        b: A matrix of shape `(K, N)`, or an equally long list. The scores of lists are summed.
        block: The shape of a block. One number means a square.
        norm: `"max"` for the largest magnitude, or `"l2"`.
        out: A real floating-point tensor that receives `alpha * scores + beta * out`.
        alpha: A factor for the scores.
        beta: A factor for what `out` holds.

    Returns:
        A matrix with one score for each block: `out` if that is given, or else float32, or float64
        for double-precision operands.

    Examples:
        >>> column = torch.tensor([[1.0], [2.0], [3.0], [4.0]])
        >>> tt.block_scores(column, column.T, block=2).tolist()
        [[4.0, 8.0], [8.0, 16.0]]
    """
    named, shape = _matrices(a, b, out=out)
    check_norm(norm)
    block = _blocks.as_block(block)
    grid = grid_of_scores(shape, block)
    alpha, beta = _checks.check_update(out, alpha, beta, ())
    _checks.check_factors(torch.float32, alpha, beta)
    matrices, count = [tensor.detach() for tensor in named.values()], len(named) // 2
    arguments = matrices[:count], matrices[count:], list(block), norm
    if out is None:
        return _block_scores.scores(*arguments, alpha)
    if not out.is_floating_point():
        raise TypeError(f"the scores are real floating-point numbers but out is {out.dtype}")
    _checks.check_out("block_scores", out, grid)
    _block_scores.scores_out(*arguments, out, alpha, beta)
    return out


def _matrices(
    a: Matrices, b: Matrices, **others: Tensor | None
) -> tuple[dict[str, Tensor], _blocks.Pair | None]:
    """The factors by name, those of a first, and the shape of their product."""
    if isinstance(a, (list, tuple)) and isinstance(b, (list, tuple)):
        if not a and not b:
            raise ValueError("a and b must list at least one pair of matrices")
        count = len(a)
        named = {f"{name}[{i}]": x for name, xs in (("a", a), ("b", b)) for i, x in enumerate(xs)}
    else:
        count, named = 1, {"a": a, "b": b}
    _checks.check_tensors({**named, **others})
    shapes = [tuple(tensor.shape) for tensor in named.values()]
    return named, shape_of_sum(shapes[:count], shapes[count:])
