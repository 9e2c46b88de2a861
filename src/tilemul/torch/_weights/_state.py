"""A quantized weight in a `state_dict`: its values and scales in plain order, and a version."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tilemul.torch._ops._packing import scales_shape
from tilemul.torch._ops._quantized import default_input_bits
from tilemul.torch._weights._int4 import Int4Weight
from tilemul.torch._weights._int8 import Int8Weight
from tilemul.torch._weights._quantized import STATE_FORMAT, QuantizedWeight, Role

KINDS: dict[str, type[QuantizedWeight]] = {x.format: x for x in (Int8Weight, Int4Weight)}
KEYS = {name: (f"{name}_values", f"{name}_scales", f"{name}_format") for name in KINDS}


def save(weight: QuantizedWeight, state: dict[str, Any], prefix: str) -> bool:
    """Of tied modules only the first saves the weight. Returns whether this is that one."""
    if any(state.get(key, state) is tensor() for key, tensor in weight.saved_as):
        return False
    values, scales = weight.plain()
    version = torch.tensor([STATE_FORMAT], device=values.device)
    keys = [prefix + key for key in KEYS[weight.format]]
    state.update(zip(keys, (weight.saved_values(values), scales, version), strict=True))
    living = [each for each in weight.saved_as if each[1]() is not None]
    weight.saved_as = *living, (keys[2], weakref.ref(version))
    return True


def take(state: dict[str, Any], prefix: str) -> dict[str, Tensor]:
    """Removes the keys of any format."""
    names = [key for keys in KEYS.values() for key in keys if prefix + key in state]
    return {name: state.pop(prefix + name) for name in names}


def problem_with(saved: Mapping[str, Tensor], shape: Sequence[int]) -> str | None:
    """For a weight whose `Role` has this shape."""
    kind = _kind_of(saved)
    if set(saved) != set(keys := KEYS[kind.format]):
        return f"the state needs all of {', '.join(keys)}, and no other format's"
    values, scales, version = (saved[key] for key in keys)
    if not version.is_meta and version.tolist() != [STATE_FORMAT]:
        return f"the state has format {version.tolist()}; tilemul reads [{STATE_FORMAT}]"
    like = kind.saved_values(torch.empty(1, shape[-1], dtype=torch.int8, device="cpu"))
    if values.shape != (expected := (*shape[:-1], like.shape[-1])):
        return f"the state has shape {tuple(values.shape)} but the layer {expected}"
    if scales.shape != scales_shape(shape):
        return f"its scales have shape {tuple(scales.shape)}, which does not fit its values"
    return None


def restored(
    saved: Mapping[str, Tensor], role: Role, dtype: torch.dtype, device: torch.device | None
) -> QuantizedWeight:
    """On this device, or else on the state's. Programs cast and average whole states."""
    kind = _kind_of(saved)
    values, scales = (saved[key].detach() for key in KEYS[kind.format][:2])
    stored_as = kind.saved_values(torch.empty(0, dtype=torch.int8, device="cpu")).dtype
    with torch.inference_mode(False):
        values = kind.loaded_values(values.to(device, stored_as, copy=True), role.shape[-1])
        return kind.of(values, scales.to(device, torch.bfloat16, copy=True), role, dtype)


def _kind_of(saved: Mapping[str, Tensor]) -> type[QuantizedWeight]:
    return KINDS[next(iter(saved)).partition("_")[0]]


def migrate_pickle_of_0_2_0(attributes: dict[str, Any], is_transposed: bool) -> None:
    """That release pickled an int8 weight as buffers and attributes of its first layer."""
    names = "_dtype", "_was_trainable", "_holder", "_sharers"
    if not all(name in attributes for name in names):
        return
    dtype, was_trainable, holder, _ = map(attributes.pop, names)
    if holder is None:
        saved = take(attributes["_buffers"], "")
        shape = tuple(saved["int8_values"].shape)
        role = Role(shape, is_transposed, default_input_bits(*shape), was_trainable)
        weight = restored(saved, role, dtype, None)
    else:
        weight = holder.weight
    attributes["_parameters"] = {"weight": weight, **attributes["_parameters"]}
