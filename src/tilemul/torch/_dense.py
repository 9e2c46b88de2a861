"""`matmul`, `einsum` and `linear` on tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilemul._einsum import _path
from tilemul._rules import _options, _subscripts
from tilemul.torch._autocast import autocast, is_autocasting
from tilemul.torch._backends._interface import Contraction
from tilemul.torch._dispatch import compute
from tilemul.torch._ops._einsum import Einsum
from tilemul.torch._ops._linear import AFFINE, Linear
from tilemul.torch._ops._matmul import Matmul

# The call cache recognises the same object sooner than an equal one.
_USUAL_MATMUL = Matmul(None, "same_kind", "K")


def matmul(
    a: Tensor,
    b: Tensor,
    /,
    out: Tensor | None = None,
    *,
    alpha: complex = 1,
    beta: complex = 0,
    dtype: torch.dtype | None = None,
    casting: str = "same_kind",
    order: str | None = "K",
) -> Tensor:
    """Multiply tensors as `torch.matmul` does: `alpha * (a @ b) + beta * out`.

    It is differentiable in `a` and `b`, unless `out` is given. `torch.autocast` applies unless
    `out` or `dtype` fixes the result's type.

    Args:
        a: A vector, a matrix or a stack of matrices, with any strides.
        b: Likewise. The leading axes of stacks are broadcast.
        out: A tensor to write the result to. No argument may then need a gradient.
        alpha: A factor for the product.
        beta: A factor for what `out` holds. With 0, `out` is never read.
        dtype: The type of the product. Without it, `a` and `b` must have the same type.
        casting: Which conversions to `dtype` and to `out` are allowed, as in NumPy: `"no"`,
            `"equiv"`, `"safe"`, `"same_kind"` or `"unsafe"`.
        order: The memory order of a new result, as in `tilemul.matmul`. By default it is
            contiguous.

    Returns:
        The product, which is `out` if that is given.

    Examples:
        >>> a = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
        >>> tt.matmul(a, a).tolist()
        [[7.0, 10.0], [15.0, 22.0]]
        >>> total = torch.ones(2, 2)
        >>> tt.matmul(a, a, out=total, alpha=2, beta=1).tolist()
        [[15.0, 21.0], [31.0, 45.0]]
    """
    if is_autocasting() and out is None and dtype is None:
        a, b = autocast(a), autocast(b)
    is_usual = dtype is None and casting == "same_kind" and order == "K"
    operator = _USUAL_MATMUL if is_usual else Matmul(dtype, casting, order)
    return compute(operator, (a, b), out, alpha, beta)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None
) -> Tensor:
    """Compute `activation(x @ weight.T + bias)`, with the shapes of `F.linear`.

    The bias and the activation are applied to each part of the result while it is still in the
    cache. It is differentiable in `x`, `weight` and `bias`, which must have the same type.

    Args:
        x: The input, of shape `(..., in_features)`.
        weight: The weight, of shape `(out_features, in_features)`.
        bias: The bias, of shape `(out_features,)`, or None.
        activation: None, `"relu"`, `"gelu"`, `"gelu_tanh"` or `"silu"`. An activation needs real
            floating-point tensors.

    Returns:
        A tensor of shape `(..., out_features)`.

    Examples:
        >>> x, weight = torch.tensor([1.0, 2.0]), torch.tensor([[1.0, 1.0], [1.0, -3.0]])
        >>> tt.linear(x, weight, torch.ones(2)).tolist()
        [4.0, -4.0]
        >>> tt.linear(x, weight, torch.ones(2), activation="relu").tolist()
        [4.0, 0.0]
    """
    if is_autocasting():
        x, weight, bias = autocast(x), autocast(weight), autocast(bias)
    operator = AFFINE if activation is None else Linear(activation, False)
    return compute(operator, (x, weight) if bias is None else (x, weight, bias))


def einsum(
    *operands: Any,
    out: Tensor | None = None,
    alpha: complex = 1,
    beta: complex = 0,
    dtype: torch.dtype | None = None,
    casting: str = "safe",
    order: str | None = "K",
    optimize: Any = True,
    conj: Sequence[bool] | None = None,
    memory_limit: int | str | None = None,
) -> Tensor:
    """Contract tensors by Einstein's summation, as `tilemul.einsum` does for arrays.

    It is differentiable in every operand, unless `out` is given. `torch.autocast` applies unless
    `out` or `dtype` fixes the result's type.

    Args:
        *operands: The subscripts, followed by the tensors or by one list of them; or each tensor
            followed by a list of its integer labels.
        out: A tensor that receives `alpha * result + beta * out`. No argument may then need a
            gradient.
        alpha: A factor for the contraction.
        beta: A factor for what `out` holds. With 0, `out` is never read.
        dtype: The type of the contraction. Without it, all operands must have the same type.
        casting: Which conversions to `dtype` and to `out` are allowed, as in `matmul`.
        order: The memory order of a new result, as in `tilemul.einsum`.
        optimize: How to find the order in which operands are contracted: a bool, the name of one
            of opt_einsum's strategies, an explicit path or an optimizer object.
        conj: One bool for each operand, which says whether to conjugate it as it is read.
        memory_limit: The most elements that an intermediate result may have, as in
            `tilemul.einsum`.

    Returns:
        The result, which is `out` if that is given.

    Examples:
        >>> x, w = torch.ones(2, 3, 4), torch.ones(4, 5, requires_grad=True)
        >>> y = tt.einsum("bij,jk->kib", x, w)
        >>> tuple(y.shape)
        (5, 3, 2)
        >>> y.sum().backward()
        >>> w.grad[0].tolist()
        [6.0, 6.0, 6.0, 6.0, 6.0]
    """
    is_usual = optimize is True and conj is None and memory_limit is None
    if is_usual and len(operands) > 2 and type(operands[0]) is str and not is_autocasting():
        operator = Einsum(Contraction(operands[0], None, dtype, casting, order, None, None))
        return compute(operator, operands[1:], out, alpha, beta)
    contraction, tensors = contraction_of(
        operands, dtype, casting, order, optimize, conj, memory_limit
    )
    return compute(Einsum(contraction), autocast_for(contraction, tensors, out), out, alpha, beta)


def contraction_of(
    arguments: Sequence[Any],
    dtype: Any = None,
    casting: Any = "safe",
    order: Any = "K",
    optimize: Any = True,
    conj: Any = None,
    memory_limit: Any = None,
) -> tuple[Contraction, Sequence[Any]]:
    """Einsum's arguments, as a contraction and its operands."""
    subscripts, operands = _subscripts.split_arguments(arguments)
    if len(operands) == 1 and isinstance(operands[0], (list, tuple)):  # as torch.einsum allows
        operands = operands[0]
    if not operands:
        raise ValueError("einsum needs at least one operand")
    is_default = optimize is True and memory_limit is None
    strategy = None if is_default else _path.strategy(optimize, memory_limit)
    flags = _options.conj_flags(conj, len(operands))
    return Contraction(subscripts, flags, dtype, casting, order, strategy, None), operands


def autocast_for(
    contraction: Contraction, operands: Sequence[Any], out: Tensor | None
) -> Sequence[Any]:
    """Autocast does not apply where the caller has fixed the result's type."""
    if is_autocasting() and out is None and contraction.dtype is None:
        return [autocast(operand) for operand in operands]
    return operands
