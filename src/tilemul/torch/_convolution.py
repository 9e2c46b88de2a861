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
    """Convolve as `F.conv1d`, `F.conv2d` or `F.conv3d` does, and then apply an activation.

    The rank of the weight decides which. It is differentiable in `x`, `weight` and `bias`. The
    tensors must be on the CPU, in float32, float64, float16 or bfloat16, and may have any strides.

    Args:
        x: The input, of shape `(batch, in_channels, ...)`. The batch axis may be left out.
        weight: The filters, of shape `(out_channels, in_channels // groups, ...)`, with one to
            three more axes.
        bias: The bias, of shape `(out_channels,)`, or None.
        stride: The step between windows: one number, or one for each spatial axis.
        padding: The number of zeros to add on each side, likewise; or `"valid"` for none, or
            `"same"` to keep the size, which needs a stride of 1.
        dilation: The step between the elements of a window: one number, or one for each axis.
        groups: The number of groups into which the input and output channels are divided.
        activation: None, `"relu"`, `"gelu"`, `"gelu_tanh"` or `"silu"`.

    Returns:
        A tensor of shape `(batch, out_channels, ...)`. It is channels-last if `x` or `weight` is.

    Raises:
        NotImplementedError: If the tensors are on a GPU.

    Examples:
        >>> x, weight = torch.tensor([[[1.0, 2.0, 4.0, 3.0]]]), torch.tensor([[[-1.0, 1.0]]])
        >>> tt.conv(x, weight).tolist()
        [[[1.0, 2.0, -1.0]]]
        >>> images, filters = torch.ones(2, 3, 8, 8), torch.ones(16, 3, 3, 3)
        >>> tuple(tt.conv(images, filters, stride=2, padding=1, activation="relu").shape)
        (2, 16, 4, 4)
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
