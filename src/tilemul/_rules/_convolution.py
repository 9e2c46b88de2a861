"""The options and shapes of a network's convolution. Sizes may be symbolic."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilemul._native import fast_constructor

Sizes = tuple[Any, ...]

_TOO_LARGE = 2**62


@fast_constructor
class Sliding(NamedTuple):
    """How the windows slide. All but `groups` have an entry for each axis."""

    stride: Sizes
    before: Sizes  # the padding at either end
    after: Sizes
    dilation: Sizes
    groups: int


def _per_axis(name: str, given: Any, rank: int, least: int) -> Sizes:
    if type(given) is int and least <= given < _TOO_LARGE:
        return (given,) * rank
    is_sequence = isinstance(given, (tuple, list)) or getattr(given, "ndim", 0) == 1
    values = tuple(given) if is_sequence else (given,)
    if len(values) not in (1, rank):
        raise ValueError(f"{name} needs one number, or one for each of {rank} axes, not {given!r}")
    for value in values:
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise TypeError(f"{name} takes only integers, not {given!r}")
        if not least <= value < _TOO_LARGE:
            raise ValueError(f"{name} must be at least {least} and below 2**62, not {given!r}")
    return tuple([operator.index(value) for value in values]) * (rank // len(values))


def sliding_of(
    weight: Sequence[Any], stride: Any, padding: Any, dilation: Any, groups: Any
) -> Sliding:
    """From the weight's shape, and options as `torch.nn.functional.conv2d` takes them."""
    rank = len(weight) - 2
    if not 1 <= rank <= 3:
        raise ValueError(
            f"weight must be (outputs, inputs, ...) with 1 to 3 axes of taps, not {tuple(weight)}"
        )
    stride = _per_axis("stride", stride, rank, 1)
    dilation = _per_axis("dilation", dilation, rank, 1)
    (groups,) = _per_axis("groups", groups, 1, 1)
    if not isinstance(padding, str):
        before = after = _per_axis("padding", padding, rank, 0)
    elif padding == "valid":
        before = after = (0,) * rank
    elif padding != "same":
        raise ValueError(f"padding must be numbers, 'same' or 'valid', not {padding!r}")
    elif max(stride) > 1:
        raise ValueError(f"padding='same' needs a stride of 1, not {stride}")
    else:
        both = [dilation[i] * (weight[i + 2] - 1) for i in range(rank)]
        before, after = tuple([n // 2 for n in both]), tuple([n - n // 2 for n in both])
    return Sliding(stride, before, after, dilation, groups)


def output_shape(
    x: Sequence[Any], weight: Sequence[Any], bias: Sequence[Any] | None, sliding: Sliding
) -> Sizes:
    """`x` has an axis for the batch."""
    x, weight, groups = tuple(x), tuple(weight), sliding.groups
    if len(x) != len(weight) or len(x) != len(sliding.stride) + 2:
        raise ValueError(
            f"x must be (batch, channels, ...), with as many axes as the weight {weight} or "
            f"without the first, not {x}"
        )
    if weight[0] % groups != 0:
        raise ValueError(f"groups={groups} does not divide the outputs of the weight {weight}")
    if x[1] != weight[1] * groups:
        raise ValueError(
            f"x has {x[1]} channels, but a weight of shape {weight} with groups={groups} takes "
            f"{weight[1] * groups}"
        )
    if bias is not None and (len(bias) != 1 or bias[0] != weight[0]):
        raise ValueError(f"bias must have shape ({weight[0]},), not {tuple(bias)}")
    sizes = []
    for i, (stride, before, after, dilation) in enumerate(zip(*sliding[:4], strict=True)):
        if weight[i + 2] < 1:
            raise ValueError(f"the weight has no taps: its shape is {weight}")
        padded, span = x[i + 2] + before + after, dilation * (weight[i + 2] - 1) + 1
        if padded < span:
            raise ValueError(
                f"the weight spans {span} along axis {i + 2} with its dilation, but x has only "
                f"{padded} there with its padding"
            )
        sizes.append((padded - span) // stride + 1)
    return x[0], weight[0], *sizes


def has_channels_last(shape: Sequence[Any], strides: Sequence[Any]) -> bool:
    """By the test with which PyTorch chooses the memory format of a result."""
    if len(shape) not in (4, 5) or strides[1] == 0:
        return False
    least = 0
    for axis in 1, *range(len(shape) - 1, 1, -1):
        if strides[axis] < least:
            return False
        least = strides[axis] * shape[axis]
    return bool(strides[0] >= least and least != strides[1])


def writes_channels_last(
    x: Sequence[Any], x_strides: Sequence[Any], weight: Sequence[Any], strides: Sequence[Any]
) -> bool:
    """With one axis, PyTorch makes x contiguous, and gives both an axis of size 1 before it."""
    if len(weight) == 3:
        strides = *strides[:2], weight[2] * strides[2], strides[2]
        return has_channels_last((*weight[:2], 1, weight[2]), strides)
    return has_channels_last(x, x_strides) or has_channels_last(weight, strides)


def axes_of_format(rank: int, channels_last: bool) -> list[int]:
    """Outermost first."""
    return [0, *range(2, rank), 1] if channels_last else list(range(rank))
