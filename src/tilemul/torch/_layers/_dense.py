"""Dense layers that run on tilemul. A layer's class is replaced, so all that it holds stays."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.jit import is_scripting  # type: ignore[attr-defined]

from tilemul.torch._layers import _quantized_state
from tilemul.torch._library import is_exporting_to_onnx
from tilemul.torch._ops._quantized import TYPES
from tilemul.torch._transformers import _callers, _experts
from tilemul.torch._weights import _amx, _convolving, _state
from tilemul.torch._weights._float import are_plain_cpu_floats, float_linear
from tilemul.torch._weights._quantized import NOT_FOR_TORCHSCRIPT, QuantizedWeight

CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d

_STATE_KEYS = {key for keys in _state.KEYS.values() for key in keys}


class Accelerated(nn.Module):
    """The first base of a class that is derived from the layer's own: see `accelerated_class`.

    But for its product, the layer is as it was. All else here serves quantized weights.
    """

    if TYPE_CHECKING:  # it has all attributes of the layer's own class

        def __getattr__(self, name: str) -> Any: ...

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _STATE_KEYS:  # `functional_call` would go on with the layer's own weight
            raise AttributeError(f"{name} is only a key of the state: use named_parameters()")
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        weight = quantized_weight(self)
        ours = "on tilemul" if weight is None else f"on tilemul in {weight.format}"
        return ", ".join(filter(None, [super().extra_repr(), ours]))

    def __prepare_scriptable__(self) -> nn.Module:
        if quantized_weights(self):
            raise RuntimeError(NOT_FOR_TORCHSCRIPT)
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Its class is made as the program runs, so a pickle names the plain one."""
        return _accelerated_layer, (plain_class(type(self)),), super().__reduce_ex__(2)[2]

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):  # a subclass may pickle anything
            _state.migrate_pickle_of_0_2_0(state, isinstance(self, _Conv1D))
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        # PEFT copies the modules that it trains whole, such as a classifier's head, and may then
        # load trained weights into them.
        if weights := quantized_weights(self):
            watch_for_quantized_weights()
        if weights and _callers.is_peft_copying_to_train():
            for weight in weights.values():
                weight.make_float(weight.role.was_trainable)

    def _apply(self, fn: Callable[[Tensor], Tensor], *more: Any, **named: Any) -> Any:
        """`nn.Module` would cast a quantized weight's floats, and could untie it."""
        weights = quantized_weights(self)
        for name, weight in weights.items():
            weight.become(weight.converted(fn))
            self._parameters[name] = None
        try:
            return super()._apply(fn, *more, **named)  # type: ignore[no-untyped-call]
        finally:
            self._parameters.update(weights)  # type: ignore[arg-type]

    def _save_to_state_dict(self, state: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        for name, weight in quantized_weights(self).items():
            _quantized_state.save(weight, state, prefix, name)

    def _load_from_state_dict(self, state: Any, prefix: str, *args: Any) -> None:
        metadata, _, missing, _, errors = args
        assigns = metadata.get("assign_to_params_buffers", False)
        for name, weight in quantized_weights(self).items():
            _quantized_state.load(weight, state, prefix, name, assigns, missing, errors)
        if isinstance(self, _Linear) and "weight" in self._parameters:
            _quantized_state.dequantize_for(self.weight, state, prefix, errors)
        super()._load_from_state_dict(state, prefix, *args)


def _product(layer: Any, x: Any, is_transposed: bool) -> Any:
    """None leaves it to the layer's own code."""
    named = layer._parameters  # `layer.bias` takes as long as a small product
    weight = named["weight"] if "weight" in named else layer.weight  # noqa: SIM401
    bias = named["bias"] if "bias" in named else layer.bias  # noqa: SIM401
    if not isinstance(weight, QuantizedWeight):
        return float_linear(x, weight, bias, is_transposed)
    return weight.linear(x, bias) if weight.role.is_transposed is is_transposed else None


class _Linear(Accelerated):
    def forward(self, input: Tensor) -> Tensor:
        if not is_scripting():  # TorchScript skips this branch, and so compiles PyTorch's product
            result: Tensor | None = _product(self, input, False)
            if result is not None:
                return result
        return nn.functional.linear(input, self.weight, self.bias)


class _Conv1D(Accelerated):
    def forward(self, x: Tensor) -> Any:
        result = _product(self, x, True)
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


class _Experts(Accelerated):
    def forward(self, *arguments: Any, **named: Any) -> Any:
        is_usual = len(arguments) == 3 and not getattr(self, "_is_expert_parallel", False)
        if is_usual and not named and self._is_ours(*arguments[:2]):
            return _experts.mix(self, *arguments)
        return super().forward(*arguments, **named)

    def _is_ours(self, x: Tensor, chosen: Tensor) -> bool:
        weight = weight_of(self)
        if isinstance(weight, QuantizedWeight):
            return (x.is_cpu or x.is_cuda) and x.dtype in TYPES and not is_exporting_to_onnx()
        share = chosen.shape[-1] / len(weight)  # of the tokens, that each expert gets
        return are_plain_cpu_floats(x, weight) and not (_amx.TYPES and _amx.is_faster(x, share))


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
    """Whether its weights end with (inputs, outputs), as a `Conv1D`'s does."""
    if are_experts(module):
        return bool(module.is_transposed)
    return not isinstance(module, (nn.Linear, nn.Embedding))


def are_experts(module: nn.Module) -> bool:
    return _experts.are_stacked_experts(plain_class(type(module)))


def weight_names(layer: nn.Module) -> tuple[str, ...]:
    return _experts.weight_names(layer) if are_experts(layer) else ("weight",)


def weight_of(layer: Any) -> Any:
    """The first, if it has two."""
    return getattr(layer, weight_names(layer)[0])


def matrix_of(layer: Any, name: str = "weight") -> Tensor:
    """A weight, as (outputs, inputs) or a stack of those."""
    weight: Tensor = getattr(layer, name)
    return weight.mT if is_transposed(layer) else weight


def quantized_weights(layer: nn.Module) -> dict[str, QuantizedWeight]:
    named: dict[str, Any] = layer._parameters
    return {name: x for name, x in named.items() if isinstance(x, QuantizedWeight)}


def quantized_weight(layer: nn.Module) -> QuantizedWeight | None:
    return next(iter(quantized_weights(layer).values()), None)


def _adopt(module: nn.Module, _name: str, parameter: Any) -> None:
    """A plain layer that is given a quantized weight, as by tying, has to know how to save it."""
    if isinstance(parameter, QuantizedWeight) and not isinstance(module, Accelerated):
        base = base_of(module)
        if isinstance(module, nn.Embedding) or (base and type(module).forward is base.forward):
            module.__class__ = accelerated_class(type(module))  # type: ignore[arg-type]


# PEFT's modules that adapt a quantized layer, and their dictionaries of adapters.
_adapting: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def _adopt_adapter(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """PEFT adds its thin layers after `accelerate`, and PyTorch is slow on those."""
    if not type(parent).__module__.startswith("peft.") and type(parent) is not nn.ModuleDict:
        return
    if name == "base_layer" and isinstance(child, Accelerated) and quantized_weights(child):
        _adapting.add(parent)
    elif type(child) is nn.ModuleDict and parent in _adapting:
        _adapting.add(child)
    elif type(child) is nn.Linear and parent in _adapting:
        child.__class__ = accelerated_class(nn.Linear)  # type: ignore[assignment]


@functools.cache
def watch_for_quantized_weights() -> None:
    nn.modules.module.register_module_module_registration_hook(_adopt_adapter)
    nn.modules.module.register_module_parameter_registration_hook(_adopt)
