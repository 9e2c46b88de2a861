"""`cache.keys = torch.cat([cache.keys, new])`, without copying what the cache holds already.

The result has spare room along that axis. The next call appends there, unless anything but the
cache can still see that memory.
"""

from __future__ import annotations

import math
import sys

import torch
from torch import Tensor

from tilemul._rules._geometry import Shape
from tilemul.torch._fusion._containers import Container
from tilemul.torch._fusion._graph import graph
from tilemul.torch._fusion._objects import Proxy, traced_of, tracer
from tilemul.torch._fusion._script import script
from tilemul.torch._fusion._sizes import hint, new_size, source
from tilemul.torch._fusion._tensors import TracedTensor
from tilemul.torch._fusion._values import mapped
from tilemul.torch._fusion._views import Buffer, Extents, View, dense_strides

_LEAST_SPARE, _SPARE_PARTS = 32, 4  # it grows by one part in so many, and by so many rows more

_storage_users = torch._C._storage_Use_Count


def alias(tensor: Tensor, shape: Shape, strides: Shape, offset: int) -> Tensor:
    """Unlike a view, it keeps no base alive, which would count as another user of the memory."""
    return tensor.data.as_strided_(shape, strides, tensor.storage_offset() + offset)


def extended(
    old: Tensor,
    unshared: object,
    axis: int,
    shape: Shape,
    strides: Shape,
    capacity: int,
    count: int,
) -> tuple[Tensor, int]:
    """A tensor of this shape that starts as `old` does, in C order but for spare room along `axis`;
    and how long that axis could be. Each of PyTorch's functions that it calls is out of the caches.

    `unshared` has as many references as `old` does if only the cache holds that. `capacity` is what
    the `strides` of `old` leave room for, or 0, and all of that has `count` elements.
    """
    if shape[axis] < capacity and sys.getrefcount(old) == sys.getrefcount(unshared):
        storage, start = old.untyped_storage(), old.storage_offset()
        if (
            start + shape[axis] * strides[axis] < strides[axis - 1]
            and _storage_users(storage._cdata) == 2  # the tensor, and `storage`
            and old._use_count() == 1  # type: ignore[attr-defined]
            and storage.nbytes() == count * old.itemsize
            and storage.resizable()  # or the memory is another library's
            and not storage.is_shared()
        ):
            try:
                return old.data.as_strided_(shape, strides, start), capacity
            except RuntimeError:  # it was made in inference mode, which has ended
                pass

    capacity = shape[axis] + shape[axis] // _SPARE_PARTS + _LEAST_SPARE
    # The spare room is zeroed, as `torch.save` writes all of a storage.
    whole = old.new_zeros((*shape[:axis], capacity, *shape[axis + 1 :]))
    whole.narrow(axis, 0, old.shape[axis]).copy_(old)
    return whole.as_strided_(shape, whole.stride()), capacity


def can_extend(old: TracedTensor, axis: int) -> bool:
    """A guess, which `are_all_replaced` checks once the code has run."""
    buffer = old.view.buffer
    is_whole = old.view is buffer.layout and buffer.level == 0 and not buffer.is_static
    is_new = all(old is not each for each, _ in graph().extended)
    has_rows = 0 < axis < old.view.rank - 1 and all(size > 0 for size in old.view.shape)
    is_open = script().committed_level is None
    return graph().extends_caches and is_open and is_whole and is_new and has_rows


def _tuple_source(sizes: Extents) -> str:
    return f"({''.join(f'{source(size)}, ' for size in sizes)})"


def extend(old: TracedTensor, axis: int, shape: Extents) -> View:
    level, strides, order = graph().level, old.view.strides, range(len(shape))
    row = math.prod(shape[axis + 1 :])
    rows = new_size(f"{source(strides[axis - 1])} // ({source(row)})", 1, level)
    before = (*shape[:axis], rows, *shape[axis + 1 :])  # if `old` has spare room
    found = script().assign(_tuple_source(strides), level)
    has_room = f"{found} == {_tuple_source(dense_strides(before, order))}"
    unshared = script().read(f"{script().read('[object()]')}[0]")
    arguments = [old.name, unshared, str(axis), _tuple_source(shape), found]
    arguments += [f"{source(rows)} * ({has_room})", source(math.prod(before))]
    name, capacity = script().new_variable(), script().new_variable()
    script().levels[level].append(f"{name}, {capacity} = extended({', '.join(arguments)})")
    length = new_size(capacity, hint(shape[axis]) + _LEAST_SPARE, level, is_positive=True)
    room = (*shape[:axis], length, *shape[axis + 1 :])
    buffer = Buffer(old.view.dtype, None, level, name, is_given=True, is_shared=True)
    buffer.layout = View(buffer, shape, dense_strides(room, order))
    graph().extended.append((old, buffer))
    return buffer.layout


def _buffer_of(value: object) -> Buffer | None:
    traced = traced_of(value) if type(value) is Proxy else value
    return traced.buffer_if_looked_at() if type(traced) is TracedTensor else None


def are_all_replaced(result: object) -> bool:
    """Whether each longer tensor has taken the place of the one whose memory it may share, and
    nothing else has got hold of that."""
    kept: list[object] = [*graph().passed]
    mapped((result, [values for _, values in tracer().changes]), kept.append)
    replaced = {
        (_buffer_of(old), _buffer_of(container.get(key)))
        for container in [*tracer().known.values()]
        if isinstance(container, Container) and container.written
        for key, old in [*container.found]
    }
    return all(
        (old.view.buffer, longer) in replaced
        and old.view.buffer not in map(_buffer_of, kept)
        and script().committed_level is None
        for old, longer in graph().extended
    )
