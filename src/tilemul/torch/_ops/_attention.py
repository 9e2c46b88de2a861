"""The attention operator, and the one that computes its gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from tilemul._native import CallCache, fast_constructor, is_watched
from tilemul._ops._attention import check_key_mask
from tilemul._ops._calls import CACHE, Runner
from tilemul._sparse._attention import cache_and_indices
from tilemul._sparse._layout import Layout
from tilemul.torch import _checks, _library
from tilemul.torch._backends._interface import AttentionOptions
from tilemul.torch._backends._selection import backend_for, is_on_gpu
from tilemul.torch._dispatch import (
    NO_SHORTCUT,
    Call,
    Saved,
    Shortcut,
    Tensors,
    define,
    is_compiling,
    record,
)
from tilemul.torch._ops._attention_layouts import LayoutTensors
from tilemul.torch._ops._matmul import Matmul

_STATISTICS = 2  # for each query: the row maximum and the inverse row sum of its softmax


def refuse(what: str) -> NoReturn:
    raise NotImplementedError(f"tilemul's attention does not support {what}")


def _check(q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None = None) -> None:
    """The devices and the types. The back ends check the shapes, by the core's rules."""
    _checks.check_tensors({"q": q, "k": k, "v": v, "key_mask": key_mask})
    if not (dtype := _checks.common_dtype({"q": q, "k": k, "v": v})).is_floating_point:
        raise TypeError(f"q must hold real floating-point numbers, not {dtype}")
    if key_mask is not None:
        check_key_mask(key_mask.dtype, key_mask.dtype == torch.bool)


@fast_constructor
class _Forward(NamedTuple):
    options: AttentionOptions
    keeps_statistics: bool

    def plan(self, out: None, *operands: Tensor) -> Runner:
        q, k, v = operands[:3]
        _check(q, k, v, self.options.masks(operands)[0])
        return backend_for(q.device).attention(None, *operands, **self._asdict())


@fast_constructor
class _Backward(NamedTuple):
    options: AttentionOptions

    def plan(self, out: None, *tensors: Tensor) -> Runner:
        backend = backend_for(tensors[0].device)
        return backend.attention_gradients(None, *tensors, options=self.options)


@fast_constructor
class Attention(NamedTuple):
    """Its tensors are q, k, v and any key mask. The backward pass reads the result, and the
    statistics, which are a second result where a call is recorded."""

    causal: bool
    window: int | None
    scale: float | None
    layouts: Sequence[Layout] | LayoutTensors
    shortcut: Shortcut | None  # None without layouts; see `with_shortcut`

    def layout_tensors(self, device: torch.device) -> LayoutTensors:
        if isinstance(self.layouts, LayoutTensors):
            return self.layouts
        return LayoutTensors.of(self.layouts, device)

    def for_backend(self, q: Tensor, k: Tensor) -> tuple[CallCache, AttentionOptions, Tensors]:
        """The cache for its calls, the back end's options, and a GPU's block mask, if any."""
        causal, window, scale, layouts, _ = self
        if not layouts:
            return CACHE, AttentionOptions(causal, window, scale, (), None), ()
        if is_on_gpu(q):
            mask, block = self.layout_tensors(q.device).as_mask(q, k)
            return CACHE, AttentionOptions(causal, window, scale, (), block), (mask,)
        cache, indices = cache_and_indices(
            layouts.as_layouts(q, k) if isinstance(layouts, LayoutTensors) else layouts
        )
        return cache, AttentionOptions(causal, window, scale, indices, None), ()

    def with_shortcut(self, q: Tensor, k: Tensor) -> Attention:
        """With layouts it needs a spec of its own, since no cache may keep those alive."""
        if is_compiling() or is_watched():
            return self
        cache, options, masks = self.for_backend(q, k)
        enter: Callable[..., Any] = cache.plain_tensors
        if masks:
            enter = lambda *arguments: cache.plain_tensors(*arguments, *masks)  # noqa: E731
        shortcut = Shortcut(enter, _Forward(options, False))
        return Attention(self.causal, self.window, self.scale, self.layouts, shortcut)

    def plan(self, out: None, *tensors: Tensor) -> Runner:
        return _Forward(self.for_backend(*tensors[:2])[1], False).plan(out, *tensors)

    def run(self, call: Call) -> Any:
        cache, options, masks = self.for_backend(*call.tensors[:2])
        return cache.tensors(None, 1, 0, _Forward(options, True), *call.tensors, *masks)

    def arguments(self, tensors: Tensors) -> tuple[Any, ...]:
        """Those of the registered operator, with which the arguments of its gradients end too."""
        indices, blocks = self.layout_tensors(tensors[0].device)
        return *(*tensors, None)[:4], indices, blocks, self.causal, self.window, self.scale

    def dispatch(self, call: Call) -> Tensor:
        _check(*call.tensors)
        return forward(*self.arguments(call.tensors))[0]

    def new_result(self, tensors: Tensors) -> tuple[Tensor, Tensor]:
        q, _, v = tensors[:3]
        statistics = q.new_empty((*q.shape[:-1], _STATISTICS), dtype=_checks.real_dtype(q.dtype))
        return q.new_empty((*q.shape[:-1], v.shape[-1])), statistics

    def flops(self, tensors: Tensors) -> int:
        return _flops(tensors[0], tensors[1], tensors[2], 1, 1)

    def record(self, tensors: Tensors) -> Any:
        call = Call(self, tensors, None, 1, 0)
        return record(self, tensors, 1, lambda *_: self.run(call))[0]

    def saved_for(self, wanted: Sequence[bool], tensors: Tensors) -> Tensors:
        return tensors

    def gradients(self, saved: Saved, grad: Tensor) -> Tensors:
        *tensors, result, statistics = saved.tensors
        gradients = _backward(grad, result, statistics, *self.arguments(tensors))
        return (*gradients, None)[: len(tensors)]

    def tangent(self, call: Call, tangents: Tensors) -> NoReturn:
        refuse("forward-mode derivatives")


