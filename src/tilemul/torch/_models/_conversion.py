"""Makes a dense layer sparse, or a sparse one dense, in place.

The module and its parameters stay the same objects, so hooks and optimizers still apply.
"""

from __future__ import annotations

import functools
import importlib
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import prune

from tilemul._sparse._layout import Layout
from tilemul.torch._layers import _optimizers
from tilemul.torch._layers._block_sparse import BlockSparseLinear
from tilemul.torch._layers._moving import as_blocks, as_matrix, renew
from tilemul.torch._layers._stored_blocks import GPU_BUFFERS
from tilemul.torch._ops._index import new_index

_SPARSE_ONLY = (
    *("gate", "gain", "index", "geometry", *GPU_BUFFERS),
    *("_layout", "_direct", "_probe", "_on_load", "_lent", "_was_conv1d"),
)


class _Holders:
    """All modules and optimizers of the program. A module outside the given model may share one of
    its parameters."""

    def __init__(self) -> None:
        found = _optimizers.instances_of(nn.Module, torch.optim.Optimizer)
        self.optimizers = _optimizers.live_optimizers(found)
        named = [vars(x).get("_parameters", {}) for x in found if isinstance(x, nn.Module)]
        self._owners = Counter(id(x) for each in named for x in each.values())

    def refill(self, old: Any, new: Tensor, change: _optimizers.Change) -> nn.Parameter:
        """`old` with the contents of `new`; a new parameter if `old` is shared or cannot train."""
        if type(old) is nn.Parameter and self._owners[id(old)] == 1 and not old.is_inference():
            renew(old, new.detach())
            _optimizers.change_state(self.optimizers, old, change)
            return old
        parameter = nn.Parameter(new.detach().clone(), old.requires_grad)
        _optimizers.train_beside(self.optimizers, parameter, old)
        return parameter

    def refill_bias(self, old: Any, new: Tensor | None) -> Any:
        if new is None or (new is old and isinstance(old, nn.Parameter)):
            return new
        return self.refill(old, new, lambda entry, _: entry)


def check_unwrapped(model: nn.Module, function: str) -> None:
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        raise ValueError(
            f"{function} changes the shapes of parameters, which DistributedDataParallel cannot "
            "follow: call it before wrapping the model"
        )


def _become(layer: nn.Module, kind: type[nn.Module], parameters: Mapping[str, Any]) -> None:
    """The given parameters come first, since an optimizer's checkpoint goes by their order."""
    layer.__class__ = kind
    layer._modules.pop("parametrizations", None)  # their results are in the parameters
    for name in "weight", "values", *parameters:
        layer._parameters.pop(name, None)
        vars(layer).pop(name, None)
    others = dict(layer._parameters)
    layer._parameters.clear()
    layer._parameters.update({**parameters, **others})
    torch.clear_autocast_cache()  # it has casts of the old contents


def _state_as_blocks(layout: Layout, is_transposed: bool, entry: Tensor, _: float) -> Tensor | None:
    entry = entry.T if is_transposed and entry.ndim == 2 else entry
    return as_blocks(entry, layout) if entry.shape == layout.shape else None


def _state_as_matrix(
    layout: Layout, is_transposed: bool, entry: Tensor, fill: float
) -> Tensor | None:
    if entry.shape != layout._values_shape:
        return None
    matrix = as_matrix(entry, new_index(layout, entry.device), layout.shape, fill)
    return (matrix.T if is_transposed else matrix).contiguous()


@torch.inference_mode(False)
def make_sparse(counterparts: Mapping[nn.Module, BlockSparseLinear]) -> None:
    """Each dense layer becomes what its sparse counterpart is."""
    if not counterparts:  # finding the holders walks all of the program's objects
        return
    holders = _Holders()
    for layer, sparse in counterparts.items():
        change = functools.partial(_state_as_blocks, sparse.layout, sparse._was_conv1d)
        values = holders.refill(layer.weight, sparse.values, change)
        named = {"values": values, "bias": holders.refill_bias(layer.bias, sparse.bias)}
        for name, extra in ("gate", sparse.gate), ("gain", sparse.gain):
            if extra is not None:
                _optimizers.train_beside(holders.optimizers, extra, *named.values())
                named[name] = extra
        _become(layer, BlockSparseLinear, named)
        layer._buffers.update(sparse._buffers)
        layer._non_persistent_buffers_set.update(sparse._non_persistent_buffers_set)
        kept = (*_SPARSE_ONLY, "in_features", "out_features")
        vars(layer).update({name: x for name, x in vars(sparse).items() if name in kept})


def check_can_be_dense(model: nn.Module, names: Mapping[BlockSparseLinear, str]) -> None:
    if names:
        check_unwrapped(model, "densify")
    for layer, name in names.items():
        if type(layer).forward is not BlockSparseLinear.forward or "forward" in vars(layer):
            raise TypeError(f"{name or 'the layer'} has a forward of its own, which would be lost")
        layer._check_movable()


@torch.inference_mode(False)
def make_dense(layers: list[BlockSparseLinear]) -> None:
    if not layers:
        return
    holders = _Holders()
    for layer in layers:
        for name in "values", "gate", "gain":
            if f"{name}_mask" in layer._buffers:
                prune.remove(layer, name)
        weight, is_conv1d = layer.to_dense().detach(), layer._was_conv1d
        change = functools.partial(_state_as_matrix, layer.layout, is_conv1d)
        weight = holders.refill(
            layer.values, weight.T.contiguous() if is_conv1d else weight, change
        )
        named = {"weight": weight}
        if "bias_mask" not in layer._buffers:  # or the hook of `prune` goes on making the bias
            named["bias"] = holders.refill_bias(layer.bias, layer.bias)
        kind: type[nn.Module] = nn.Linear
        if is_conv1d:
            kind = importlib.import_module("transformers.pytorch_utils").Conv1D
            vars(layer).update(nf=layer.out_features, nx=layer.in_features)
        _become(layer, kind, named)
        for name in _SPARSE_ONLY:
            for members in vars(layer), layer._parameters, layer._buffers:
                members.pop(name, None)
