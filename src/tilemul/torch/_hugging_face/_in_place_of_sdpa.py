"""What `accelerate` does to attention: each call runs on tilemul where that wins, and else as ever.

A model keeps the name "sdpa", by which `transformers` decides much else. The functions of that name
get a test in front, which lets the calls of all unmarked models pass.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from tilemul import _native
from tilemul.torch._hugging_face import _attention
from tilemul.torch._hugging_face._masks import Band, mask_for_either
from tilemul.torch._structured import attention

_MARK = "_attends_on_tilemul"
_HAS_HALF_UNITS = any("bf" in name for name in _native.dot_products())
# With fewer, recording the operator costs more than it wins.
_LEAST_SCORES_TO_TRAIN, _LEAST_QUERIES_TO_TRAIN = 200_000, 16
# With no key to skip, PyTorch is as fast on fewer elements of k, and in training on more features.
_LEAST_UNMASKED_ELEMENTS, _MOST_UNMASKED_FEATURES = 10_000, 127


class Mark:
    """One for each configuration, which is all that a mask's maker learns of the model."""

    __slots__ = "__weakref__", "config"
    config: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return _attention_mark, (self.config,)


_marks: weakref.WeakValueDictionary[int, Mark] = weakref.WeakValueDictionary()


def _attention_mark(config: Any) -> Mark:
    _stand_in_front()
    mark = _marks.setdefault(id(config), Mark())
    mark.config = config
    return mark


_attention_mark.__module__ = "tilemul.torch"  # pickles name it


def _wins(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> bool:
    batch, heads, queries, features = q.shape
    keys = k.shape[2]
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        scores = batch * heads * queries * keys
        if queries < _LEAST_QUERIES_TO_TRAIN or scores < _LEAST_SCORES_TO_TRAIN:
            return False
        if not options and features > _MOST_UNMASKED_FEATURES:
            return False
    # We multiply halves as float32, so with such units only skipped keys or few queries pay.
    if _HAS_HALF_UNITS and (q.itemsize == 2 or torch.is_autocast_enabled("cpu")):
        return queries == 1 or 8 * (options.get("window") or keys) < keys
    return True


def _forward(
    theirs: Any,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *more: Any,
    **named: Any,
) -> Any:
    if (
        getattr(module, _MARK, None) is not None
        and (attention_mask is not None or key.numel() >= _LEAST_UNMASKED_ELEMENTS)
        and (query.is_cpu and type(query) is Tensor and query.ndim == 4 and not more)
        and not _attention.unsupported(attention_mask, named.get("dropout", 0), named)
    ):
        is_causal = named.get("is_causal")
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        call = _attention.as_call(query, key, value, attention_mask, is_causal)
        if call is not None and _wins(query, key, value, call[2]):
            result = attention(query, *call[:2], scale=named.get("scaling"), **call[2])
            return _attention.as_returned(result)
    mask = attention_mask.dense() if isinstance(attention_mask, Band) else attention_mask
    return theirs(module, query, key, value, mask, *more, **named)


@functools.cache
def _stand_in_front() -> None:
    functions = importlib.import_module("transformers.modeling_utils").AttentionInterface
    masks = importlib.import_module("transformers.masking_utils").AttentionMaskInterface
    their_forward, their_mask = functions()["sdpa"], masks()["sdpa"]

    def forward(*arguments: Any, **named: Any) -> Any:
        return _forward(their_forward, *arguments, **named)

    def mask(*arguments: Any, **named: Any) -> Any:
        if arguments or torch.compiler.is_compiling() or id(named.get("config")) not in _marks:
            return their_mask(*arguments, **named)
        return mask_for_either(their_mask, **named)

    functions.register("sdpa", forward)
    masks.register("sdpa", mask)


def attends_by_sdpa(module: nn.Module) -> bool:
    if getattr(getattr(module, "config", None), "_attn_implementation", None) != "sdpa":
        return False
    if "transformers.masking_utils" not in sys.modules:  # an older version
        return False
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names


def is_marked(module: nn.Module) -> bool:
    return _MARK in vars(module)


def mark(module: nn.Module) -> None:
    vars(module)[_MARK] = _attention_mark(module.config)


def unmark(module: nn.Module) -> None:
    vars(module).pop(_MARK, None)
