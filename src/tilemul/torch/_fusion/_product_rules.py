"""The rules of products and attention, PyTorch's and our own."""

from __future__ import annotations

import math
import re
from typing import Any

import torch

from tilemul import _native
from tilemul._rules._labels import AxisLabels, linear_labels, matmul_labels
from tilemul.torch._fusion._graph import FLOATS, Product, copied, graph
from tilemul.torch._fusion._operators import rule
from tilemul.torch._fusion._row_rules import elementwise
from tilemul.torch._fusion._script import refuse
from tilemul.torch._fusion._sizes import Extent, Size, all_same, same
from tilemul.torch._fusion._tensors import TracedTensor, view_of
from tilemul.torch._fusion._view_rules import reshaped
from tilemul.torch._fusion._views import Extents, View, broadcast_shape, memory_order, need
from tilemul.torch._ops._quantized import QuantizedLinear, scales_shape
from tilemul.torch._weights import _amx


def _product(shape: Extents, labels: AxisLabels, operands: list[View], is_layer: bool) -> View:
    dtype = operands[0].dtype
    need(dtype in FLOATS and all(view.dtype is dtype for view in operands))
    if dtype in _amx.TYPES and math.prod(shape[:-1]) > _amx.MOST_ROWS:
        refuse("PyTorch multiplies this type faster, with AMX")
    options = {"labels": labels, "activation": None}
    return graph().add(Product(graph().new(shape, dtype), "gemm", operands, options, is_layer))


def _linear(x: View, weight: View, bias: View | None) -> View:
    need(x.rank and weight.rank == 2 and x.shape[-1] == weight.shape[1])
    need(bias is None or (bias.rank == 1 and bias.shape[0] == weight.shape[0]))
    labels = linear_labels(x.rank, 2, int(bias is not None))
    operands = [x, weight] if bias is None else [x, weight, bias]
    return _product((*x.shape[:-1], weight.shape[0]), labels, operands, is_layer=True)


@rule("linear")
def linear(input: Any, weight: Any, bias: Any = None) -> View:
    return _linear(view_of(input), view_of(weight), None if bias is None else view_of(bias))


def quantized_linear(operator: QuantizedLinear, input: Any, *weights: Any) -> View:
    need(all(type(each) is TracedTensor for each in weights) and not operator.is_transposed)
    x, (values, scales, *bias) = view_of(input), [each.as_weight() for each in weights]
    need(x.rank and x.dtype in FLOATS and values.rank == 2 and x.shape[-1] == values.shape[1])
    need(values.dtype is torch.int8 and scales.dtype is torch.bfloat16)
    need(scales.shape == scales_shape(values.shape))  # type: ignore[arg-type]
    need(all(each.dtype is x.dtype and each.shape == values.shape[:1] for each in bias))
    need(all(each.is_contiguous() for each in (values, scales, *bias)))
    rows = reshaped(x, (math.prod(x.shape[:-1]), x.shape[-1]))
    rows = rows if rows.strides[1] == 1 else copied(rows)
    out = graph().new((*x.shape[:-1], values.shape[0]), x.dtype)
    options = {
        "format": operator.format,
        "bits": operator.input_bits,
        "activation": operator.activation,
    }
    return graph().add(Product(out, "quantized", [rows, values, scales, *bias], options, True))


@rule("matmul __matmul__")
def _matmul(input: Any, other: Any) -> View:
    a, b = view_of(input), view_of(other)
    need(a.rank >= 2 and b.rank >= 2 and a.shape[-1] == b.shape[-2])
    if b.rank == 2:
        return _linear(a, b.permuted([1, 0]), None)
    stack = broadcast_shape(a.shape[:-2], b.shape[:-2])
    operands = [x.expanded((*stack, *x.shape[-2:])) for x in (a, b)]
    labels = matmul_labels(len(stack) + 2, len(stack) + 2)
    return _product((*stack, a.shape[-2], b.shape[-1]), labels, operands, is_layer=False)


@rule("mm")
def _mm(input: Any, mat2: Any) -> View:
    need(view_of(input).rank == view_of(mat2).rank == 2)
    return _matmul(input, mat2)


@rule("bmm")
def _bmm(input: Any, mat2: Any) -> View:
    need(view_of(input).rank == view_of(mat2).rank == 3)
    need(input.view.shape[0] == mat2.view.shape[0])
    return _matmul(input, mat2)


def _plus(input: Any, product: View, beta: Any, alpha: Any) -> View:
    need(view_of(input).dtype is product.dtype and input.view.expanded(product.shape))
    need(type(alpha) is not TracedTensor and type(beta) is not TracedTensor)
    if beta == 0:  # PyTorch then reads nothing of `input`
        return elementwise(lambda p, a: p * a, TracedTensor.of(product), alpha)
    return elementwise(
        lambda p, x, a, b: p * a + x * b, TracedTensor.of(product), input, alpha, beta
    )


