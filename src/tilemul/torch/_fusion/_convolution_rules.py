"""The rules of a convolutional network's operators: convolution, BatchNorm and pooling."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from tilemul._rules._convolution import (
    Sliding,
    axes_of_format,
    output_shape,
    sliding_of,
    writes_channels_last,
)
from tilemul.torch._fusion._formulas import broadcast_rows, check_rows_pay, emit, number
from tilemul.torch._fusion._graph import FLOATS, Product, Rows, Term, graph, load, row_axis, term
from tilemul.torch._fusion._operators import rule
from tilemul.torch._fusion._script import refuse
from tilemul.torch._fusion._sizes import Size, same
from tilemul.torch._fusion._tensors import TracedTensor, view_of
from tilemul.torch._fusion._view_rules import sizes_in
from tilemul.torch._fusion._views import Extents, UnsupportedError, View, need
from tilemul.torch._weights import _amx
from tilemul.torch._weights._convolving import can_fill_border, padded_strides, sliding_with_border

_MOST_POOLED = 1024  # elements of one window, which must fit a cache block


def _plain(option: Any) -> Any:
    """Options are taken for constants."""
    if isinstance(option, (tuple, list)):
        return tuple(map(_plain, option))
    need(type(option) in (int, str, Size))
    return option if type(option) is str else operator.index(option)


def _weight(tensor: Any) -> View:
    need(type(tensor) is TracedTensor)
    view: View = tensor.as_weight()
    return view


def _new(shape: Extents, dtype: torch.dtype, channels_last: bool) -> View:
    return graph().new(shape, dtype, axes_of_format(len(shape), channels_last))


def convolution(
    input: Any, weight: Any, bias: Any, options: Sequence[Any], border: str = "constant"
) -> View:
    """`options` are the stride, the padding, the dilation and the groups. With a border, the
    padding is as `F.pad` takes it."""
    x, w = view_of(input), view_of(weight)
    operands = [x, w] if bias is None else [x, w, view_of(bias)]
    need(x.dtype in FLOATS and all(view.dtype is x.dtype for view in operands))
    if x.dtype in _amx.TYPES:
        refuse("PyTorch multiplies this type faster, with AMX")
    try:
        read = sliding_of if border == "constant" else sliding_with_border
        sliding = read(_plain(w.shape), *map(_plain, options))
        shape = output_shape(x.shape, w.shape, None if bias is None else operands[2].shape, sliding)
    except ValueError:
        raise UnsupportedError from None
    need(border == "constant" or can_fill_border(x.shape, sliding))
    strides = padded_strides(x.strides, border)
    channels_last = writes_channels_last(x.shape, strides, w.shape, w.strides)
    need(not (channels_last and x.rank == 5))  # PyTorch's format then depends on its kernel
    named = {"sliding": sliding, "border": border, "activation": None}
    return graph().add(Product(_new(shape, x.dtype, channels_last), "convolution", operands, named))


def _convolution_rule(rank: int) -> None:
    @rule(f"conv{rank}d")
    def apply(
        input: Any,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: Any = 1,
    ) -> View:
        need(view_of(weight).rank == rank + 2)
        return convolution(input, weight, bias, (stride, padding, dilation, groups))


def _for_each_channel(formula: Term) -> View:
    out = graph().new((formula.length,), torch.float32)
    return graph().add(Rows(out, formula))


@rule("batch_norm")
def _batch_norm(
    input: Any,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    training: Any,
    momentum: Any,
    eps: Any,
    cudnn_enabled: Any,
) -> View:
    """As PyTorch does, it first turns the parameters into a scale and a shift."""
    x = view_of(input)
    need(training is False and x.rank >= 2 and x.dtype in FLOATS)
    mean, variance = _weight(running_mean), _weight(running_var)
    gain, offset = (None if each is None else _weight(each) for each in (weight, bias))
    for view in filter(None, (mean, variance, gain, offset)):
        need(view.rank == 1 and view.shape[0] == x.shape[1] and view.dtype is mean.dtype)
    need(mean.dtype in (x.dtype, torch.float32))
    factor = term("rsqrt", load(variance) + number(eps))
    scale = _for_each_channel(factor if gain is None else factor * load(gain))
    centre = load(mean) * load(scale)
    shift = _for_each_channel(term("negate", centre) if offset is None else load(offset) - centre)

    out = _new(x.shape, x.dtype, not x.is_contiguous() and x.is_channels_last())
    check_rows_pay(out.shape, axis := row_axis(out))
    by_channel = [
        view.like((*view.shape, *[1] * (x.rank - 2)), (1, *[0] * (x.rank - 2)))
        for view in (scale, shift)
    ]
    values, factors, terms = (broadcast_rows(view, x.shape, axis) for view in (x, *by_channel))
    emit(out, axis, values * factors + terms)
    node = graph().nodes[-1]
    assert isinstance(node, Rows)
    node.by_channel = scale, shift
    return out


def _pooled(
    x: View, window: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: Any, is_max: bool
) -> View:
    """The largest of each window, or its sum in float32."""
    need(x.dtype in FLOATS and type(ceil_mode) is bool)
    rank, window = x.rank - 2, _plain(window)
    taps = window if type(window) is tuple else (window,)
    need(len(taps) in (1, rank) and all(type(n) is int and n > 0 for n in taps))
    taps = taps * (rank // len(taps))
    need(math.prod(taps) <= _MOST_POOLED and type(padding := _plain(padding)) is not str)
    weight = x.shape[1], 1, *taps
    try:
        strides = taps if stride is None or _plain(stride) == () else _plain(stride)
        sliding = sliding_of(weight, strides, padding, _plain(dilation), 1)
        need(all(2 * pad <= n for pad, n in zip(sliding.before, taps, strict=True)))
        shape = list(output_shape((*x.shape[:1], 1, *x.shape[2:]), weight, None, sliding))
    except ValueError:
        raise UnsupportedError from None
    for i, (step, pad, _, gap) in enumerate(zip(*sliding[:4], strict=True), 2):
        # With `ceil_mode`, a last window may hang over the padding, if it starts before that.
        end = (shape[i] - 1) * step + (taps[i - 2] - 1) * gap + 1
        if ceil_mode and end < x.shape[i] + 2 * pad and shape[i] * step < x.shape[i] + pad:
            need(is_max)
            shape[i] += 1
    out = _new(tuple(shape), x.dtype if is_max else torch.float32, x.is_channels_last())
    options = {"taps": taps, "sliding": sliding, "is_max": is_max}
    return graph().add(Product(out, "pooling", [x], options))


def _mean_of_windows(x: View, sums: View, count: Any) -> View:
    out = _new(sums.shape, x.dtype, x.is_channels_last())
    axis = row_axis(out)
    return emit(out, axis, load(sums.with_last(axis)) / count)


def _pooling_rules(rank: int) -> None:
    def images(input: Any) -> View:
        need(view_of(input).rank == rank + 2)
        view: View = input.view
        return view

    @rule(f"max_pool{rank}d")
    def max_pool(
        input: Any,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: Any = False,
    ) -> View:
        x = images(input)
        need(rank > 1 or x.is_contiguous())
        return _pooled(x, kernel_size, stride, padding, dilation, ceil_mode, is_max=True)

    @rule(f"avg_pool{rank}d")
    def avg_pool(
        input: Any,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: Any = False,
        count_include_pad: Any = True,
        divisor_override: Any = None,
    ) -> View:
        x = images(input)
        need((rank > 1 or x.is_contiguous()) and (rank < 3 or x.dtype is torch.float32))
        sums = _pooled(x, kernel_size, stride, padding, 1, ceil_mode, is_max=False)
        node = graph().nodes[-1]
        assert isinstance(node, Product)
        taps, sliding = node.options["taps"], node.options["sliding"]
        need(divisor_override is None and (count_include_pad is True or not any(sliding.before)))
        need(rank < 3 or all(size >= n for size, n in zip(x.shape[2:], taps, strict=True)))
        return _mean_of_windows(x, sums, math.prod(taps))


@rule("adaptive_avg_pool2d")
def _adaptive_avg_pool(input: Any, output_size: Any) -> View:
    """Only to one number for each channel."""
    x, sizes = view_of(input), sizes_in([output_size])
    need(x.rank == 4 and x.dtype in FLOATS and len(sizes) in (1, 2) and all(n == 1 for n in sizes))
    count = x.shape[2] * x.shape[3]
    if same(x.strides[1], 1) and x.is_channels_last():
        sums = _new((*x.shape[:2], 1, 1), torch.float32, channels_last=True)
        options = {"taps": None, "sliding": Sliding((1, 1), (0, 0), (0, 0), (1, 1), 1)}
        graph().add(Product(sums, "pooling", [x], options | {"is_max": False}))
        return _mean_of_windows(x, sums, count)
    need(x.is_contiguous())
    out = graph().new((*x.shape[:2], 1, 1), x.dtype)
    planes = x.like((*x.shape[:2], count), (*x.strides[:2], 1))
    emit(out.selected(3, 0), 2, load(planes).mean())
    return out


for _rank in 1, 2, 3:
    _convolution_rule(_rank)
    _pooling_rules(_rank)
