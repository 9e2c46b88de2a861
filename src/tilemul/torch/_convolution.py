"""`conv` on tensors."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from tilemul._rules._convolution import sliding_of, writes_channels_last
from tilemul.torch import _checks
from tilemul.torch._autocast import autocast, is_autocasting
from tilemul.torch._dispatch import compute
from tilemul.torch._ops._conv import Conv


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
) -> Tensor:
    """`activation(F.conv1d(...))`, or `conv2d` or `conv3d` by the weight's rank. Differentiable.

    The result is channels-last if x or the weight is. Only for tensors on the CPU.

    activation: None, "relu", "gelu", "gelu_tanh" or "silu".
    """
    _checks.check_tensors({"x": x, "weight": weight, "bias": bias})
    if is_autocasting():
        x, weight, bias = autocast(x), autocast(weight), autocast(bias)
    sliding = sliding_of(weight.shape, stride, padding, dilation, groups)
    images = x[None] if x.ndim == weight.ndim - 1 else x
    channels_last = writes_channels_last(
        images.shape, images.stride(), weight.shape, weight.stride()
    )
    operator = Conv(sliding, channels_last, activation, False, "constant")
    result = compute(operator, (images, weight) if bias is None else (images, weight, bias))
    return result if images is x else result[0]
