"""The product of an accelerated `nn.Conv1d`, `Conv2d` or `Conv3d`."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from tilemul._rules._convolution import Sizes, Sliding, sliding_of, writes_channels_last
from tilemul.torch import _checks
from tilemul.torch._autocast import is_autocasting
from tilemul.torch._convolution import conv
from tilemul.torch._dispatch import compute
from tilemul.torch._ops._conv import Conv
from tilemul.torch._weights import _amx
from tilemul.torch._weights._float import are_plain_cpu_floats

# The core's names for the modes of padding.
BORDERS = {"zeros": "constant", "reflect": "mirror", "replicate": "nearest", "circular": "wrap"}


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


def _with_border(layer: Any, x: Tensor, weight: Tensor, bias: Any, border: str) -> Tensor | None:
    """Without a padded copy. None if a gradient is wanted, or the call must be seen."""
    tensors = (x, weight) if bias is None else (x, weight, bias)
    if x.ndim != weight.ndim or is_autocasting() or _checks.needs_gradient(tensors):
        return None
    pads = layer._reversed_padding_repeated_twice
    sliding = sliding_with_border(weight.shape, layer.stride, pads, layer.dilation, layer.groups)
    if not can_fill_border(x.shape, sliding):
        return None
    # PyTorch's circular padding is contiguous.
    strides = (0,) * x.ndim if border == "wrap" else x.stride()
    channels_last = writes_channels_last(x.shape, strides, weight.shape, weight.stride())
    return compute(Conv(sliding, channels_last, None, False, border), tensors, or_none=True)


def convolve(layer: Any, x: Any) -> Tensor | None:
    """None if the product is PyTorch's to compute, or to refuse in its own words."""
    weight, bias, border = layer.weight, layer.bias, BORDERS.get(layer.padding_mode)
    if not (border and are_plain_cpu_floats(x, weight) and x.numel() and weight.numel()):
        return None
    if weight.ndim != len(layer.kernel_size) + 2 or (_amx.TYPES and _amx.takes(x.dtype)):
        return None
    if weight.ndim == 5:  # where the format of PyTorch's result depends on its choice of kernel
        images = x[None] if x.ndim == 4 else x
        if writes_channels_last(images.shape, images.stride(), weight.shape, weight.stride()):
            return None
    try:
        if border == "constant":
            return conv(x, weight, bias, layer.stride, layer.padding, layer.dilation, layer.groups)
        if (result := _with_border(layer, x, weight, bias, border)) is not None:
            return result
        padded = nn.functional.pad(x, layer._reversed_padding_repeated_twice, layer.padding_mode)
        return conv(padded, weight, bias, layer.stride, 0, layer.dilation, layer.groups)
    except (ValueError, TypeError, NotImplementedError):
        return None
