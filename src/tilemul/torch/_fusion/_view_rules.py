"""The rules of operators that make views, copy, cast and concatenate."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilemul.torch._fusion import _caches
from tilemul.torch._fusion._builtins import stands_for
from tilemul.torch._fusion._graph import FLOATS, Rows, Term, copied, copy_into, graph, load
from tilemul.torch._fusion._operators import rule
from tilemul.torch._fusion._sizes import Extent, Size, is_attribute, same
from tilemul.torch._fusion._tensors import TracedTensor, view_of
from tilemul.torch._fusion._views import Extents, View, memory_order, need

stands_for(Tensor.T)(lambda x: x.permute(*reversed(range(x.ndim))))
stands_for(Tensor.mT)(lambda x: x.transpose(-2, -1))
stands_for(Tensor.data)(lambda x: x.detach())


def _whole(x: Any) -> Extent:
    need(type(x) is not bool)
    return x if type(x) is Size else operator.index(x)


def sizes_in(arguments: Sequence[Any]) -> Extents:
    """Given one by one, or as a sequence."""
    is_nested = len(arguments) == 1 and isinstance(arguments[0], (tuple, list))
    return tuple(map(_whole, arguments[0] if is_nested else arguments))


def _completed(shape: Extents, old: Extents) -> Extents:
    """With its -1 inferred, and a guard that the numbers of elements agree."""
    # An attribute, such as the features of a head, is taken for a constant, which can be factored.
    for size in shape:
        if is_attribute(size):
            int(size)
    free = [i for i, size in enumerate(shape) if size < 0]
    new = [size for i, size in enumerate(shape) if i not in free]
    need(all(size > 0 for size in (*new, *old)) and all(shape[i] == -1 for i in free))
    need(len(free) <= 1)
    left, rest_of_new = list(old), []
    for size in new:  # equal factors would hide what the guard says about the others
        if matches := [i for i, x in enumerate(left) if same(x, size)]:
            del left[matches[0]]
        else:
            rest_of_new.append(size)
    elements, known = math.prod(left), math.prod(rest_of_new)
    rest = elements // known if free else 1
    need(rest * known == elements)
    return tuple(rest if i in free else size for i, size in enumerate(shape))


def reshaped(view: View, shape: Extents) -> View:
    """A copy if it has to be."""
    shape = _completed(shape, view.shape)
    result = view.reshaped(shape) or copied(view).reshaped(shape)
    assert result is not None
    return result


def _result(x: TracedTensor, view: View) -> Any:
    return x.alias(view) if view.buffer is x.view.buffer else view


@rule("view")
def _view(x: Any, *sizes: Any) -> Any:
    need(sizes)
    view = view_of(x).reshaped(_completed(sizes_in(sizes), x.view.shape))
    need(view)
    return x.alias(view)


@rule("reshape")
def _reshape(x: Any, *sizes: Any, shape: Any = None) -> Any:
    need(bool(sizes) != (shape is not None))
    return _result(x, reshaped(view_of(x), sizes_in(sizes or [shape])))


@rule("view_as")
def _view_as(x: Any, other: Any) -> Any:
    return _view(x, view_of(other).shape)


@rule("reshape_as")
def _reshape_as(x: Any, other: Any) -> Any:
    return _reshape(x, view_of(other).shape)


@rule("flatten")
def _flatten(x: Any, start_dim: Any = 0, end_dim: Any = -1) -> Any:
    first, last, shape = view_of(x).axis(start_dim), x.view.axis(end_dim), x.view.shape
    need(first <= last)
    merged = math.prod(shape[first : last + 1])
    return x if first == last else _reshape(x, (*shape[:first], merged, *shape[last + 1 :]))


@rule("unflatten")
def _unflatten(x: Any, dim: Any, sizes: Any) -> Any:
    axis, shape = view_of(x).axis(dim), x.view.shape
    need(sizes)
    inner = _completed(sizes_in([sizes]), shape[axis : axis + 1])
    return _view(x, (*shape[:axis], *inner, *shape[axis + 1 :]))


@rule("permute")
def _permute(x: Any, *dims: Any) -> Any:
    order = [view_of(x).axis(dim) for dim in sizes_in(dims)]
    need(sorted(order) == list(range(x.view.rank)))
    return x.alias(x.view.permuted(order))


@rule("transpose swapaxes swapdims")
def _transpose(x: Any, dim0: Any, dim1: Any) -> Any:
    order, a, b = list(range(view_of(x).rank)), x.view.axis(dim0), x.view.axis(dim1)
    order[a], order[b] = b, a
    return x.alias(x.view.permuted(order))


@rule("t")
def _t(x: Any) -> Any:
    need(view_of(x).rank == 2)
    return _transpose(x, 0, 1)


@rule("unsqueeze")
def _unsqueeze(x: Any, dim: Any) -> Any:
    return x.alias(view_of(x).unsqueezed(x.view.axis(dim, more=1)))


@rule("squeeze")
def _squeeze(x: Any, dim: Any = None) -> Any:
    view = view_of(x)
    axes = range(view.rank) if dim is None else [view.axis(dim)]
    kept = [i for i in range(view.rank) if not (i in axes and view.shape[i] == 1)]
    return x.alias(view.permuted(kept))


@rule("expand broadcast_to")
def _expand(x: Any, *sizes: Any) -> Any:
    view, shape = view_of(x), list(sizes_in(sizes))
    for i in range(-len(shape), 0):
        if shape[i] < 0:
            need(shape[i] == -1 and -i <= view.rank)
            shape[i] = view.shape[i]
    return x.alias(view.expanded(shape))


@rule("expand_as")
def _expand_as(x: Any, other: Any) -> Any:
    return _expand(x, view_of(other).shape)


def _index(index: Any, size: Extent) -> Extent:
    place = _whole(index)
    need(-size <= place < size)
    return place + size if place < 0 else place


def _clamped(bound: Extent, size: Extent) -> Extent:
    if bound < 0:
        return 0 if bound < -size else bound + size
    return size if bound > size else bound


def _sliced(view: View, axis: int, part: slice) -> View:
    size, step = view.shape[axis], 1 if part.step is None else operator.index(part.step)
    need(step > 0)
    start = 0 if part.start is None else _clamped(_whole(part.start), size)
    stop = size if part.stop is None else _clamped(_whole(part.stop), size)
    length = (stop - start + step - 1) // step if stop > start else 0
    return view.narrowed(axis, start, length, step)


@rule("__getitem__")
def _getitem(x: Any, index: Any) -> Any:
    view, parts = view_of(x), list(index) if type(index) is tuple else [index]
    ellipses = [i for i, part in enumerate(parts) if part is Ellipsis]
    missing = view.rank - sum(part is not None and part is not Ellipsis for part in parts)
    need(len(ellipses) <= 1 and missing >= 0)
    if ellipses:
        parts[ellipses[0] : ellipses[0] + 1] = [slice(None)] * missing
    axis = 0
    for part in parts:
        if part is None:
            view, axis = view.unsqueezed(axis), axis + 1
        elif type(part) is slice:
            view, axis = _sliced(view, axis, part), axis + 1
        else:
            view = view.selected(axis, _index(part, view.shape[axis]))
    return x.alias(view)


@rule("select")
def _select(x: Any, dim: Any, index: Any) -> Any:
    axis = view_of(x).axis(dim)
    return x.alias(x.view.selected(axis, _index(index, x.view.shape[axis])))


@rule("narrow")
def _narrow(x: Any, dim: Any, start: Any, length: Any) -> Any:
    axis = view_of(x).axis(dim)
    first, length = _index(start, x.view.shape[axis]), _whole(length)
    need(0 <= length <= x.view.shape[axis] - first)
    return x.alias(x.view.narrowed(axis, first, length))


@rule("unbind")
def _unbind(x: Any, dim: Any = 0) -> Any:
    return tuple(_select(x, dim, i) for i in range(view_of(x).shape[x.view.axis(dim)]))


@rule("split_with_sizes")
def _split_with_sizes(x: Any, split_sizes: Any, dim: Any = 0) -> Any:
    axis, sizes = view_of(x).axis(dim), sizes_in([split_sizes])
    need(all(size >= 0 for size in sizes) and sum(sizes) == x.view.shape[axis])
    starts = [sum(sizes[:i]) for i in range(len(sizes))]
    return tuple(x.alias(x.view.narrowed(axis, *part)) for part in zip(starts, sizes, strict=True))


@rule("split")
def _split(x: Any, split_size: Any, dim: Any = 0) -> Any:
    size, each = view_of(x).shape[x.view.axis(dim)], _whole(split_size)
    need(size > 0 and each > 0)
    whole = int((size - 1) // each)
    return _split_with_sizes(x, [each] * whole + [size - whole * each], dim)


@rule("chunk")
def _chunk(x: Any, chunks: Any, dim: Any = 0) -> Any:
    need((count := operator.index(chunks)) > 0)
    return _split(x, (view_of(x).shape[x.view.axis(dim)] + count - 1) // count, dim)


@rule("detach")
def _detach(x: Any) -> Any:
    need(not view_of(x).buffer.is_shared)  # or its views may need gradients
    return x.alias(x.view)


@rule("contiguous")
def _contiguous(x: Any, memory_format: Any = torch.contiguous_format) -> Any:
    need(memory_format is torch.contiguous_format)
    return x if view_of(x).is_contiguous() else copied(x.view)


@rule("clone")
def _clone(x: Any, *, memory_format: Any = None) -> Any:
    need(memory_format in (None, torch.preserve_format, torch.contiguous_format))
    view, is_plain = view_of(x), memory_format is torch.contiguous_format
    return copied(view, None if is_plain else memory_order(view.shape, [view]))


def _concatenated(out: View, parts: Sequence[View], axis: int) -> View:
    if axis == out.rank - 1 and not any(same(part.shape[-1], 1) for part in parts):
        graph().add(Rows(out, Term("concatenate", out.shape[-1], tuple(map(load, parts)))))
        return out
    start: Extent = 0
    for part in parts:
        long_axes = [i for i in range(out.rank) if not same(part.shape[i], 1)] or [0]
        copy_into(out.narrowed(axis, start, part.shape[axis]), part, long_axes[-1])
        start += part.shape[axis]
    return out


def _joined_shape(parts: Sequence[View], axis: int) -> Extents:
    first = parts[0]
    for part in parts:
        need(part.rank == first.rank and part.dtype is first.dtype and first.dtype in FLOATS)
        need(all(i == axis or part.shape[i] == first.shape[i] for i in range(first.rank)))
    # PyTorch's result is channels last if all the parts are.
    need(not all(part.is_channels_last() for part in parts))
    total = sum(part.shape[axis] for part in parts)
    return (*first.shape[:axis], total, *first.shape[axis + 1 :])


@rule("cat concat concatenate")
def _cat(tensors: Any, dim: Any = 0) -> Any:
    need(type(tensors) in (tuple, list))
    views = [view_of(x) for x in tensors]
    need(len({view.dtype for view in views}) == 1)
    parts = [view for view in views if not (view.rank == 1 and view.shape[0] == 0)]
    need(parts)
    shape = _joined_shape(parts, axis := parts[0].axis(dim))
    if len(parts) == len(views) == 2 and _caches.can_extend(tensors[0], axis):
        out = _caches.extend(tensors[0], axis, shape)
        copy_into(out.narrowed(axis, parts[0].shape[axis], parts[1].shape[axis]), parts[1])
        return out
    return _concatenated(graph().new(shape, parts[0].dtype), parts, axis)


@rule("stack")
def _stack(tensors: Any, dim: Any = 0) -> Any:
    need(type(tensors) in (tuple, list) and tensors)
    axis = view_of(tensors[0]).axis(dim, more=1)
    need(all(view_of(x).rank == tensors[0].view.rank for x in tensors))
    need(not tensors[0].view.is_channels_last())
    parts = [x.view.unsqueezed(axis) for x in tensors]
    return _concatenated(graph().new(_joined_shape(parts, axis), parts[0].dtype), parts, axis)
