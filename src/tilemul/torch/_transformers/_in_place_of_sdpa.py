"""What `accelerate` does to attention: each call runs on tilemul where that is faster.

A model keeps the name "sdpa", by which `transformers` decides much else, and so keeps its masks.
The function of that name is wrapped. The wrapper takes only calls of modules that have a `Mark`.
"""

from __future__ import annotations

import inspect
import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from tilemul import _native, _patches
from tilemul.torch._library import assume_constant_result, is_exporting_to_onnx
from tilemul.torch._structured import attention
from tilemul.torch._transformers import _attention

_MARK = "_attends_on_tilemul"
_HAS_BFLOAT16_INSTRUCTIONS = any("bf" in name for name in _native.dot_products())
# In training with fewer, recording the operator for autograd costs more than it wins.
_LEAST_SCORES_TO_TRAIN, _LEAST_QUERIES_TO_TRAIN = 200_000, 16
# With no key to skip, PyTorch is as fast on fewer elements of k, and in training on more features.
_LEAST_UNMASKED_ELEMENTS, _MOST_UNMASKED_FEATURES = 10_000, 127

_marks: weakref.WeakSet[Mark] = weakref.WeakSet()
_applied = ExitStack()  # the wrapping of "sdpa"


class Mark:
    """On an attention module that `accelerate` has chosen, and on its copies. A copy wraps nothing,
    so in a process that has not called `accelerate`, the mark has no effect."""

    def __init__(self) -> None:
        _marks.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _attention_mark, (None,)


def _attention_mark(_: object) -> Mark:
    return Mark()


_attention_mark.__module__ = "tilemul.torch"  # pickles name it


def _wins(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> bool:
    batch, heads, queries, features = q.shape
    keys = k.shape[2]
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        # Here PyTorch leaves its fused kernel, and so has second derivatives.
        if v.shape[-1] != features or len(k) != batch:
            return False
        scores = batch * heads * queries * keys
        if queries < _LEAST_QUERIES_TO_TRAIN or scores < _LEAST_SCORES_TO_TRAIN:
            return False
        if not options and features > _MOST_UNMASKED_FEATURES:
            return False
    # PyTorch uses these instructions and we do not, so only skipped keys or one query pay.
    if _HAS_BFLOAT16_INSTRUCTIONS and (q.itemsize == 2 or torch.is_autocast_enabled("cpu")):
        return queries == 1 or 8 * (options.get("window") or keys) < keys
    return True


@assume_constant_result
def _is_fused() -> bool:
    return bool(torch.backends.cuda.flash_sdp_enabled())  # despite its name, on the CPU too


def _attend(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, named: dict[str, Any]
) -> Any:
    """None if it is PyTorch's to compute, or to refuse in its own words."""
    if not (q.is_cpu and type(q) is Tensor and q.ndim == k.ndim == v.ndim == 4):
        return None
    if mask is None and k.numel() < _LEAST_UNMASKED_ELEMENTS:
        return None
    if is_exporting_to_onnx():
        return None
    # Programs turn the fused kernel off, by `sdpa_kernel`, for the derivatives that it lacks.
    if not _is_fused() or _attention.unsupported(mask, named.get("dropout", 0), named):
        return None
    is_causal = named.get("is_causal")
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    call = _attention.as_call(q, k, v, mask, is_causal)
    if call is None or not _wins(q, k, v, call[2]):
        return None
    try:
        result = attention(q, *call[:2], scale=named.get("scaling"), **call[2])
    except (ValueError, TypeError):
        return None
    return _attention.as_returned(result)


def _wrapped(theirs: Callable[..., Any]) -> Callable[..., Any]:
    def forward(
        module: Any, query: Any, key: Any, value: Any, attention_mask: Any, *more: Any, **named: Any
    ) -> Any:
        tensors = query, key, value, attention_mask
        is_ours = getattr(module, _MARK, None) is not None and not more
        result = _attend(module, *tensors, named) if is_ours else None
        return theirs(module, *tensors, *more, **named) if result is None else result

    return forward


def attends_by_sdpa(module: nn.Module) -> bool:
    if getattr(getattr(module, "config", None), "_attn_implementation", None) != "sdpa":
        return False
    if "transformers.masking_utils" not in sys.modules:  # too old to have its functions by name
        return False
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names


def is_marked(module: nn.Module) -> bool:
    return _MARK in vars(module)


def mark(module: nn.Module) -> None:
    vars(module)[_MARK] = Mark()
    if not _patches.TRANSFORMERS_SDPA.is_in_force:
        _applied.push(_patches.TRANSFORMERS_SDPA.apply(_wrapped))


def unmark(model: nn.Module) -> None:
    """All of its modules. If no marked module is left in the process, "sdpa" is restored."""
    for module in model.modules():
        if is_marked(module):
            _marks.discard(vars(module).pop(_MARK))
    if not _marks:
        _applied.close()
