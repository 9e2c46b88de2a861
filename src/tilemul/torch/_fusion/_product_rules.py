"""The rules of matrix products, PyTorch's and our own."""

from __future__ import annotations

import functools
import math
import re
from typing import Any

import torch

from tilemul._rules._labels import AxisLabels, linear_labels, matmul_labels
from tilemul.torch._fusion._formulas import elementwise, number
from tilemul.torch._fusion._graph import FLOATS, Product, copied, graph
from tilemul.torch._fusion._operators import rule
from tilemul.torch._fusion._script import refuse
from tilemul.torch._fusion._sizes import Extent
from tilemul.torch._fusion._tensors import TracedTensor, view_of
from tilemul.torch._fusion._view_rules import reshaped
from tilemul.torch._fusion._views import (
    Extents,
    UnsupportedError,
    View,
    broadcast_shape,
    need,
)
from tilemul.torch._ops._packing import packed_shapes
from tilemul.torch._ops._quantized import QuantizedLinear
from tilemul.torch._weights import _amx


def _product(
    shape: Extents,
    labels: AxisLabels,
    operands: list[View],
    is_layer: bool,
    order: list[int] | None = None,
) -> View:
    dtype = operands[0].dtype
    need(dtype in FLOATS and all(view.dtype is dtype for view in operands))
    if dtype in _amx.TYPES and math.prod(shape[:-1]) > _amx.MOST_ROWS:
        refuse("PyTorch multiplies this type faster, with AMX")
    options = {"labels": labels, "activation": None}
    return graph().add(
        Product(graph().new(shape, dtype, order), "gemm", operands, options, is_layer)
    )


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
    need(x.rank and x.dtype in FLOATS and x.shape[-1] == operator.shape[1])
    need(values.dtype is torch.uint8 and scales.dtype is torch.bfloat16)
    need((values.shape, scales.shape) == packed_shapes(operator.format, operator.shape))
    need(all(each.dtype is x.dtype and each.shape == operator.shape[:1] for each in bias))
    need(all(each.is_contiguous() for each in (values, scales, *bias)))
    rows = reshaped(x, (math.prod(x.shape[:-1]), x.shape[-1]))
    rows = rows if rows.strides[1] == 1 else copied(rows)
    out = graph().new((*x.shape[:-1], operator.shape[0]), x.dtype)
    options = {
        "format": operator.format,
        "shape": operator.shape,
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
    # PyTorch does not read what a factor of 0 multiplies, and may scale each term of a sum.
    need(type(beta) is not TracedTensor and 0 < abs(float(number(alpha))) < math.inf)
    sums = TracedTensor.of(product)
    if beta == 0:
        return elementwise(lambda p, a: p * a, sums, alpha)
    operands = sums, input, alpha, beta
    return elementwise(lambda p, x, a, b: p * a + x * b, *operands, is_contiguous=True)


@rule("addmm")
def _addmm(input: Any, mat1: Any, mat2: Any, *, beta: Any = 1, alpha: Any = 1) -> View:
    need(view_of(mat1).rank == view_of(mat2).rank == 2)
    if view_of(input).rank == 1 and beta == 1 and alpha == 1:
        return _linear(mat1.view, mat2.view.permuted([1, 0]), input.view)
    return _plus(input, _mm(mat1, mat2), beta, alpha)


@rule("baddbmm")
def _baddbmm(input: Any, batch1: Any, batch2: Any, *, beta: Any = 1, alpha: Any = 1) -> View:
    return _plus(input, _bmm(batch1, batch2), beta, alpha)


@functools.cache
def _einsum_order(a: str, b: str, out: str, ones: frozenset[str]) -> list[int]:
    """The axes of PyTorch's result, outermost first. These labels have size 1."""
    shapes = [[1 if label in ones else 2 for label in labels] for labels in (a, b)]
    operands = [torch.zeros(shape, dtype=torch.float32, device="cpu") for shape in shapes]
    strides = torch.einsum(f"{a},{b}->{out}", operands).stride()
    return sorted(range(len(out)), key=lambda axis: -strides[axis])


@rule("einsum")
def _einsum(equation: Any, operands: Any) -> View:
    """Of two operands, with an explicit result and no ellipsis, diagonal or lone sum."""
    need(type(equation) is str and type(operands) in (tuple, list) and len(operands) == 2)
    match = re.fullmatch("([a-zA-Z]+),([a-zA-Z]+)->([a-zA-Z]+)", equation.replace(" ", ""))
    if match is None:
        raise UnsupportedError
    (a, b, out), views = match.groups(), [view_of(x) for x in operands]
    need(all(len(set(each)) == len(each) for each in (a, b, out)))
    need(all((a + b + out).count(label) > 1 for label in a + b + out))
    sizes: dict[str, Extent] = {}
    for labels, view in zip((a, b), views, strict=True):
        need(len(labels) == view.rank)
        need(all(sizes.setdefault(x, n) == n for x, n in zip(labels, view.shape, strict=True)))

    # With nothing to sum, PyTorch multiplies elementwise, and its result has other strides.
    need(math.prod(size for label, size in sizes.items() if label not in out) > 1)
    # If the result has an axis of b before one of a, it may swap the two, depending on the sizes.
    sides = [label in b for label in out if (label in a) != (label in b)]
    ones = [] if sides == sorted(sides) else [label for label in out if sizes[label] == 1]
    order = _einsum_order(a, b, out, frozenset(ones))
    numbered = AxisLabels(*map(_numbered, (a, b, out)))
    return _product(tuple(sizes[label] for label in out), numbered, views, False, order)


def _numbered(labels: str) -> Any:
    return tuple(map(ord, labels))
