"""Masks that say what they mean, in place of a bool for each query and key."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from tilemul.torch._ops._attention import refuse

_UNSKIPPED = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}


class TracedBand(NamedTuple):
    """What stands for a Band in a compiled model."""

    options: dict[str, Any]
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.bool


class Band(Tensor):
    """A mask as the options of `attention`. Any operator that reads it gets the real one."""

    options: dict[str, Any]
    dense: Callable[[], Tensor]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = pytree.tree_map_only(Band, lambda band: band.dense(), (args, kwargs or {}))
        return operator(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.dense())


def _are_alike(x: Any, y: Any) -> bool:
    """Whether two mask functions are the same code around the same numbers."""
    if isinstance(x, FunctionType) and isinstance(y, FunctionType):
        held = [tuple(cell.cell_contents for cell in each.__closure__ or ()) for each in (x, y)]
        return x.__code__ is y.__code__ and _are_alike(*held)
    if isinstance(x, tuple) and isinstance(y, tuple):
        return len(x) == len(y) and all(map(_are_alike, x, y))
    return isinstance(x, int) and isinstance(y, int) and x == y


def _pattern_of(function: Any, size: int | None) -> tuple[bool, int | None] | None:
    """Whether it is causal, and its window."""
    if function is masking().causal_mask_function:
        return True, None
    if function is masking().bidirectional_mask_function:
        return False, None
    if size is None or torch.compiler.is_compiling():  # which cannot look into a closure
        return None
    if _are_alike(function, masking().sliding_window_causal_mask_function(size)):
        return True, size
    if _are_alike(function, masking().sliding_window_bidirectional_mask_function(size)):
        return False, size + 1
    return None


def masking() -> Any:
    return sys.modules["transformers.masking_utils"]


def _device_of(given: dict[str, Any]) -> torch.device:
    return torch.device(given.get("device", "cpu"))


def _options_of(given: dict[str, Any]) -> dict[str, Any] | None:
    """Those of `attention` that mean the mask which `sdpa_mask` would make of these arguments."""
    queries, keys = given.get("q_length", 1), given["kv_length"]
    first_query, first_key = given.get("q_offset", 0), given.get("kv_offset", 0)
    # One query's mask is small, and that of a static cache may be passed to a compiled model.
    if queries == 1 or not isinstance(first_query, (int, torch.SymInt)):
        return None
    if not torch.compiler.is_compiling() and torch._C._is_tracing():
        return None
    pattern = _pattern_of(given.get("mask_function"), given.get("local_size"))
    if pattern is None or _device_of(given).type not in ("cpu", "cuda"):
        return None
    if any(pattern) and first_query + queries != first_key + keys:
        return None
    key_mask = given.get("attention_mask")
    if key_mask is not None:
        key_mask = key_mask[:, first_key : first_key + keys]
        if key_mask.shape[1] != keys:
            return None
    return {"causal": pattern[0], "window": pattern[1], "key_mask": key_mask}


def _band_of(options: dict[str, Any], dense_mask: Callable[..., Any], given: dict[str, Any]) -> Any:
    shape = given["batch_size"], 1, given["q_length"], given["kv_length"]
    if torch.compiler.is_compiling():
        return TracedBand(options, shape)
    band: Band = Tensor._make_wrapper_subclass(
        Band, shape, dtype=torch.bool, device=_device_of(given)
    )
    band.options = options
    band.dense = functools.cache(lambda: dense_mask(**given | _UNSKIPPED).contiguous())
    return band


@functools.cache
def _check_model(config_class: type) -> None:
    """A model that has only eager attention may use its masks as numbers."""
    model = sys.modules["transformers"].MODEL_MAPPING.get(config_class, None)
    if not any(getattr(model, f"_supports_{name}", True) for name in ("sdpa", "flash_attn")):
        refuse(f"{model.__name__}, which takes only the additive masks of eager attention")


def mask_for_tilemul(**given: Any) -> Any:
    """Never None: that leaves it to each layer's `is_causal`, which some models get wrong."""
    if not torch.compiler.is_compiling():
        config_class: Any = type(given.get("config"))
        _check_model(config_class)
    options, dense_mask = _options_of(given), masking().sdpa_mask
    return _band_of(options, dense_mask, given) if options else dense_mask(**given | _UNSKIPPED)


def mask_for_either(dense_mask: Callable[..., Any], **given: Any) -> Any:
    """What `dense_mask` returns, or a Band where that would be a large tensor."""
    options = _options_of(given) if _device_of(given).type == "cpu" else None
    if options is None:
        return dense_mask(**given)
    keys, key_mask = given["kv_length"], options["key_mask"]
    is_whole = (options["window"] or keys + 1) > keys and (key_mask is None or key_mask.all())
    if is_whole and (given["q_length"] == keys or not options["causal"]):
        return dense_mask(**given)
    return _band_of(options, dense_mask, given)
