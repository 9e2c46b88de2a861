"""The rules for calling modules and autograd functions, and for PyTorch's switches."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import nn

from tilemul.torch._fusion._builtins import always, queries, query, stands_for
from tilemul.torch._fusion._objects import Traced, class_attribute, traced_of, wrap_constant
from tilemul.torch._fusion._script import refuse, script

_C: Any = torch._C
_JIT: Any = torch.jit
_USUAL_CALL = nn.Module._call_impl
_HOOKS = "_forward_hooks", "_forward_pre_hooks"
_GLOBAL_HOOKS = [getattr(torch.nn.modules.module, f"_global{name}") for name in _HOOKS]

# No call is traced or replayed while one of these would say otherwise.
always(False, _JIT.is_scripting, _JIT.is_tracing, _C._is_tracing)
always(False, torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling)
always(False, torch.is_autocast_enabled, _C._is_any_autocast_enabled)
always(None, _C._get_tracing_state, _C._log_api_usage_once)
always(False, _C._are_functorch_transforms_active)
always(0, _C._len_torch_dispatch_stack)
queries(torch.is_grad_enabled, torch.is_inference_mode_enabled, torch.get_default_dtype)
queries(_C._get_cudnn_enabled, _C._get_deterministic_algorithms, _C._get_mkldnn_enabled)


class _NoGradients(contextlib.nullcontext[None]):
    def __init__(self) -> None:
        if query(torch.is_grad_enabled):
            refuse("it turns gradients off")
        super().__init__()


stands_for(torch.no_grad)(_NoGradients)


@stands_for(torch.autocast)
def _autocast(
    device_type: str, dtype: Any = None, enabled: Any = True, cache_enabled: Any = None
) -> Any:
    return refuse("it turns autocast on") if enabled else contextlib.nullcontext()


@stands_for(nn.Module._wrapped_call_impl)
def call_module(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Without forward hooks, and with no gradient to hook, that comes down to `forward`."""
    traced = traced_of(module)
    is_usual = type(traced) is Traced and class_attribute(traced.kind, "_call_impl") is _USUAL_CALL
    if not is_usual or any(_GLOBAL_HOOKS) or any(getattr(traced.real, name) for name in _HOOKS):
        return module._call_impl(*args, **kwargs)
    own = [script().read(f"{traced.dictionary().name}[{name!r}]") for name in _HOOKS]
    for hooks in *map(script().constant, _GLOBAL_HOOKS), *own:
        script().require(f"{hooks} == {{}}")
    return module.forward(*args, **kwargs)


class _Context:
    """Of an `autograd.Function`, which is to have no backward pass."""

    def save_for_backward(self, *_: Any) -> None:
        pass

    mark_non_differentiable = set_materialize_grads = save_for_forward = save_for_backward

    def __getattr__(self, name: str) -> Any:
        refuse(f"it reads {name} of an autograd context")


_APPLY = vars(torch.autograd.Function)["apply"]  # in C, in newer versions of PyTorch


@stands_for(getattr(_APPLY, "__func__", _APPLY))
def _apply_function(function: Any, *args: Any) -> Any:
    if query(torch.is_grad_enabled):
        refuse("it calls an autograd.Function with gradients on")
    takes_context = function.setup_context is wrap_constant(torch.autograd.Function).setup_context
    return function.forward(*[_Context()] * takes_context, *args)
