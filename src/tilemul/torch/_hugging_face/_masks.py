"""Masks that say what they mean, in place of a bool for each query and key."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree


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


def _options_of(function: Any, size: int | None) -> dict[str, Any] | None:
    theirs = sys.modules["transformers.masking_utils"]
    known: list[tuple[Any, bool, int | None]] = [
        (theirs.causal_mask_function, True, None),
        (theirs.bidirectional_mask_function, False, None),
    ]
    if size is not None:
        known.append((theirs.sliding_window_causal_mask_function(size), True, size))
        known.append((theirs.sliding_window_bidirectional_mask_function(size), False, size + 1))
    for candidate, causal, window in known:
        if _are_alike(function, candidate):
            return {"causal": causal, "window": window}
    return None


def make_mask(dense_mask: Callable[..., Any], **given: Any) -> Any:
    """Takes what `sdpa_mask` does, which is `dense_mask`, and returns what that would or a Band."""
    queries, keys = given.get("q_length", 1), given["kv_length"]
    # One query's mask is small, and a tracer must see ordinary tensors.
    if torch.compiler.is_compiling() or torch._C._is_tracing() or queries == 1:
        return dense_mask(**given)
    options = _options_of(given.get("mask_function"), given.get("local_size"))
    device = torch.device(given.get("device", "cpu"))
    if options is None or device.type != "cpu":
        return dense_mask(**given)

    first_key, padding = given.get("kv_offset", 0), given.get("attention_mask")
    ends_align = given.get("q_offset", 0) + queries == first_key + keys
    key_mask = None if padding is None else padding[:, first_key : first_key + keys]
    has_band = options["causal"] or options["window"]
    if (has_band and not ends_align) or (key_mask is not None and key_mask.shape[1] != keys):
        return dense_mask(**given)
    options["key_mask"] = None if key_mask is None or key_mask.all() else key_mask
    is_whole = (options["window"] or keys + 1) > keys and options["key_mask"] is None
    if is_whole and (queries == keys or not options["causal"]):
        return dense_mask(**given)  # which is None, unless the model needs a tensor

    shape = given["batch_size"], 1, queries, keys
    band: Band = Tensor._make_wrapper_subclass(Band, shape, dtype=torch.bool, device=device)
    unskipped = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    given["q_offset"] = int(given.get("q_offset", 0))  # a static cache moves its own on
    band.options = options
    band.dense = functools.cache(lambda: dense_mask(**given | unskipped).contiguous())
    return band
