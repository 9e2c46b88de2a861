"""The grouped product with a stack of quantized weights, as a mixture of experts needs it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilemul._native import fast_constructor
from tilemul._ops._calls import CACHE, Runner
from tilemul.torch._dispatch import Call, Saved, Tensors, compute, define
from tilemul.torch._ops._derivatives import product_rule
from tilemul.torch._ops._quantized import QuantizedLinear


@fast_constructor
class QuantizedGrouped(NamedTuple):
    """Its tensors are x, the values, the scales, and the row of x at which each group ends."""

    each: QuantizedLinear

    def plan(self, out: None, *tensors: Tensor) -> Runner:
        self.new_result(tensors)
        return self.run_groups

    def run_groups(self, *arguments: Any) -> Tensor:
        """An expert that gets no rows is never read."""
        x, values, scales, offsets = arguments[3:]
        ends = [0, *offsets.tolist()]
        if ends != sorted(ends) or ends[-1] != len(x):
            raise ValueError(f"the offsets must rise from 0 to the {len(x)} rows, not {ends[1:]}")
        results = [
            CACHE.tensors(None, 1, 0, self.each, x[start:end], values[group], scales[group])
            for group, (start, end) in enumerate(itertools.pairwise(ends))
            if start < end
        ]
        return torch.cat(results) if results else self.new_result(arguments[3:])

    def dispatch(self, call: Call) -> Tensor:
        each = self.each
        options = each.format, each.shape, each.input_bits, each.is_transposed
        return _quantized_grouped(*call.tensors, *options)

    def new_result(self, tensors: Tensors) -> Tensor:
        x, values, scales, offsets = tensors
        if x.ndim != 2 or not offsets.shape == values.shape[:1] == scales.shape[:1]:
            raise ValueError("the input must be a matrix, and each weight needs one offset")
        return self.each.new_result((x, values[0], scales[0]))

    def flops(self, tensors: Tensors) -> int:
        return self.each.flops(tensors)

    def saved_for(self, wanted: Sequence[bool], tensors: Tensors) -> Tensors:
        return tensors[1:]

    def gradients(self, saved: Saved, grad: Tensor) -> Tensors:
        transposed = QuantizedGrouped(self.each.transposed())
        return compute(transposed, (grad, *saved.tensors)), None, None, None

    def tangent(self, call: Call, tangents: Tensors) -> Tensor | None:
        return product_rule(self, call.tensors, tangents[:1])


@define(
    "quantized_grouped(Tensor x, Tensor values, Tensor scales, Tensor offsets, str format, "
    "int[] shape, int input_bits, bool transposed) -> Tensor"
)
def _quantized_grouped(*arguments: Any) -> Call:
    format, shape, *options = arguments[4:]
    each = QuantizedLinear(format, tuple(shape), None, *options)
    return Call(QuantizedGrouped(each), arguments[:4], None, 1, 0)
