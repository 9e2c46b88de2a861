"""The block-sparse operators. Their gradients are the same two products again."""

# Annotations are not postponed here: PyTorch 2.6 cannot read an operator's from strings.

from typing import Any, Sequence  # noqa: UP035 (nor does it know the other Sequence)

import torch
from torch import Tensor
from torch.library import custom_op
from torch.types import Number

from tilemul.torch._backend import backend_for
from tilemul.torch._checks import real_dtype
from tilemul.torch._index import pattern_of, without_overhang


def _applied(
    x: Tensor,
    values: Tensor,
    index: Tensor,
    shape: Sequence[int],
    axis: int,
    transpose: bool,
    *_: Any,
) -> Tensor:
    features = shape[0] if transpose else shape[1]
    return x.new_empty((*x.shape[:axis], features, *x.shape[axis + 1 :]))


@custom_op("tilemul::sparse_matmul", mutates_args=())
def apply(
    x: Tensor,
    values: Tensor,
    index: Tensor,
    shape: Sequence[int],
    axis: int,
    transpose: bool,
    gate: Tensor | None,
    probe: Tensor | None,
) -> Tensor:
    """The product along `axis`, which is not negative.

    `probe` is not read. Its "gradient" is the block scores of the weight's gradient, so autograd
    accumulates them with no hooks, in compiled graphs too.
    """
    out = _applied(x, values, index, shape, axis, transpose)
    pattern = pattern_of(index, values.shape[1:], shape)
    backend_for(x.device).apply(x, values, pattern, axis, transpose, gate, out)
    return out


@custom_op("tilemul::sampled_matmul_out", mutates_args=("out",))
def sampled_out(
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    index: Tensor,
    gate: Tensor | None,
    out: Tensor,
    alpha: Number,
    beta: Number,
) -> None:
    _sample(a, b, index, gate, out, alpha, beta)


def _sample(
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    index: Tensor,
    gate: Tensor | None,
    out: Tensor,
    *scales: Any,
) -> None:
    pattern = pattern_of(index, out.shape[1:], (a[0].shape[0], b[0].shape[1]))
    backend_for(out.device).sampled(a, b, pattern, gate, out, *scales)


def _blocks(
    a: Sequence[Tensor], b: Any, index: Tensor, gate: Any, block: Sequence[int], dtype: torch.dtype
) -> Tensor:
    return a[0].new_empty((index.shape[1], *block), dtype=dtype)


@custom_op("tilemul::sampled_matmul", mutates_args=())
def sampled(
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    index: Tensor,
    gate: Tensor | None,
    block: Sequence[int],
    dtype: torch.dtype,
) -> Tensor:
    out = _blocks(a, b, index, gate, block, dtype)
    _sample(a, b, index, gate, out, 1, 0)
    return out


@custom_op("tilemul::block_scores_out", mutates_args=("out",))
def scores_out(
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    block: Sequence[int],
    norm: str,
    out: Tensor,
    alpha: float,
    beta: float,
) -> None:
    backend_for(out.device).block_scores(a, b, block, norm, out, alpha, beta)


def _as_samples(x: Tensor, axis: int) -> Tensor:
    """x as a matrix of (samples, features)."""
    x = x.movedim(axis, -1)
    return x.flatten(0, -2) if x.ndim > 1 else x[None]


def _gate_gradient(product: Tensor, other: Tensor, gate: Tensor) -> Tensor:
    return torch.real((product * other.conj()).sum((1, 2))).to(gate.dtype)


def _summing_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _keep_for_apply(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    # The index is not among the saved tensors: DistributedDataParallel rewrites it, unchanged,
    # at each forward pass, and autograd would then refuse the backward pass of the one before.
    x, values, ctx.index, ctx.shape, ctx.axis, ctx.transpose, gate, probe = inputs
    ctx.grid = None if probe is None else probe.shape
    ctx.save_for_backward(x, values, gate)


def _apply_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, values, gate), index = ctx.saved_tensors, ctx.index
    wants_x, wants_values, *_, wants_gate, wants_scores = ctx.needs_input_grad
    d_x = d_values = d_gate = scores = None
    if wants_x:
        d_x = apply(grad, values.conj(), index, ctx.shape, ctx.axis, not ctx.transpose, gate, None)
    if wants_values or wants_gate or wants_scores:
        sides = _as_samples(x.conj(), ctx.axis), _as_samples(grad, ctx.axis)
        a, b = (sides[1].T, sides[0]) if ctx.transpose else (sides[0].T, sides[1])
        block = list(values.shape[1:])
    if wants_gate:
        # A closed gate has a gradient too, so here no block is skipped.
        product = sampled([a], [b], index, None, block, _summing_dtype(values.dtype))
        d_gate = _gate_gradient(product, without_overhang(values, index, ctx.shape), gate)
        d_values = (product * gate[:, None, None]).to(values.dtype) if wants_values else None
    elif wants_values:
        d_values = sampled([a], [b], index, gate, block, values.dtype)
    if wants_scores:
        scores = grad.new_empty(ctx.grid, dtype=real_dtype(grad.dtype))
        scores_out([a.detach()], [b.detach()], block, "max", scores, 1, 0)
    return d_x, d_values, None, None, None, None, d_gate, scores


def _keep_for_sampled(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    a, b, index, gate, ctx.block, _ = inputs
    ctx.wanted = [t.requires_grad for t in (*a, *b)]
    ctx.wants_gate = gate is not None and gate.requires_grad
    ctx.save_for_backward(index, gate, *a, *b)


def _sampled_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    index, gate, *operands = ctx.saved_tensors
    count = len(operands) // 2
    a, b = operands[:count], operands[count:]
    shape = [a[0].shape[0], b[0].shape[1]]

    def gradient(position: int) -> Tensor:
        of_a = position < count
        other = operands[(position + count) % len(operands)].conj().to(grad.dtype)
        result = apply(other, grad, index, shape, int(of_a), of_a, gate, None).T
        operand = operands[position]
        return (result if operand.is_complex() else torch.real(result)).to(operand.dtype)

    grads = [gradient(i) if wanted else None for i, wanted in enumerate(ctx.wanted)]
    d_gate = None
    if ctx.wants_gate:
        product = sampled(a, b, index, None, ctx.block, _summing_dtype(grad.dtype))
        d_gate = _gate_gradient(product, without_overhang(grad, index, shape), gate)
    return grads[:count], grads[count:], None, d_gate, None, None


apply.register_fake(_applied)
apply.register_autograd(_apply_backward, setup_context=_keep_for_apply)
sampled.register_fake(_blocks)
sampled.register_autograd(_sampled_backward, setup_context=_keep_for_sampled)
