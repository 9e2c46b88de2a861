"""The product of an accelerated `nn.Conv1d`, `Conv2d` or `Conv3d`."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tilemul._native import NEEDS_GRADIENT, fast_constructor
from tilemul._ops._calls import CACHE, Runner
from tilemul._rules._convolution import Sizes, Sliding, sliding_of, writes_channels_last
from tilemul.torch._autocast import is_autocasting
from tilemul.torch._convolution import conv
from tilemul.torch._dispatch import is_compiling
from tilemul.torch._ops._conv import Conv
from tilemul.torch._weights import _amx
from tilemul.torch._weights._float import are_plain_cpu_floats

# The core's names for the modes of padding.
BORDERS = {"zeros": "constant", "reflect": "mirror", "replicate": "nearest", "circular": "wrap"}
# With fewer multiply-adds, recording a call for autograd takes longer than PyTorch's whole call.
_LEAST_TRAINED = 1 << 18
_MOST_PHASES = 1 << 14  # of a stride, that the input's gradient is sure to take
_USUAL_CODE = nn.Conv1d._conv_forward, nn.Conv2d._conv_forward, nn.Conv3d._conv_forward


def has_usual_code(layer: Any) -> bool:
    return type(layer)._conv_forward in _USUAL_CODE and "_conv_forward" not in layer.__dict__


def padded_strides(strides: Sizes, border: str) -> Sizes:
    """As far as they tell the memory format, which PyTorch's circular padding does not keep."""
    return (0,) * len(strides) if border == "wrap" else strides


def sliding_with_border(
    weight: Sizes, stride: Any, pads: Sizes, dilation: Any, groups: Any
) -> Sliding:
    """`pads` are as `F.pad` takes them: before and after each axis, from the last on."""
    sliding = sliding_of(weight, stride, 0, dilation, groups)
    return sliding._replace(before=tuple(pads[-2::-2]), after=tuple(pads[::-2]))


def can_fill_border(x: Sizes, sliding: Sliding) -> bool:
    """PyTorch refuses some padding that is as long as the input, and crops for a negative one."""
    axes = zip(x[2:], sliding.before, sliding.after, strict=True)
    return all(0 <= before < size and 0 <= after < size for size, before, after in axes)


def _is_ours(x: Any, weight: Any) -> bool:
    if not (are_plain_cpu_floats(x, weight) and weight.is_cpu and x.numel() and weight.numel()):
        return False
    if weight.ndim < 5:
        return True
    # With three axes, the format of PyTorch's result depends on its choice of kernel.
    images = x[None] if x.ndim == 4 else x
    return not writes_channels_last(images.shape, images.stride(), weight.shape, weight.stride())


@fast_constructor
class _Layer(NamedTuple):
    """The spec of a call without gradients. It has a layer's attributes as they are, so that a
    repeated call reads them in no Python."""

    stride: Any
    padding: Any  # with a border, as `F.pad` takes it
    dilation: Any
    groups: Any
    border: str

    def plan(self, out: None, x: Tensor, weight: Tensor, *bias: Tensor) -> Runner:
        """Or a function that returns None."""
        read = sliding_of if self.border == "constant" else sliding_with_border
        sliding = read(weight.shape, *self[:4])
        if not _is_ours(x, weight) or x.ndim != weight.ndim:
            return lambda *_: None
        if self.border != "constant" and not can_fill_border(x.shape, sliding):
            return lambda *_: None
        channels_last = writes_channels_last(
            x.shape, padded_strides(x.stride(), self.border), weight.shape, weight.stride()
        )
        return Conv(sliding, channels_last, None, False, self.border).plan(None, x, weight, *bias)


def convolve(layer: Any, x: Any, weight: Any, bias: Any) -> Tensor | None:
    """None if the product is PyTorch's to compute, or to refuse in its own words."""
    border = BORDERS.get(layer.padding_mode)
    if not border or not has_usual_code(layer) or (not is_compiling() and torch._C._is_tracing()):
        return None
    if _amx.TYPES and isinstance(x, Tensor) and _amx.takes(x.dtype):
        return None
    has_border = border != "constant"
    padding = tuple(layer._reversed_padding_repeated_twice) if has_border else layer.padding
    try:
        result = None
        if not (is_compiling() or is_autocasting()):
            spec = _Layer(layer.stride, padding, layer.dilation, layer.groups, border)
            tensors = (x, weight) if bias is None else (x, weight, bias)
            if type(result := CACHE.plain_tensors(None, 1, 0, spec, *tensors)) is Tensor:
                return result
        if not _is_ours(x, weight):
            return None
        is_tiny = x.numel() * weight.numel() < _LEAST_TRAINED * x.shape[1 - weight.ndim]
        if (result is NEEDS_GRADIENT and is_tiny) or math.prod(layer.stride) > _MOST_PHASES:
            return None
        if has_border:
            x, padding = nn.functional.pad(x, padding, layer.padding_mode), 0
        return conv(x, weight, bias, layer.stride, padding, layer.dilation, layer.groups)
    except (ValueError, TypeError, IndexError, NotImplementedError):
        return None