def _flops(q: Tensor, k: Tensor, v: Tensor, like_q: int, like_v: int) -> int:
    """Of so many products over the features of q and of v. As in PyTorch, hidden keys count."""
    scores = q.shape[:-1].numel() * k.shape[2]
    return 2 * scores * (like_q * q.shape[-1] + like_v * v.shape[-1])


def _batched(operator: Any, size: int, dims: Any, *arguments: Any) -> tuple[Tensor, ...]:
    """The axis that `vmap` adds joins the batch."""

    def stacked(x: Tensor, dim: int | None) -> Tensor:
        return x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0)

    joined = [
        stacked(x, dim).flatten(0, 1) if isinstance(x, Tensor) else x
        for x, dim in zip(arguments, dims, strict=True)
    ]
    sizes = stacked(arguments[0], dims[0]).shape[:2]
    return tuple(result.unflatten(0, sizes) for result in operator(*joined))


def _call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None,
    indices: Sequence[Tensor],
    blocks: Sequence[int],
    causal: bool,
    window: int | None,
    scale: float | None,
) -> Call:
    layouts = LayoutTensors(indices, blocks) if indices else ()
    operator = Attention(causal, window, scale, layouts, NO_SHORTCUT)
    return Call(operator, (q, k, v) if key_mask is None else (q, k, v, key_mask), None, 1, 0)


_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? key_mask, Tensor[] indices, SymInt[] blocks, "
    "bool causal, SymInt? window, float? scale"
)
forward = define(f"attention({_ARGUMENTS}) -> (Tensor, Tensor)", batched=_batched)(_call)


def _run_backward(upstream: Tensor, result: Tensor, statistics: Tensor, *arguments: Any) -> Any:
    attention, tensors = _call(*arguments)[:2]
    assert isinstance(attention, Attention)
    _checks.common_dtype({"q": tensors[0], "the upstream gradient": upstream})
    # Each query's dot product of its result and that result's gradient.
    dot = Matmul(statistics.dtype, "unsafe", "C")
    deltas = CACHE.tensors(None, 1, 0, dot, upstream[..., None, :], result[..., None])[..., 0]
    cache, options, masks = attention.for_backend(*tensors[:2])
    operands = upstream, statistics.contiguous(), deltas, *tensors, *masks
    gradients = cache.tensors(None, 1, 0, _Backward(options), *operands)
    return tuple(gradient.to(result.dtype) for gradient in gradients)


def _new_gradients(upstream: Tensor, result: Tensor, statistics: Tensor, *arguments: Any) -> Any:
    return tuple(x.new_empty(x.shape) for x in arguments[:3])


class TilemulAttentionGradients(_library.OneLevelFunction):
    """Recorded only to refuse: without it, second derivatives would silently be zero."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[], Any], *tensors: Tensor) -> Any:
        return run()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        refuse("second derivatives")

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        refuse("second derivatives")


_backward = _library.register(
    f"attention_backward(Tensor upstream, Tensor result, Tensor statistics, {_ARGUMENTS})"
    " -> (Tensor, Tensor, Tensor)",
    _run_backward,
    _new_gradients,
    flops=lambda upstream, result, statistics, q, k, v, *_: _flops(q, k, v, 3, 2),
    differentiate=lambda run, *arguments: _library.apply_at_one_level(
        TilemulAttentionGradients, run, *arguments[:6]
    ),
    batched=_batched,
)
