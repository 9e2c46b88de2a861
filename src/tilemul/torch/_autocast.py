"""`torch.autocast`, which casts a trainable weight only once within one outermost block."""

from __future__ import annotations

import threading
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

is_autocasting = torch._C._is_any_autocast_enabled


class _Casts(WeakIdKeyDictionary):
    """By weight: the state that it was in, and its cast."""


_thread = threading.local()


def _casts_of_this_block(device: torch.device) -> _Casts:
    """They must die when PyTorch empties its own cache of casts, which Python cannot see into.

    So we have it cache the cast of a dummy, and hang ours on that cast's autograd node.
    """
    casts: _Casts | None = getattr(_thread, "casts", lambda: None)()
    if casts is None:
        casts = _Casts()
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch._C._DisableTorchDispatch(),
            torch.autograd.graph.saved_tensors_hooks(lambda x: None, lambda x: x),
        ):
            dummy = torch.empty((0, 0), dtype=torch.float32, device=device, requires_grad=True)
            product: Any = torch.mm(dummy, dummy)
        product.grad_fn.next_functions[0][0].metadata["tilemul"] = casts
        _thread.casts = weakref.ref(casts)
    return casts


def _can_be_kept(tensor: Tensor) -> bool:
    """Only if PyTorch would keep it: a write through `.data`, as in merging an adapter, leaves no
    trace, and programs count on it being seen in every other case."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.requires_grad
        and tensor.dtype is torch.float32
        and tensor.is_leaf
        and not (tensor._is_view() or tensor.is_inference() or torch.is_inference_mode_enabled())
        and torch.is_autocast_cache_enabled()
        and not torch._C._are_functorch_transforms_active()
        and torch.autograd.forward_ad._current_level < 0
        and not torch._C._is_tracing()
    )


def autocast(tensor: Any) -> Any:
    """The tensor as `torch.autocast` would hand it to a product. Anything else passes."""
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
        return tensor
    kind = tensor.device.type
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return tensor
    dtype = torch.get_autocast_dtype(kind)
    if tensor.dtype in (dtype, torch.float64):
        return tensor
    if torch.compiler.is_compiling() or not _can_be_kept(tensor):
        return tensor.to(dtype)

    casts = _casts_of_this_block(tensor.device)
    state = dtype, tensor._version, tensor.data_ptr()
    known = casts.get(tensor)  # type: ignore[no-untyped-call]
    if known is None or known[0] != state:
        with torch.enable_grad():  # a later call of this block may need the gradient
            known = casts[tensor] = state, tensor.to(dtype)
    return known[1]