@rule("addmm")
def _addmm(input: Any, mat1: Any, mat2: Any, *, beta: Any = 1, alpha: Any = 1) -> View:
    need(view_of(mat1).rank == view_of(mat2).rank == 2)
    if view_of(input).rank == 1 and beta == 1 and alpha == 1:
        return _linear(mat1.view, mat2.view.permuted([1, 0]), input.view)
    return _plus(input, _mm(mat1, mat2), beta, alpha)


@rule("baddbmm")
def _baddbmm(input: Any, batch1: Any, batch2: Any, *, beta: Any = 1, alpha: Any = 1) -> View:
    return _plus(input, _bmm(batch1, batch2), beta, alpha)


@rule("einsum")
def _einsum(equation: Any, operands: Any) -> View:
    """Of two operands, with an explicit result and no ellipsis, diagonal or lone sum."""
    need(type(equation) is str and type(operands) in (tuple, list) and len(operands) == 2)
    need(match := re.fullmatch("([a-zA-Z]+),([a-zA-Z]+)->([a-zA-Z]+)", equation.replace(" ", "")))
    assert match is not None
    (a, b, out), views = match.groups(), [view_of(x) for x in operands]
    need(all(len(set(each)) == len(each) for each in (a, b, out)))
    need(all((a + b + out).count(label) > 1 for label in a + b + out))
    sizes: dict[str, Extent] = {}
    for labels, view in zip((a, b), views, strict=True):
        need(len(labels) == view.rank)
        need(all(sizes.setdefault(x, n) == n for x, n in zip(labels, view.shape, strict=True)))
    numbered = AxisLabels(*[tuple(map(ord, each)) for each in (a, b, out)])  # type: ignore[arg-type]
    return _product(tuple(sizes[label] for label in out), numbered, views, is_layer=False)


def _before_copying(view: View, may_repeat_heads: bool) -> View:
    """Attention reads any strides, and lets heads share their keys. So it needs no copy that was
    made only to have them contiguous, or one for each head."""
    original, layout = view.buffer.original, view.buffer.layout
    if original is None or not same(original.strides[-1], 1):
        return view
    if view.key() == layout.key():
        return original
    if may_repeat_heads and original.rank == 5 and same(original.strides[2], 0):
        batch, heads, repeats, *rest = original.shape
        merged = layout.reshaped((batch, heads * repeats, *rest))
        if merged is not None and view.key() == merged.key():
            return original.selected(2, 0)
    return view


_HAS_BFLOAT16_INSTRUCTIONS = any("bf" in name for name in _native.dot_products())


@rule("scaled_dot_product_attention")
def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    *,
    scale: Any = None,
    enable_gqa: Any = False,
) -> View:
    q, k, v = view_of(query), view_of(key), view_of(value)
    need(type(dropout_p) is not TracedTensor and dropout_p == 0 and type(is_causal) is bool)
    need(
        q.dtype in FLOATS and q.dtype is k.dtype is v.dtype and q.rank == k.rank == v.rank in (3, 4)
    )
    scale = scale if scale is None else float(int(scale) if type(scale) is Size else scale)
    need(scale is None or 0 < scale < 1e30)
    need(
        q.shape[-1] == k.shape[-1]
        and all(a == b for a, b in zip(k.shape[:-1], v.shape, strict=False))
    )
    need(q.rank == 3 or q.shape[0] == k.shape[0] or k.shape[0] == 1)
    need(
        q.shape[-3] == k.shape[-3]
        or k.shape[-3] == 1
        or (enable_gqa and q.shape[-3] % k.shape[-3] == 0)
    )
    scores, shape = (*q.shape[:-1], k.shape[-2]), (*q.shape[:-1], v.shape[-1])
    order = memory_order(q.shape, [q]) if q.rank == 4 and same(q.strides[-1], 1) else None
    out = graph().new(shape, q.dtype, order)

    shorter = [_before_copying(x, may_repeat_heads=True) for x in (k, v)]
    k, v = shorter if all_same(shorter[0].shape[:-1], shorter[1].shape[:-1]) else (k, v)
    operands = [_before_copying(q, may_repeat_heads=False), k, v]
    if attn_mask is not None:
        need(
            not is_causal
            and view_of(attn_mask).dtype in (torch.bool, q.dtype)
            and attn_mask.view.rank >= 2
        )
        operands.append(attn_mask.view.expanded(scores))
    operands = [x if x.rank == 4 else x.unsqueezed(0) for x in operands]
    batch, _, queries, _ = operands[0].shape
    for i in 1, 2:
        operands[i] = operands[i].expanded((batch, *operands[i].shape[1:]))
        if is_causal:  # PyTorch puts the first query at the first key, and we the last at the last
            need(queries <= operands[i].shape[2])
            operands[i] = operands[i].narrowed(2, 0, queries)
    options = {"causal": is_causal, "scale": scale}
    graph().add(
        Product(out if out.rank == 4 else out.unsqueezed(0), "attention", operands, options)
    )
    return out
