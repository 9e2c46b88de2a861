"""The blocks of a sparse layer: where they lie, how they move, and how they are saved."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations
from torch.optim import Optimizer

from tilemul._sparse._layout import Layout, check_layout
from tilemul.torch._backends._selection import gpu_backend, is_on_gpu
from tilemul.torch._layers import _optimizers
from tilemul.torch._layers._moving import Move, owns_memory, renew
from tilemul.torch._layers._verbatim import as_changed, plain, unmixed
from tilemul.torch._ops import _tables
from tilemul.torch._ops._index import address_of, has_data, layout_of, new_index
from tilemul.torch._transformers import _stubs

STATE_FORMAT = 1
TABLES = "_tables"
# DistributedDataParallel broadcasts the buffers of one type together, but a lone one in place,
# which Gloo counts as one more write. The tables would then seem out of step with the index.
_PARTNER = "_tables_partner"
GPU_BUFFERS = TABLES, _PARTNER
# Takes a tensor of an optimizer's state, the value for new elements, and the tensor's parameter.
_Change = Callable[[Tensor, float, Tensor], Tensor]


class StoredBlocks(nn.Module):
    in_features: int
    out_features: int
    values: nn.Parameter
    index: Tensor  # the block rows and block columns
    geometry: Tensor  # the state's format, out_features, in_features
    _layout: Layout
    gate: nn.Parameter | None
    _direct: Any = None  # the operators on this layout, once it is known
    _probe: Tensor | None  # set by Rewiring: the backward pass writes block scores to its gradient
    _on_load: weakref.WeakMethod[Callable[..., None]] | None = None  # set by Rewiring
    _lent: int | None = None  # the address of the values in the latest state dict

    @property
    def layout(self) -> Layout:
        """The `tilemul.Layout` of the stored blocks, in the order of `values`.

        Assign another to move the blocks. Those that both layouts have keep their values and their
        state in any optimizer, and new ones start at zero. `values` takes the new layout's order.
        """
        # `_layout` may be stale: DistributedDataParallel, for one, overwrites the index buffer.
        if has_data(self._index):
            is_flat = self.values.ndim != 3  # as FullyShardedDataParallel leaves it
            block = self._layout.block if is_flat else self.values.shape[1:]
            layout = layout_of(self._index, block, self._shape)
            if layout != self._layout:
                self._layout = copy.copy(layout)  # a copy keeps no cached tables alive
        return self._layout

    @layout.setter
    def layout(self, layout: Layout) -> None:
        check_layout(layout)
        if layout != self.layout:
            self._move_to(layout, _optimizers.with_state_for(self, "values", "gate"))

    @property
    def _index(self) -> Tensor:
        index: Tensor = plain(self.index)
        return index

    @property
    def _shape(self) -> tuple[int, int]:
        return self.out_features, self.in_features

    @property
    def _gpu_tables(self) -> Tensor | None:
        """On a GPU, a buffer outside the state. There, blocks move within the memory that they
        have, so that a CUDA graph follows them."""
        tables: Tensor | None = plain(self._buffers.get(TABLES))
        return tables

    def _block_parameters(self) -> list[tuple[nn.Parameter, float]]:
        """Each with its value for a new block. If both were zero, neither would ever learn."""
        return [(self.values, 0)] if self.gate is None else [(self.values, 0), (self.gate, 1)]

    def _check_movable(self) -> None:
        if getattr(self, "_is_fsdp_managed_module", False) or hasattr(self.values, "device_mesh"):
            raise NotImplementedError(
                "the blocks of a layer that is sharded, as by FSDP, cannot move: "
                "to rewire on several ranks, use DistributedDataParallel"
            )

    @torch.inference_mode(False)
    @torch.no_grad()
    def _move_to(self, layout: Layout, optimizers: Sequence[Optimizer]) -> None:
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
        self._move_state(optimizers, move)

    def _change_state(self, optimizers: Sequence[Optimizer], old: Layout, change: _Change) -> None:
        """Replace each tensor of the optimizers' that has an entry for each of the old blocks."""

        def changed(parameter: Tensor, entry: Tensor, fill: float) -> Tensor | None:
            if entry.ndim != parameter.ndim or len(entry) != old.nblocks:
                return entry
            return self._in_place(entry, change(entry, fill, parameter))

        for parameter, _ in self._block_parameters():
            _optimizers.change_state(optimizers, parameter, functools.partial(changed, parameter))

    def _move_state(self, optimizers: Sequence[Optimizer], move: Move) -> None:
        self._change_state(optimizers, move.source, lambda entry, fill, _: move(entry, fill))

    def _restart_state(self, optimizers: Sequence[Optimizer], old: Layout) -> None:
        """Resets the optimizers' tensors whose size fits the old blocks and not the new ones."""

        def refitted(entry: Tensor, fill: float, parameter: Tensor) -> Tensor:
            # A factored moment has size 1 where the parameter has not.
            sizes = zip(entry.shape, old._values_shape, parameter.shape, strict=False)
            shape = tuple(new if size == before else size for size, before, new in sizes)
            return entry if shape == entry.shape else entry.new_full(shape, fill)

        self._change_state(optimizers, old, refitted)

    def _in_place(self, old: Tensor | None, new: Tensor | None) -> Tensor | None:
        """`new`, but on a GPU in the memory of `old`, if it fits."""
        if self._gpu_tables is None or old is None or new is None or old.shape != new.shape:
            return new
        return old.detach().copy_(new)

    def _make_room_for(self, layout: Layout) -> None:
        """Sizes the parameters and writes the index. A state dict shares their memory, and must not
        be left with new values and an old index. So both get new memory, or neither does."""
        parameters, index = self._block_parameters(), new_index(layout, self._index.device)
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
            self._index.copy_(index)
        else:
            self.index.data = index
        self._note_layout(layout)

    def _set_layout(self, layout: Layout) -> None:
        self.index = new_index(layout, self.values.device)
        self.geometry = self._index.new_tensor([STATE_FORMAT, *self._shape])
        self._note_layout(layout)

    def _note_layout(self, layout: Layout) -> None:
        self._layout, self._direct = layout, None
        if not self._is_on_gpu():
            for name in GPU_BUFFERS:
                self._buffers.pop(name, None)
        elif not _tables.refilled(self._gpu_tables, self._index, layout):
            _tables.mark_current(self._index, self._new_tables(), layout)
        self._mark_buffers()

    def _mark_buffers(self) -> None:
        for name in "index", "geometry", *GPU_BUFFERS:
            if (buffer := self._buffers.get(name)) is not None:
                self._buffers[name] = as_changed(buffer)

    def _is_on_gpu(self) -> bool:
        return has_data(self._index) and is_on_gpu(self._index)

    def _new_tables(self) -> Tensor:
        device = self._index.device
        tables = gpu_backend(device).new_tables(self._layout, device, False)
        self.register_buffer(TABLES, tables, persistent=False)
        self.register_buffer(_PARTNER, tables.new_zeros(1), persistent=False)
        return tables

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        layout, index = self.layout, self._index
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if self._index is not index:  # moved, or lost to `to_empty` or `type`
            self._set_layout(layout)
        self._probe = None
        return self

    def __getstate__(self) -> dict[str, Any]:
        state = {**super().__getstate__(), "_probe": None, "_direct": None}  # type: ignore[no-untyped-call]
        state["_buffers"] = {k: x for k, x in self._buffers.items() if k not in GPU_BUFFERS}
        return {name: x for name, x in state.items() if name not in ("_on_load", "_lent")}

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = memo[id(self)] = object.__new__(type(self))
        # A parametrized class refuses `__getstate__`.
        kind: Any = type_before_parametrizations(self)
        twin.__setstate__(copy.deepcopy(kind.__getstate__(self), memo))
        return twin

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if self._index.is_cpu and not self._index.is_shared():
            self.index = self.index.clone()  # writes to a file's memory could not be noticed
        if self._is_on_gpu():
            self._new_tables()  # their first use checks them against the index
        self._mark_buffers()

    def _save_to_state_dict(self, state: Any, prefix: str, keep_vars: bool) -> None:
        self._lent = _plain_address(self.values)
        super()._save_to_state_dict(state, prefix, keep_vars)
        _stubs.save("sparse", self._shape, state, prefix)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        *_, errors = args
        _stubs.discard(state_dict, prefix)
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
        self._mark_buffers()
        if self._on_load and (tell_rewiring := self._on_load()):
            tell_rewiring(self, old)
        elif layout._values_shape != old._values_shape:  # fused optimizers do not check sizes
            self._restart_state(_optimizers.with_state_for(self, "values", "gate"), old)

    def _saved_layout(self, state: dict[str, Tensor], prefix: str) -> Layout | None:
        """The layout in a state, checked before anything is changed."""
        for key in prefix + "index", prefix + "geometry":
            if key in state:
                state[key] = unmixed(state[key])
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
        return copy.copy(layout_of(index, values.shape[1:], self._shape))


def _plain_address(values: Tensor) -> int | None:
    return address_of(values) if type(values) is nn.Parameter and has_data(values) else None
