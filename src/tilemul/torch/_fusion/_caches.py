"""`cache.keys = torch.cat([cache.keys, new])`, without copying what the cache holds already.

The result has spare room along that axis. The next call appends there, unless anything but the
cache can still see that memory.
"""

from __future__ import annotations

import math
import sys

import torch
from torch import Tensor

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


def alias(tensor: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Tensor:
    """Unlike a view, it keeps no base alive, which would count as another user of the memory."""
    start = tensor.storage_offset() + offset
    return tensor.new_empty(0).set_(tensor.untyped_storage(), start, shape, strides)


def extended(old: Tensor, unshared: object, axis: int, shape: tuple[int, ...]) -> Tensor:
    """A tensor of this shape that starts as `old` does, in C order but for spare room along `axis`.

    `unshared` has as many references as `old` does if only the cache holds that.
    """
    storage, strides = old.untyped_storage(), old.stride()
    inner = math.prod(shape[axis + 1 :])
    capacity = storage.nbytes() // (old.itemsize * inner * math.prod(shape[:axis]))
    room = (*shape[:axis], capacity, *shape[axis + 1 :])
    start = old.storage_offset()
    if (
        start + shape[axis] * inner < capacity * inner
        and strides == dense_strides(room, range(len(room)))
        and sys.getrefcount(old) == sys.getrefcount(unshared)
        and old._use_count() == 1
        and _storage_users(storage._cdata) == 2  # the tensor, and `storage`
        and storage.resizable()
        and not storage.is_shared()
    ):
        return old.new_empty(0).set_(storage, start, shape, strides)

    capacity = shape[axis] + shape[axis] // _SPARE_PARTS + _LEAST_SPARE
    # The spare room is zeroed, as `torch.save` writes all of a storage.
    whole = old.new_zeros((*shape[:axis], capacity, *shape[axis + 1 :]))
    whole.narrow(axis, 0, old.shape[axis]).copy_(old)
    return alias(whole, shape, whole.stride(), 0)


def can_extend(old: TracedTensor, axis: int) -> bool:
    """A guess, which `are_all_replaced` checks once the code has run."""
    buffer = old.view.buffer
    is_whole = old.view is buffer.layout and buffer.level == 0 and not buffer.is_static
    is_new = all(old is not each for each, _ in graph().extended)
    has_rows = 0 < axis < old.view.rank - 1 and all(size > 0 for size in old.view.shape)
    is_open = script().committed_level is None
    return graph().extends_caches and is_open and is_whole and is_new and has_rows


def extend(old: TracedTensor, axis: int, shape: Extents) -> View:
    level, sizes = graph().level, "".join(f"{source(size)}, " for size in shape)
    unshared = script().read(f"{script().read('[object()]')}[0]")
    name = script().assign(f"extended({old.name}, {unshared}, {axis}, ({sizes}))", level)
    inner = math.prod(shape[axis + 1 :])
    rows = f"{name}.stride({axis - 1}) // {source(inner)}"
    capacity = new_size(rows, hint(shape[axis]) + _LEAST_SPARE, level, is_positive=True)
    room = (*shape[:axis], capacity, *shape[axis + 1 :])
    buffer = Buffer(old.view.dtype, None, level, name, is_given=True, is_shared=True)
    buffer.layout = View(buffer, shape, dense_strides(room, range(len(room))))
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
