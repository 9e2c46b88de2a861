"""The block-sparse layer."""

from __future__ import annotations

import copy
import numbers
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations
from torch.utils._python_dispatch import _disable_current_modes

from tilemul import layouts
from tilemul._native import NEEDS_GRADIENT
from tilemul._rules._blocks import PairLike, block_grid
from tilemul._sparse._layout import Layout, check_layout
from tilemul._sparse._matrix import BlockSparse
from tilemul.torch import _sparse
from tilemul.torch._autocast import is_autocasting
from tilemul.torch._nn import _averages, _initial, _label
from tilemul.torch._nn._moving import Move, owns_memory, renew
from tilemul.torch._nn._weight import Weight
from tilemul.torch._ops import _sparse_calls, _tables
from tilemul.torch._ops._backend import backend_for, is_for_gpu
from tilemul.torch._ops._derivatives import is_compiling, record
from tilemul.torch._ops._index import (
    Sighting,
    address_of,
    has_data,
    new_index,
    pattern_of,
    sighting_of,
    without_overhang,
)
from tilemul.torch._ops._sparse_products import Apply, Blocks

STATE_FORMAT = 1
TABLES = "_tables"


class _Direct(NamedTuple):
    """A layer's way past the dispatcher. It holds while the index stays at its address."""

    tensor: Tensor
    address: int | None
    sighting: Sighting  # whose witness keeps that address from being used again
    product: Apply
    enter: Callable[..., Any]
    options: tuple[Any, ...]  # without a gate, and with one


