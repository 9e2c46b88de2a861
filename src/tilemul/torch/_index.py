"""Layouts as tensors, and back.

An operator may take only tensors and numbers, and a module's state must be tensors, so a layout
travels as an index: its block rows and block columns, (2, nblocks) int64. A compiled graph then
serves any layout. The lookup tables are built once, and live as long as the index does.
"""

from __future__ import annotations

import ast
import functools
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tilemul._sparse._layout import Layout

if TYPE_CHECKING:
    from tilemul._gpu._tables import Tables


class Pattern:
    """A checked index, with its tables for the CPU (in `layout`) and for the GPU."""

    def __init__(
        self, places: bytes, block: tuple[int, ...], shape: tuple[int, ...], device: torch.device
    ) -> None:
        rows, cols = np.frombuffer(places, np.int64).reshape(2, -1)
        self.layout = Layout.from_blocks(rows, cols, block, shape=shape)
        if not (np.array_equal(rows, self.layout.rows) and np.array_equal(cols, self.layout.cols)):
            raise ValueError("the index does not list its blocks in row-major order")
        self.device = device

    @functools.cached_property
    def tables(self) -> Tables:
        from tilemul._gpu._tables import Tables

        return Tables(self.layout, self.device)


class _Known(NamedTuple):
    stamp: tuple[Any, ...]
    places: bytes
    pattern: Pattern


_known: weakref.WeakKeyDictionary[torch.UntypedStorage, _Known] = weakref.WeakKeyDictionary()
_indices: dict[int, dict[torch.device, Tensor]] = {}  # by id(layout)
# For an index that is a fresh copy each time, as when saved tensors are offloaded.
_recent = functools.lru_cache(maxsize=16)(Pattern)


def pattern_of(index: Tensor, block: Sequence[int], shape: Sequence[int]) -> Pattern:
    if index.dtype != torch.int64 or index.ndim != 2 or index.shape[0] != 2:
        raise ValueError(
            f"an index is int64 of shape (2, nblocks), not {index.dtype} of {tuple(index.shape)}"
        )
    geometry = (tuple(block), tuple(shape))
    version = None if index.is_inference() else index._version
    stamp = (geometry, version, index.storage_offset(), index.shape, index.stride())
    storage = index.untyped_storage()
    known = _known.get(storage)
    # Reading a GPU's index would stall the host, so there its version has to do.
    if known and known.stamp == stamp and not index.is_cpu:
        return known.pattern
    places = index.cpu().numpy().tobytes()
    if known and known.stamp[0] == geometry and known.places == places:
        pattern = known.pattern
    else:
        pattern = _recent(places, *geometry, index.device)
    _known[storage] = _Known(stamp, places, pattern)
    return pattern


def new_index(layout: Layout, device: torch.device | str | None) -> Tensor:
    with torch.inference_mode(False):  # or it could not be saved for a later backward pass
        return torch.tensor(np.stack([layout.rows, layout.cols]), device=device)


@functools.lru_cache(maxsize=64)
def _decoded(places: str, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        numbers = np.frombuffer(b"".join(ast.literal_eval(places)), np.int64)
        return torch.tensor(numbers.reshape(2, -1), device=device)


@torch.library.custom_op("tilemul::index", mutates_args=())
def _index_in_graph(
    places: str, count: int, block: Sequence[int], shape: Sequence[int], device: torch.device
) -> Tensor:
    """The index of a layout that a compiled function was given, and holds as a constant."""
    index = _decoded(places, device)
    pattern_of(index, block, shape)
    copy = index.clone()  # an operator must not return a tensor that it keeps
    _known[copy.untyped_storage()] = _known[index.untyped_storage()]
    return copy


@_index_in_graph.register_fake
def _fake_index(
    places: str, count: int, block: Sequence[int], shape: Sequence[int], device: torch.device
) -> Tensor:
    return torch.empty((2, count), dtype=torch.int64, device=device)


def index_of(layout: Layout, device: torch.device) -> Tensor:
    """The index of a layout, shared by all calls that use it."""
    if torch.compiler.is_compiling():
        places = repr(layout._rows) + "," + repr(layout._cols)
        index: Tensor = _index_in_graph(places, layout.nblocks, layout.block, layout.shape, device)
        return index
    if id(layout) not in _indices:
        weakref.finalize(layout, _indices.pop, id(layout), None)
    by_device = _indices.setdefault(id(layout), {})
    if device not in by_device:
        index = new_index(layout, device)
        if type(index) is not Tensor:  # a tracer's stand-in
            return index
        by_device[device] = index
    return by_device[device]


def inside(index: Tensor, block: Sequence[int], shape: Sequence[int]) -> Tensor:
    """Which elements of each block lie within the matrix."""
    rows, cols = (
        index[side, :, None] * block[side] + torch.arange(block[side], device=index.device)
        < shape[side]
        for side in (0, 1)
    )
    return rows[:, :, None] & cols[:, None, :]


def without_overhang(values: Tensor, index: Tensor, shape: Sequence[int]) -> Tensor:
    """`values`, with zeros for whatever they hold beyond a ragged edge."""
    block = values.shape[1:]
    if shape[0] % block[0] == 0 and shape[1] % block[1] == 0:
        return values
    return torch.where(inside(index, block, shape), values, 0)
