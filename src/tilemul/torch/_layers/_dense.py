"""Dense layers that run on tilemul. A layer's class is replaced, so all that it holds stays."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import is_scripting  # type: ignore[attr-defined]

from tilemul.torch._transformers import _callers, _experts, _stubs
from tilemul.torch._weights import _amx, _convolving, _formats, _stand_ins
from tilemul.torch._weights._float import FloatWeight, are_plain_cpu_floats
from tilemul.torch._weights._quantized import QuantizedWeight

_WEIGHT = "_tilemul_weight"
CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d


class Accelerated(nn.Module):
    """The first base of a class that is derived from the layer's own: see `accelerated_class`.

    Its weight object computes the product. If that is a `FloatWeight`, which the class provides,
    the layer is in all else as it was. A `QuantizedWeight` takes the place of the parameter.
    """

    _tilemul_weight: Any = FloatWeight(is_transposed=False)

    def __getattr__(self, name: str) -> Any:
        if name == "weight" and quantized_weight(self):
            return _stand_ins.for_quantized(self)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight" or not (weight := quantized_weight(self)):
            return super().__setattr__(name, value)
        # transformers ties weights again that are tied already, which changes nothing.
        other = getattr(value, "layer", None)
        theirs = quantized_weight(other)
        if not theirs or theirs.tensors(other)[0] is not weight.tensors(self)[0]:
            raise RuntimeError(_stand_ins.CANNOT_WRITE)

    def extra_repr(self) -> str:
        weight = quantized_weight(self)
        ours = f"on tilemul in {weight.format}" if weight else "on tilemul"
        return ", ".join(filter(None, [super().extra_repr(), ours]))

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        """To ask this of a quantized layer itself is to ask for a weight that trains."""
        if requires_grad and quantized_weight(self):
            dequantize_layers(self)
            return self.requires_grad_()  # its class may have changed
        return super().requires_grad_(requires_grad)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Its class is made as the program runs, so a pickle names the plain one."""
        state: Any = super().__reduce_ex__(2)[2]
        if weight := quantized_weight(self):
            state = state | {_WEIGHT: weight.pickled()}
        return _accelerated_layer, (plain_class(type(self)),), state

    def __setstate__(self, state: Any) -> None:
        weight = None
        if isinstance(state, dict):  # a subclass may pickle anything
            weight = _formats.take_weight(state, _WEIGHT, self._tilemul_weight.is_transposed)
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if weight:
            self._tilemul_weight = weight
        # PEFT copies the modules that it trains whole, such as a classifier's head, and then makes
        # their parameters trainable. The holder of a tied weight has been copied, and converted.
        if weight and _callers.is_peft_copying_to_train():
            _make_float(self, weight.holder.weight if weight.holder else _float_parameter(self))

    def _apply(self, fn: Callable[[Tensor], Tensor], *more: Any, **named: Any) -> Any:
        """A cast changes only the type that a quantized weight reads as."""
        if not (weight := quantized_weight(self)):
            return super()._apply(fn, *more, **named)  # type: ignore[no-untyped-call]

        def unless_it_casts_ours(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            is_ours = any(tensor is self._buffers.get(name) for name in weight.buffer_names())
            return tensor.to(result.device) if is_ours and result.dtype != tensor.dtype else result

        weight.dtype = fn(weight.tensors(self)[0].new_empty(0, dtype=weight.dtype)).dtype
        return super()._apply(unless_it_casts_ours, *more, **named)  # type: ignore[no-untyped-call]

    def _save_to_state_dict(self, state: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        if (weight := quantized_weight(self)) and weight.holder is None:
            _stubs.save(weight.format, weight.shape, state, prefix)

    def _load_from_state_dict(self, state: Any, prefix: str, *args: Any) -> None:
        if weight := quantized_weight(self):
            _stubs.discard(state, prefix)
            problem = weight.problem_with_state(state, prefix, weight.shape)
            if prefix + "weight" in state:
                problem = "the state has a plain one; load it, then accelerate"
            if problem:
                *_, errors = args
                errors.append(f"cannot load {prefix}weight, which is {weight.format}: {problem}")
                return
        super()._load_from_state_dict(state, prefix, *args)


class _Linear(Accelerated):
    def forward(self, input: Tensor) -> Tensor:
        if not is_scripting():  # TorchScript skips this branch, and so compiles PyTorch's product
            named = self._parameters  # `self.bias` takes as long as a small product
            bias = named["bias"] if "bias" in named else self.bias  # noqa: SIM401
            result: Tensor | None = self._tilemul_weight.linear(self, input, bias)
            if result is not None:
                return result
        return nn.functional.linear(input, self.weight, self.bias)


class _Conv1D(Accelerated):
    _tilemul_weight = FloatWeight(is_transposed=True)

    def forward(self, x: Tensor) -> Any:
        named = self._parameters
        bias = named["bias"] if "bias" in named else self.bias  # noqa: SIM401
        result = self._tilemul_weight.linear(self, x, bias)
        return super().forward(x) if result is None else result


class _Convolution(Accelerated):
    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if not is_scripting():
            result = _convolving.convolve(self, input, weight, bias)
            if result is not None:
                return result
        return self._conv_forward(input, weight, bias)  # type: ignore[no-any-return]


class _Embedding(Accelerated):
    """Only for one that is tied to a quantized layer."""

    def forward(self, input: Tensor, *more: Any, **named: Any) -> Any:
        if self._plain is nn.Embedding:
            return self._tilemul_weight.rows(self, input)
        return super().forward(input, *more, **named)


class _Experts(Accelerated):
    def forward(self, *arguments: Any, **named: Any) -> Any:
        is_usual = len(arguments) == 3 and not getattr(self, "_is_expert_parallel", False)
        weight = weight_of(self)
        if is_usual and not named and are_plain_cpu_floats(arguments[0], weight):
            share = arguments[1].shape[-1] / len(weight)  # of the tokens, that each expert gets
            if not (_amx.TYPES and _amx.is_faster(arguments[0], share)):
                return _experts.mix(self, *arguments)
        return super().forward(*arguments, **named)


@functools.cache
def accelerated_class(plain: Any) -> type[nn.Module]:
    """It has the plain one's name, by which libraries choose and initialise layers."""
    ours: type[Accelerated]
    if issubclass(plain, (nn.Linear, nn.Embedding)):
        ours = _Linear if issubclass(plain, nn.Linear) else _Embedding
    elif issubclass(plain, CONVOLUTIONS):
        ours = _Convolution
    else:
        ours = _Experts if _experts.are_stacked_experts(plain) else _Conv1D
    return type(plain.__name__, (ours, plain), {"__module__": "tilemul.torch", "_plain": plain})


def plain_class(kind: type[nn.Module]) -> type[nn.Module]:
    if not issubclass(kind, Accelerated):
        return kind
    if "_plain" in vars(kind):
        return kind.__bases__[1]
    # A parametrization has derived a class for this one layer.
    return type(kind.__name__, tuple(map(plain_class, kind.__bases__)), dict(vars(kind)))


def _accelerated_layer(plain: Any) -> nn.Module:
    keep_freed_memory()
    return object.__new__(accelerated_class(plain))


_accelerated_layer.__module__ = "tilemul.torch"  # pickles name it


@functools.cache
def keep_freed_memory() -> None:
    """Otherwise each large activation gets fresh pages, which cost a tenth of a model's time.

    Once glibc has freed a block of nearly 32 MB, it keeps up to twice that for later ones.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


def base_of(layer: nn.Module) -> type[nn.Module] | None:
    """`nn.Linear`, or Hugging Face's `Conv1D` or class of stacked experts, if the layer is one."""
    if _experts.are_stacked_experts(plain := plain_class(type(layer))):
        return plain
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
    return next((base for base in (nn.Linear, conv1d) if base and isinstance(layer, base)), None)


def is_transposed(module: nn.Module) -> bool:
    """Whether its weight is (inputs, outputs), as a `Conv1D`'s is."""
    return not isinstance(module, (nn.Linear, nn.Embedding))


def matrix_of(layer: Any) -> Tensor:
    """Its weight, as (outputs, inputs)."""
    weight: Tensor = layer.weight.T if is_transposed(layer) else layer.weight
    return weight


def weight_of(layer: nn.Module) -> Any:
    return _experts.first_weight(layer) if isinstance(layer, _Experts) else layer.weight


def quantized_weight(layer: Any) -> QuantizedWeight | None:
    weight = layer._tilemul_weight if isinstance(layer, Accelerated) else None
    return weight if isinstance(weight, QuantizedWeight) else None


def quantize_layers(
    sharers: Sequence[Any],
    kind: type[QuantizedWeight],
    shape: tuple[int, int],
    input_bits: int,
    values: Tensor,
    scales: Tensor,
) -> None:
    """`sharers` are all modules that have one weight, in the model's order."""
    first = sharers[0]
    for module in sharers:
        parameter = module._parameters.pop("weight")
        module.__class__ = accelerated_class(plain_class(type(module)))  # type: ignore[arg-type]
        module._tilemul_weight = kind(
            shape,
            is_transposed(module),
            parameter.dtype,
            parameter.requires_grad,
            input_bits,
            holder=None if module is first else first,
            sharers=len(sharers),
        )
    first._tilemul_weight.register(first, values, scales)


def dequantize_layers(model: nn.Module) -> None:
    """Gives its quantized layers floating-point weights again, tied as they were."""
    by_holder: dict[Any, list[nn.Module]] = {}
    for module in model.modules():
        if weight := quantized_weight(module):
            by_holder.setdefault(weight.holder or module, []).append(module)
    for holder, layers in by_holder.items():
        if holder in layers and len(layers) < holder._tilemul_weight.sharers:
            raise ValueError(
                "a layer outside this module shares its quantized weight: densify the whole model"
            )
    for holder, layers in by_holder.items():
        holder._tilemul_weight.sharers -= len(layers)
        parameter = _float_parameter(holder)
        for layer in layers:
            _make_float(layer, parameter)


def _float_parameter(layer: Any) -> nn.Parameter:
    weight = layer._tilemul_weight
    with torch.inference_mode(False):
        return nn.Parameter(weight.to_float(layer), weight.was_trainable)


def _make_float(layer: Any, parameter: nn.Parameter) -> None:
    ours = vars(layer).pop(_WEIGHT).buffer_names()
    layer._buffers = {name: x for name, x in layer._buffers.items() if name not in ours}
    layer._parameters = {"weight": parameter, **layer._parameters}
    if isinstance(layer, nn.Embedding):
        layer.__class__ = plain_class(type(layer))  # type: ignore[assignment]
