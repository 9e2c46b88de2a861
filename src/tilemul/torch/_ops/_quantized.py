"""The linear operator for quantized weights: integers, and a scale for each block of them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilemul._native import fast_constructor
from tilemul._ops._calls import CACHE, Runner
from tilemul._rules import _labels
from tilemul.torch import _checks
from tilemul.torch._backends._selection import backend_for, is_for_gpu
from tilemul.torch._dispatch import Call, Saved, Tensors, compute, define, record
from tilemul.torch._library import one_by_one
from tilemul.torch._ops import _packing
from tilemul.torch._ops._activations import (
    ACTIVATIONS,
    activated_tangent,
    record_activated,
    unfused,
)
from tilemul.torch._ops._derivatives import product_rule, sum_of

TYPES = torch.float32, torch.bfloat16, torch.float16  # of the input and the bias

_INPUT_BITS = 8, 15, 32


def is_vocabulary(outputs: int, inputs: int) -> bool:
    return outputs >= 8000 and outputs >= 7 * inputs


def default_input_bits(outputs: int, inputs: int) -> int:
    """Rounding inputs to 8 bits adds about as much error as int8 weights have. A small layer gains
    little speed by it, and a vocabulary's logits suffer: GPT-2's would move four times as far."""
    return 15 if is_vocabulary(outputs, inputs) or outputs < 128 or inputs < 128 else 8


@fast_constructor
class QuantizedLinear(NamedTuple):
    """Its tensors are x, the values, the scales and any bias. The weight has no derivatives."""

    format: str
    shape: tuple[int, ...]  # of the weight: (outputs, inputs)
    activation: str | None
    input_bits: int  # to which the CPU may round x; 32 keeps it exact
    is_transposed: bool = False  # x @ weight, as in the gradient, and not x @ weight.T
    keeps_input: bool = False

    def checked_shape(
        self, x: Tensor, values: Tensor, scales: Tensor, bias: Tensor | None = None
    ) -> tuple[int, ...]:
        """Of the result."""
        for name, value, allowed in (
            ("format", self.format, tuple(_packing.BITS)),
            ("activation", self.activation, (None, *_labels.ACTIVATIONS)),
            ("input_bits", self.input_bits, _INPUT_BITS),
        ):
            if value not in allowed:
                raise ValueError(f"{name} must be one of {allowed}, not {value!r}")
        if _checks.common_dtype({"the input": x, "bias": bias}) not in TYPES:
            raise TypeError(f"{self.format} weights take floating-point inputs, not {x.dtype}")
        if len(self.shape) != 2:
            raise ValueError(f"the weight's shape must have two sizes, not {self.shape}")
        if not (_packing.is_packed(values) or (values.dtype, self.format) == (torch.int8, "int8")):
            raise TypeError(f"values must be packed or int8, not {values.dtype} for {self.format}")
        if scales.dtype != torch.bfloat16:
            raise TypeError(f"the scales must be bfloat16, not {scales.dtype}")
        shapes: Sequence[Any] = self.shape, _packing.scales_shape(self.shape)
        if _packing.is_packed(values):
            shapes = _packing.packed_shapes(self.format, self.shape)
        summed, made = self.shape if self.is_transposed else self.shape[::-1]
        if x.shape[-1:] != (summed,):
            raise ValueError(f"the input has shape {tuple(x.shape)}, but needs {summed} features")
        for name, tensor, shape in (
            ("the values", values, shapes[0]),
            ("the scales", scales, shapes[1]),
            ("the bias", bias, (made,)),
        ):
            if tensor is not None and tensor.shape != shape:
                raise ValueError(f"{name} must have shape {shape}, not {tuple(tensor.shape)}")
        return (*x.shape[:-1], made)

    def affine(self) -> QuantizedLinear:
        return QuantizedLinear(self.format, self.shape, None, self.input_bits, self.is_transposed)

    def transposed(self) -> QuantizedLinear:
        format, shape, _, input_bits, is_transposed, _ = self
        return QuantizedLinear(format, shape, None, input_bits, not is_transposed)

    def keeping_input(self) -> QuantizedLinear:
        return self._replace(keeps_input=True)

    def plan(self, out: None, *operands: Tensor) -> Runner:
        tensors = operands[: len(operands) - self.keeps_input]
        _check_tensors(tensors)
        shape = self.checked_shape(*tensors)
        if 0 in shape or 0 in tensors[0].shape:
            return functools.partial(self.without_product, shape)
        backend = backend_for(tensors[0].device)
        if _packing.is_packed(tensors[1]) == is_for_gpu(tensors[0].device):
            return self.with_other_order
        return backend.quantized_linear(None, *operands, spec=self, shape=shape)

    def with_other_order(self, *arguments: Any) -> Any:
        """The CPU's kernels read packed weights, and the GPU's plain int8."""
        _out, _alpha, _beta, x, values, scales, *others = arguments
        if not _packing.is_packed(values):
            weight = _packing.pack(self.format, values, scales)
            return CACHE.tensors(None, 1, 0, self, x, *weight, *others)
        weight = _packing.unpack(self.format, values, scales, self.shape)
        return CACHE.tensors(None, 1, 0, self._replace(format="int8"), x, *weight, *others)

    def without_product(self, shape: Sequence[int], *arguments: Any) -> Tensor:
        """Runs a call whose input or result is empty."""
        _out, _alpha, _beta, x, _values, _scales, *others = arguments
        inputs: Tensor = sum(others[: len(others) - self.keeps_input], x.new_zeros(shape))
        if self.keeps_input:
            others[-1].copy_(inputs)
        return ACTIVATIONS[self.activation](inputs)

    def dispatch(self, call: Call) -> Tensor:
        _check_tensors(call.tensors)
        return _quantized_linear(*(*call.tensors, None)[:4], *self[:5])

    def new_result(self, tensors: Tensors) -> Tensor:
        result: Tensor = tensors[0].new_empty(self.checked_shape(*tensors))
        return result

    def flops(self, tensors: Tensors) -> int:
        return 2 * int(math.prod(tensors[0].shape[:-1]) * math.prod(self.shape))

    def record(self, tensors: Tensors) -> Any:
        if self.activation is None:
            return record(self, tensors)
        shape = *tensors[0].shape[:-1], self.shape[self.is_transposed]
        return record_activated(self, tensors, tensors[0].new_empty(shape))

    def saved_for(self, wanted: Sequence[bool], tensors: Tensors) -> Tensors:
        return tensors[1:3]

    def gradients(self, saved: Saved, grad: Tensor) -> Tensors:
        assert self.activation is None, "an activation has a node of its own"
        d_x = compute(self.transposed(), (grad, *saved.tensors)) if saved.wanted[0] else None
        d_bias = [grad.sum_to_size(grad.shape[-1]) if wants else None for wants in saved.wanted[3:]]
        return d_x, None, None, *d_bias

    def tangent(self, call: Call, tangents: Tensors) -> Tensor | None:
        of_x = product_rule(self.affine(), call.tensors[:3], tangents[:1])
        return activated_tangent(self, call.tensors, sum_of([of_x, *tangents[3:]]))


def _check_tensors(tensors: Tensors) -> None:
    names = "the input", "the weight", "the scales", "bias"
    _checks.check_tensors({names[i]: tensor for i, tensor in enumerate(tensors)})


def _call(operator: QuantizedLinear, *tensors: Tensor | None) -> Call:
    return Call(operator, tensors[:3] if tensors[3] is None else tensors, None, 1, 0)


def _batched(operator: Any, size: int, dims: Any, x: Tensor, *others: Any) -> Any:
    if any(dim is not None for dim in dims[1:]):
        return one_by_one(operator, size, dims, x, *others)
    return operator(x.movedim(dims[0], 0), *others)


_TENSORS = "Tensor x, Tensor values, Tensor scales, Tensor? bias"


@define(
    f"quantized_linear({_TENSORS}, str format, int[] shape, str? activation, int input_bits, "
    "bool transposed) -> Tensor",
    batched=_batched,
    decomposed=unfused,
)
def _quantized_linear(
    x: Tensor, values: Tensor, scales: Tensor, bias: Tensor | None, *options: Any
) -> Call:
    format, shape, *others = options
    return _call(QuantizedLinear(format, tuple(shape), *others), x, values, scales, bias)


# Programs that version 0.2.0 exported name this one.
@define(f"int8_linear({_TENSORS}, bool transposed) -> Tensor", batched=_batched)
def _int8_linear(
    x: Tensor, values: Tensor, scales: Tensor, bias: Tensor | None, transposed: bool
) -> Call:
    shape = tuple(values.shape)
    operator = QuantizedLinear("int8", shape, None, default_input_bits(*shape), transposed)
    return _call(operator, x, values, scales, bias)