class BlockSparseLinear(nn.Module):
    """`nn.Linear` with a block-sparse weight of shape (out_features, in_features).

    Give a `layout`, or a `density` for a random one that follows `torch.manual_seed`; with
    neither, every block is stored. `gated` adds a learned factor per block.
    """

    __module__ = "tilemul.torch"  # what pickles name

    in_features: int
    out_features: int
    values: nn.Parameter
    index: Tensor  # the block rows and block columns
    geometry: Tensor  # the state's format, out_features, in_features
    _layout: Layout
    _direct: _Direct | None = None
    _on_load: weakref.WeakMethod[Callable[..., None]] | None = None  # set by Rewiring
    _lent: int | None = None  # the address of the values in the latest state dict
    _was_conv1d = False  # which `densify` makes it again
    bias: nn.Parameter | None
    gate: nn.Parameter | None
    gain: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        density: float | None = None,
        layout: Layout | None = None,
        block: PairLike = 32,
        gated: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not (
            bias is None or (isinstance(bias, (numbers.Integral, np.bool_)) and bias in (0, 1))
        ):
            raise TypeError(
                f"the third argument is bias, which is True or False, not {bias!r}: "
                "density, block and layout go by keyword"
            )
        shape = (out_features, in_features)
        if layout is None:
            layout = _random_layout(shape, 1 if density is None else density, block)
        elif density is not None:
            raise ValueError("give either density or layout, not both")
        check_layout(layout)
        if layout.shape != shape:
            raise ValueError(
                f"the layout has shape {layout.shape} but (out_features, in_features) is {shape}"
            )
        self.out_features, self.in_features = layout.shape
        self.values = nn.Parameter(torch.empty(layout._values_shape, device=device, dtype=dtype))
        values = self.values.detach()
        self.bias = nn.Parameter(values.new_empty(out_features)) if bias else None
        self.gate = nn.Parameter(values.real.new_empty(layout.nblocks)) if gated else None
        self.gain = None
        self.register_buffer("index", None)
        self.register_buffer("geometry", None)
        self._probe: Tensor | None = None  # set by Rewiring; see `Apply`
        self._set_layout(layout)
        self.reset_parameters()

    @classmethod
    def from_linear(
        cls, linear: nn.Linear, density: float = 1.0, block: PairLike = 32, *, gated: bool = False
    ) -> BlockSparseLinear:
        """A copy of `linear` that keeps its blocks of largest Frobenius norm."""
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"linear must be an nn.Linear, not {type(linear).__name__}")
        return cls._in_place_of(linear, strongest_blocks(linear.weight, density, block), gated)

    @classmethod
    def _in_place_of(cls, dense: Any, kept: BlockSparse, gated: bool) -> BlockSparseLinear:
        """With the bias, type, device and modes of an `nn.Linear` or a `Conv1D`."""
        weight, bias = dense.weight, dense.bias
        # Made on the meta device, it draws no random numbers only to overwrite them.
        options: dict[str, Any] = {"gated": gated, "device": "meta", "dtype": weight.dtype}
        layer = cls(*kept.shape[::-1], bias is not None, layout=kept.layout, **options)
        layer.to_empty(device=weight.device).train(dense.training)
        layer.values.requires_grad_(weight.requires_grad)
        layer._was_conv1d = not isinstance(dense, nn.Linear)
        with torch.no_grad():
            layer.values.copy_(torch.from_numpy(kept.values))
            if layer.gate is not None:
                layer.gate.fill_(1)
            if layer.bias is not None:
                layer.bias.requires_grad_(bias.requires_grad).copy_(bias)
        return layer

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
    def weight(self) -> Weight:
        """A stand-in for parents that look at a child's weight. See `to_dense()`."""
        return Weight(self)

    @property
    def _shape(self) -> tuple[int, int]:
        return self.out_features, self.in_features

    @property
    def _gpu_tables(self) -> Tensor | None:
        """On a GPU, a buffer outside the state. There, blocks move within the memory that they
        have, so that a CUDA graph follows them."""
        return self._buffers.get(TABLES)

    def forward(self, input: Tensor) -> Tensor:
        # A module's own way to a parameter takes as long as a small product.
        named = self._parameters
        bias = named["bias"] if "bias" in named else self.bias  # noqa: SIM401
        gate: Any = named["gate"] if "gate" in named else self.gate  # noqa: SIM401
        if is_compiling() or is_autocasting() or self._direct is None or "values" not in named:
            return self._linear(input, bias)
        index, address, _, product, enter, options = self._direct
        is_current = index is self._buffers["index"] and address == address_of(index)
        if not is_current or self.gain is not None or self._probe is not None:
            return self._linear(input, bias)
        values = named["values"]
        if gate is not None and gate.dtype.itemsize < 4:
            gate = gate.float()
        tensors: tuple[Any, ...] = (values, input) if gate is None else (values, input, gate)
        if bias is not None:
            tensors += (bias,)
        result = enter(None, 1, 0, options[gate is not None], *tensors)
        if result is NEEDS_GRADIENT:
            return record(product, input, values, gate, None, bias)
        return self._linear(input, bias) if result is None else result

    def _linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        product, gain = self._product(), self.gain
        y = _sparse.apply(
            product, x, self.values, self.gate, self._probe, bias if gain is None else None
        )
        if gain is None:
            return y
        y = y * (gain / self._output_norms()).to(y.dtype)
        return y if bias is None else (y + bias).to(y.dtype)

    def _product(self) -> Apply:
        """It goes past the dispatcher from the call after the one that read the index."""
        index, direct = self.index, None if is_compiling() else self._direct
        if direct is not None and direct.tensor is index and direct.address == address_of(index):
            return direct.product
        if self._gpu_tables is not None:
            return Apply(Blocks(None, index, self._shape, self._gpu_tables), -1, True)
        sighting = None if is_compiling() else sighting_of(index)
        if sighting is None or sighting.pattern.layout.shape != self._shape:
            return Apply(Blocks(None, index, self._shape), -1, True)
        layout = sighting.pattern.layout
        product = Apply(Blocks(layout, index, self._shape), -1, True)
        source = _sparse_calls.of_layout(layout)
        options = tuple(_sparse_calls.apply_options(source, -1, True, x) for x in (False, True))
        self._direct = _Direct(
            index, sighting.mark, sighting, product, source[0].plain_tensors, options
        )
        return product

    def to_dense(self) -> Tensor:
        """The effective weight, with gates and normalisation applied. Differentiable."""
        blocks = self._blocks()
        rows, cols = block_grid(self._shape, (blocks.shape[1], blocks.shape[2]))
        grid = blocks.new_zeros(rows, cols, *blocks.shape[1:])
        grid = grid.index_put((self.index[0], self.index[1]), blocks).transpose(1, 2)
        weight = grid.flatten(2).flatten(0, 1)[: self.out_features, : self.in_features]
        if self.gain is not None:
            weight = weight * (self.gain / self._output_norms()).to(weight.dtype)[:, None]
        return weight.contiguous()

    @torch.no_grad()
    def reset_parameters(self, init: str = "uniform") -> None:
        """Initialise anew, by each output's own fan-in: "uniform", "identity" or "orthogonal"."""
        if init not in _initial.SCHEMES:
            raise ValueError(f"init must be one of {', '.join(_initial.SCHEMES)}, not {init!r}")
        if not has_data(self.values):
            return
        _initial.SCHEMES[init](self.layout, self.values, self.bias)
        self.values.copy_(without_overhang(self.values, self.index, self._shape))
        if self.gate is not None:
            self.gate.fill_(1)
        if self.gain is not None:
            self.gain.copy_(self._output_norms())
        _averages.excuse(self)

    def weight_norm(self) -> BlockSparseLinear:
        """From now on, give each output's weights the L2 norm `gain`, a new parameter.

        It starts at the present norms, so the layer's function is unchanged. Returns the layer.
        """
        if self.gain is None:
            self.gain = nn.Parameter(self._output_norms().detach().to(self.values.real.dtype))
        return self

    def extra_repr(self) -> str:
        layout = self.layout
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, block={layout.block}, density={layout.density:.3g}"
            + (", gated=True" if self.gate is not None else "")
        )

    def _blocks(self) -> Tensor:
        blocks = without_overhang(self.values, self.index, self._shape)
        return blocks if self.gate is None else blocks * self.gate[:, None, None]

    def _output_norms(self) -> Tensor:
        """The norm of each output's weights; 1 where they are all zero."""
        blocks, rows = self._blocks(), self.index[0]
        sizes = blocks.to(torch.promote_types(blocks.dtype, torch.float32)).abs()
        zeros = sizes.new_zeros(-(-self.out_features // sizes.shape[1]), sizes.shape[1])
        # In units of each output's largest weight, so that no square overflows or vanishes.
        largest = sizes.detach().amax(2)
        units = zeros.scatter_reduce(0, rows[:, None].expand_as(largest), largest, "amax")
        units = torch.where(units == 0, 1, units)
        totals = zeros.index_add(0, rows, (sizes / units[rows, :, None]).square().sum(2))
        return (units * torch.where(totals == 0, 1, totals).sqrt()).flatten()[: self.out_features]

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
                renew(parameter, layout._values_shape[:rank], start)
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

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> BlockSparseLinear:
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

    def __deepcopy__(self, memo: dict[int, Any]) -> BlockSparseLinear:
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
        _averages.teach_averaged_model(BlockSparseLinear)

    def _save_to_state_dict(self, state: Any, prefix: str, keep_vars: bool) -> None:
        self._lent = _plain_address(self.values)
        super()._save_to_state_dict(state, prefix, keep_vars)
        _label.save(self, self._shape, state, prefix)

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


def as_array(weight: Tensor) -> Any:
    if not has_data(weight):
        raise ValueError("the weight is a meta or fake tensor, so it has no strongest blocks")
    exact = weight.detach().to("cpu", torch.promote_types(weight.dtype, torch.float32), copy=True)
    return exact.resolve_conj().numpy()


def strongest_blocks(weight: Tensor, density: float, block: PairLike) -> BlockSparse:
    return BlockSparse.from_dense(as_array(weight), block, density=density)


def _plain_address(values: Tensor) -> int | None:
    return address_of(values) if type(values) is nn.Parameter and has_data(values) else None


def _random_layout(shape: tuple[int, int], density: float, block: PairLike) -> Layout:
    with _disable_current_modes():  # a fake seed has no value
        seed = int(torch.randint(2**62, (), device="cpu"))
    return layouts.random(shape, density, block=block, seed=seed)
