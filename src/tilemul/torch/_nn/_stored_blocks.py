"""The blocks of a sparse layer: where they lie, how they move, and how they are saved."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from tilemul._sparse._layout import Layout, check_layout
from tilemul.torch._nn import _averages, _label
from tilemul.torch._nn._moving import Move, owns_memory, renew
from tilemul.torch._ops import _tables
from tilemul.torch._ops._backend import backend_for, is_for_gpu
from tilemul.torch._ops._index import (
    address_of,
    has_data,
    new_index,
    pattern_of,
)

STATE_FORMAT = 1
TABLES = "_tables"


class StoredBlocks(nn.Module):
    in_features: int
    out_features: int
    values: nn.Parameter
    index: Tensor  # the block rows and block columns
    geometry: Tensor  # the state's format, out_features, in_features
    _layout: Layout
    gate: nn.Parameter | None
    _direct: Any = None  # the product on this layout, once it is known
    _probe: Tensor | None
    _on_load: weakref.WeakMethod[Callable[..., None]] | None = None  # set by Rewiring
    _lent: int | None = None  # the address of the values in the latest state dict

    @property
    def layout(self) -> Layout:
        """Which blocks are stored. If another is assigned, common blocks keep their values."""
        # The buffer is the truth: DistributedDataParallel, for one, overwrites it.
        if has_data(self.index):
            is_flat = self.values.ndim != 3  # as FullyShardedDataParallel leaves it
            block = self._layout.block if is_flat else self.values.shape[1:]
            layout = pattern_of(self.index, block, self._shape).layout
            if layout != self._layout:
                self._layout = copy.copy(layout)  # which leaves the pattern's tables behind
        return self._layout

    @layout.setter
    def layout(self, layout: Layout) -> None:
        check_layout(layout)
        _averages.forget(self)
        if layout != self.layout:
            self._move_to(layout)

    @property
    def _shape(self) -> tuple[int, int]:
        return self.out_features, self.in_features

    @property
    def _gpu_tables(self) -> Tensor | None:
        """On a GPU, a buffer outside the state. There, blocks move within the memory that they
        have, so that a CUDA graph follows them."""
        return self._buffers.get(TABLES)

    def _block_parameters(self) -> list[tuple[nn.Parameter, float]]:
        """Each with what a new block starts at. With both at zero, neither would ever learn."""
        return [(self.values, 0)] if self.gate is None else [(self.values, 0), (self.gate, 1)]

    def _check_movable(self) -> None:
        if getattr(self, "_is_fsdp_managed_module", False) or hasattr(self.values, "device_mesh"):
            raise NotImplementedError(
                "the blocks of a layer that is sharded, as by FSDP, cannot move: "
                "to rewire on several ranks, use DistributedDataParallel"
            )

    @torch.inference_mode(False)
    @torch.no_grad()
    def _move_to(self, layout: Layout) -> Move:
        self._check_movable()
        if not all(isinstance(x, nn.Parameter) for x, _ in self._block_parameters()):
            raise NotImplementedError("the blocks of a parametrized layer cannot move")
        move = Move(self.layout, layout)
        moved = [
            (x, move(x, start), None if x.grad is None else move(x.grad, 0))
            for x, start in self._block_parameters()
        ]
        self._make_room_for(layout)
        for parameter, data, grad in moved:
            parameter.copy_(data).grad = self._in_place(parameter.grad, grad)
        return move

    def _in_place(self, old: Tensor | None, new: Tensor | None) -> Tensor | None:
        """`new`, but on a GPU in the memory of `old`, if it fits."""
        if self._gpu_tables is None or old is None or new is None or old.shape != new.shape:
            return new
        return old.detach().copy_(new)

    def _make_room_for(self, layout: Layout) -> None:
        """Whoever holds the index and the values, as objects or as a state dict's memory, must find
        the old layer or the new one. So the objects stay, and both get new memory, or neither."""
        parameters, index = self._block_parameters(), new_index(layout, self.index.device)
        is_alike = layout._values_shape == self.values.shape
        is_free = self._gpu_tables is None and all(
            has_data(x) and owns_memory(x) for x, _ in parameters
        )
        stays = is_alike and not is_free
        if not stays:
            for (parameter, start), rank in zip(parameters, (3, 1), strict=False):
                old, shape = parameter.detach(), layout._values_shape[:rank]
                with torch.inference_mode(False):
                    new = old.clone() if old.shape == shape else old.new_full(shape, start)
                renew(parameter, new)
        if stays and self._lent in (None, _plain_address(self.values)):
            self.index.copy_(index)
        else:
            self.index.data = index
        self._note_layout(layout)

    def _set_layout(self, layout: Layout) -> None:
        self.index = new_index(layout, self.values.device)
        self.geometry = self.index.new_tensor([STATE_FORMAT, *self._shape])
        self._note_layout(layout)

    def _note_layout(self, layout: Layout) -> None:
        self._layout, self._direct = layout, None
        if not self._is_on_gpu():
            self._buffers.pop(TABLES, None)
        elif not _tables.refilled(self._gpu_tables, self.index, layout):
            _tables.vouch(self.index, self._new_tables(), layout)

    def _is_on_gpu(self) -> bool:
        return has_data(self.index) and is_for_gpu(self.index.device)

    def _new_tables(self) -> Tensor:
        device = self.index.device
        tables: Tensor = backend_for(device).new_tables(self._layout, device, False)
        self.register_buffer(TABLES, tables, persistent=False)
        return tables

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        layout, index = self.layout, self.index
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if self.index is not index:  # moved, or lost to `to_empty` or `type`
            self._set_layout(layout)
        self._probe = None
        _averages.excuse(self)
        return self

    def __getstate__(self) -> dict[str, Any]:
        state = {**super().__getstate__(), "_probe": None, "_direct": None}  # type: ignore[no-untyped-call]
        state["_buffers"] = {name: x for name, x in self._buffers.items() if name != TABLES}
        return {name: x for name, x in state.items() if name not in ("_on_load", "_lent")}

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = memo[id(self)] = object.__new__(type(self))
        kind: Any = type_before_parametrizations(self)  # a parametrized class refuses to give it
        twin.__setstate__(copy.deepcopy(kind.__getstate__(self), memo))
        _averages.watch(twin)
        return twin

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if self.index.is_cpu and not self.index.is_shared():
            self.index = self.index.clone()  # writes to a file's memory could not be noticed
        if self._is_on_gpu():
            self._new_tables()  # which their first use checks against the index
        _averages.teach_averaged_model(StoredBlocks)

    def _save_to_state_dict(self, state: Any, prefix: str, keep_vars: bool) -> None:
        self._lent = _plain_address(self.values)
        super()._save_to_state_dict(state, prefix, keep_vars)
        _label.save(self._shape, state, prefix)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        *_, errors = args
        _label.discard(state_dict, prefix)
        try:
            layout = self._saved_layout(state_dict, prefix)
        except ValueError as error:
            errors.append(f"cannot load {prefix}values: {error}")
            return
        if layout is None:
            return super()._load_from_state_dict(state_dict, prefix, *args)
        try:
            old = self.layout
        except ValueError:  # the index is damaged, which a load mends
            old = self._layout
        if layout != old:
            self._make_room_for(layout)
        self._probe = None
        super()._load_from_state_dict(state_dict, prefix, *args)
        if self._gpu_tables is not None or self._is_on_gpu():  # the index may be another tensor
            self._note_layout(layout)
        _averages.watch(self)
        if self._on_load and (tell_rewiring := self._on_load()):
            tell_rewiring(self, old)

    def _saved_layout(self, state: dict[str, Tensor], prefix: str) -> Layout | None:
        """The layout in a state, checked before anything is changed."""
        index, values = state.get(prefix + "index"), state.get(prefix + "values")
        if index is None:
            return None
        if values is None or values.ndim != 3 or len(values) != index.shape[-1]:
            found = None if values is None else tuple(values.shape)
            raise ValueError(f"the index has {index.shape[-1]} blocks but values is {found}")
        if prefix + "geometry" in state:
            version, *shape = state[prefix + "geometry"].tolist()
            if version != STATE_FORMAT:
                raise ValueError(f"the state has format {version}; tilemul reads {STATE_FORMAT}")
            if tuple(shape) != self._shape:
                raise ValueError(f"the state has shape {tuple(shape)} but the layer {self._shape}")
        return copy.copy(pattern_of(index, values.shape[1:], self._shape).layout)


def _plain_address(values: Tensor) -> int | None:
    return address_of(values) if type(values) is nn.Parameter and has_data(values) else None
