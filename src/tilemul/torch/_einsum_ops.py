"""The einsum operators. The gradient of an einsum is another einsum."""

# Annotations are not postponed here: PyTorch 2.6 cannot read an operator's from strings.

from typing import Any, Sequence  # noqa: UP035 (nor does it know the other Sequence)

import torch
from torch import Tensor
from torch.library import custom_op
from torch.types import Number

from tilemul.torch._backend import backend_for
from tilemul.torch._checks import check_out
from tilemul.torch._contraction import Contraction, contraction, spell


def _result(*arguments: Any) -> Tensor:
    return contraction(*arguments[:5]).new_result()


@custom_op("tilemul::einsum", mutates_args=())
def einsum(
    subscripts: str,
    operands: Sequence[Tensor],
    conj: Sequence[bool],
    dtype: torch.dtype,
    route: str,
    alpha: Number,
) -> Tensor:
    """A contraction into a new, contiguous tensor."""
    call = contraction(subscripts, operands, conj, dtype, route)
    out = call.new_result()
    check_out(out, call.shape, alpha, 0)
    backend_for(out.device).einsum(call, out, alpha, 0)
    return out


def _checked(*arguments: Any) -> Contraction:
    call = contraction(*arguments[:5])
    out, alpha, beta = arguments[5:]
    check_out(out, call.shape, alpha, beta)
    return call


@custom_op("tilemul::einsum_out", mutates_args=("out",))
def einsum_out(
    subscripts: str,
    operands: Sequence[Tensor],
    conj: Sequence[bool],
    dtype: torch.dtype,
    route: str,
    out: Tensor,
    alpha: Number,
    beta: Number,
) -> None:
    call = _checked(subscripts, operands, conj, dtype, route, out, alpha, beta)
    backend_for(out.device).einsum(call, out, alpha, beta)


def _keep(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.subscripts, operands, ctx.conj, ctx.dtype, _, ctx.alpha = inputs
    ctx.wanted = [operand.requires_grad for operand in operands]
    ctx.save_for_backward(*operands)


def _gradient(call: Contraction, position: int, grad: Tensor, alpha: complex) -> Tensor:
    inputs, output, _ = call.equation
    operand, labels = call.operands[position], inputs[position]
    others = [i for i in range(len(call.operands)) if i != position]
    terms = [output, *(inputs[i] for i in others)]
    # A label that the operand broadcasts is summed; one that only it has is filled in below.
    sizes = {label: size for label, size in zip(labels, operand.shape, strict=True) if size != 1}
    kept = [label for label in sizes if any(label in term for term in terms)]
    flipped = call.conj[position]
    result: Tensor = einsum(
        spell(terms, kept),
        [grad, *(call.operands[i] for i in others)],
        [flipped, *(call.conj[i] == flipped for i in others)],
        call.dtype,
        "",
        alpha if flipped else alpha.conjugate(),
    )
    result = (result if operand.is_complex() else torch.real(result)).to(operand.dtype)
    found = dict(zip(kept, result.shape, strict=True))
    result = result.view([found.get(label, 1) for label in sizes]).expand(list(sizes.values()))
    if len(sizes) == sum(size != 1 for size in operand.shape):
        return result.view(operand.shape)
    # A repeated label reads a diagonal, so only that has a gradient.
    spread = result.new_zeros(operand.shape)
    strides = [
        sum(step for other, step in zip(labels, spread.stride(), strict=True) if other == label)
        for label in sizes
    ]
    return spread.as_strided_scatter(result, result.shape, strides)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    call = contraction(ctx.subscripts, ctx.saved_tensors, ctx.conj, ctx.dtype, "")
    grads = [
        _gradient(call, position, grad, ctx.alpha) if wanted else None
        for position, wanted in enumerate(ctx.wanted)
    ]
    return None, grads, None, None, None, None


einsum.register_fake(_result)
einsum.register_autograd(_backward, setup_context=_keep)


@einsum_out.register_fake
def _check_only(*arguments: Any) -> None:
    _checked(*arguments)
