"""How a layer saves and loads its quantized weights."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from tilemul.torch._transformers import _callers, _stubs
from tilemul.torch._weights import _state
from tilemul.torch._weights._float import PLAIN_TENSORS
from tilemul.torch._weights._quantized import QuantizedWeight, Role


def save(weight: QuantizedWeight, state: dict[str, Any], prefix: str, name: str) -> None:
    """After `nn.Module` has put the weight itself into the state."""
    if _callers.is_accelerate_offloading():  # it looks each parameter up by its name
        return
    del state[prefix + name]
    # That library loads its own modules, such as `Dense`, only from floating-point weights.
    if _callers.saver_without_our_layers() == "sentence_transformers":
        state[prefix + name] = weight.floats()
    elif _state.save(weight, state, prefix + _stubs.infix_of(name)):
        _stubs.save(
            weight.format, weight.role.shape, state, prefix, name, weight.role.is_transposed
        )


def load(
    weight: QuantizedWeight,
    state: dict[str, Any],
    prefix: str,
    name: str,
    assigns: bool,
    missing: list[str],
    errors: list[str],
) -> None:
    """Leaves `nn.Module` the weight itself to load, which changes nothing."""
    _stubs.discard(state, prefix, name)
    if name != "weight" and type(state.get(prefix + name)) in PLAIN_TENSORS:
        return weight.make_float(weight.role.was_trainable)  # 0.2.0 did not quantize experts
    key, inner = prefix + name, prefix + _stubs.infix_of(name)
    saved, given, problem = _state.take(state, inner), state.get(key), None
    state[key] = weight
    if isinstance(given, QuantizedWeight):
        saved = {}
        _state.save(given, saved, "")
    elif given is not None:
        problem = "the state has a plain one; load it, then accelerate"
    if saved and not problem:
        problem = _state.problem_with(saved, weight.role.shape)
    if problem:
        errors.append(f"cannot load {key}, which is {weight.format}: {problem}")
    elif saved:
        device = None if assigns else weight.device
        weight.become(_state.restored(saved, weight.role, weight.dtype, device))
        weight.loaded_with = errors
    elif weight.loaded_with is not errors:  # else this call has loaded it through a tied module
        missing += [inner + each for each in _state.KEYS[weight.format]]


def dequantize_for(weight: Tensor, state: dict[str, Any], prefix: str, errors: list[str]) -> None:
    """Lets a floating-point weight load a quantized one, as a router must from a state of 0.2.0."""
    if not (saved := _state.take(state, prefix)):
        return
    _stubs.discard(state, prefix)
    role = Role(tuple(weight.shape), False, 32, False)
    if problem := _state.problem_with(saved, role.shape):
        errors.append(f"cannot load {prefix}weight: {problem}")
    else:
        state[prefix + "weight"] = _state.restored(saved, role, weight.dtype, None).floats()
