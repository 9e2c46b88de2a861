"""Restoring what `save_pretrained` wrote of a sparse or quantized model.

transformers builds the model and loads its dense parts. Each of our layers it loads as its stub,
so that no dense weight is ever made, and then the layer is built from the files.
"""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from tilemul.torch._layers._block_sparse import BlockSparseLinear
from tilemul.torch._layers._dense import base_of, is_transposed, matrix_of
from tilemul.torch._models._quantizing import Target, let_go
from tilemul.torch._models._sparsify import install
from tilemul.torch._models._survey import Survey
from tilemul.torch._transformers import _stubs
from tilemul.torch._weights import _state

# For each kind of layer, the keys of its state. Any saved layer of that kind has the first two.
_KEYS = {"sparse": ("geometry", "index", "values", "gate", "gain"), **_state.KEYS}
# The tensors that have a row for each output.
_ROW_WISE = "gain", *(key for keys in _state.KEYS.values() for key in keys[:2])

State = dict[str, Tensor]


class _SavedLayer(NamedTuple):
    """A layer's state, but for its bias and its stub. transformers saves some layers as one."""

    kind: str
    labels: list[_stubs.Label]
    state: State
    has_stubs: bool


def _saved_layers(files: Sequence[Any]) -> list[_SavedLayer]:
    safe_open = importlib.import_module("safetensors").safe_open
    opened = [safe_open(name, "pt") for name in files if str(name).endswith(".safetensors")]
    where = {key: file for file in opened for key in file.keys()}  # noqa: SIM118
    found, kinds = [], {keys[0]: kind for kind, keys in _KEYS.items()}
    for key in where:
        prefix, _, last = key.rpartition(".")
        if not (kind := kinds.get(last)):
            continue
        keys = {name: full for name in _KEYS[kind] if (full := f"{prefix}.{name}") in where}
        state = {name: where[full].get_tensor(full) for name, full in keys.items()}
        if (label := f"{prefix}.{_stubs.KEY}") in where:
            labels = _stubs.read(where[label].get_tensor(label))
            found.append(
                _SavedLayer(kind, [x for x in labels if x.kind in (kind, "")], state, True)
            )
        elif _KEYS[kind][1] in state:  # 0.1.0 saved no labels
            found.append(_SavedLayer(kind, [_stubs.Label(prefix)], state, False))
    return found


def _parted(state: State, outputs: list[int]) -> list[State]:
    """Splits the state of joined layers. Sparse ones have equal numbers of blocks, or transformers
    could not have joined their indices."""
    if len(outputs) == 1:
        return [state]
    parts: list[State] = [{} for _ in outputs]
    for name, tensor in state.items():
        by_rows = name in _ROW_WISE and len(tensor) == sum(outputs)
        pieces = tensor.split(outputs) if by_rows else tensor.tensor_split(len(outputs))
        for part, piece in zip(parts, pieces, strict=True):
            part[name] = piece.clone()
    return parts


def _find(model: Any, path: str) -> Any:
    """The saved model may have had a head that this one lacks, or the reverse."""
    modules, base = dict(model.named_modules(remove_duplicate=False)), model.base_model_prefix
    for name in (path, path.removeprefix(f"{base}."), f"{base}.{path}"):
        found = modules.get(name, model)
        if base_of(found) or isinstance(found, (nn.Embedding, BlockSparseLinear)):
            return found
    return None


def _problem_with(kind: str, state: State, shape: tuple[int, ...]) -> str | None:
    if kind != "sparse":
        return _state.problem_with(state, shape)
    if missing := {"index", "values"} - set(state):
        return f"the state lacks {', '.join(missing)}"
    saved = tuple(state["geometry"][1:].tolist())
    return None if saved == shape else f"the state has shape {saved} but the layer {shape}"


class Restoration:
    """It is false if the files have none of our layers."""

    def __init__(self, files: Sequence[Any]) -> None:
        self._saved = _saved_layers(files)
        # By a layer and the name of its weight: the kind, the shape and the state.
        self._weights: dict[tuple[Any, str], tuple[str, Any, State]] = {}

    def __bool__(self) -> bool:
        return bool(self._saved)

    def before_loading(self, model: Any) -> None:
        if not self:
            return
        ours = "|".join((_stubs.KEY, *(key for keys in _KEYS.values() for key in keys)))
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, rf"\.({ours})$"}
        found = [([_find(model, x.path) for x in each.labels], each) for each in self._saved]
        if all(None in layers for layers, _ in found):
            name = type(model).__name__
            raise ValueError(f"a {name} has none of the folder's sparse or quantized layers")
        for layers, saved in found:
            # transformers itself loads a sparse layer that the model's class has built.
            if None not in layers and not isinstance(layers[0], BlockSparseLinear):
                self._expect(layers, saved)

    def _expect(self, layers: list[Any], saved: _SavedLayer) -> None:
        pairs = list(zip(layers, saved.labels, strict=True))
        shapes = [tuple(matrix_of(layer, label.name).shape) for layer, label in pairs]
        states = _parted(saved.state, [shape[0] for shape in shapes])
        for (layer, (path, _, name)), shape, state in zip(pairs, shapes, states, strict=True):
            if problem := _problem_with(saved.kind, state, shape):
                raise ValueError(f"cannot load {path}: {problem}")
            self._weights[layer, name] = saved.kind, shape, state
            if saved.has_stubs:
                stub = getattr(layer, name).new_empty(
                    _stubs.stub_shape(shape, is_transposed(layer))
                )
                setattr(layer, name, nn.Parameter(stub))

    def after_loading(self, model: Any) -> bool:
        """Returns whether any weight is quantized."""
        survey, sparse = Survey(model), {}
        for (layer, name), (kind, shape, state) in self._weights.items():
            if (stub := getattr(layer, name)).is_meta:
                raise ValueError(
                    f"device_map cannot offload {survey.names[layer]}, which is {kind}: "
                    "load the model without it, and then call accelerate's cpu_offload, "
                    "disk_offload or dispatch_model"
                )
            if kind == "sparse":
                sparse[layer] = _sparse_layer(layer, state)
                continue
            target = Target.of(survey, layer, name, shape)
            target.install(_state.restored(state, target.role, stub.dtype, stub.device))
            for tensor in state.values():
                let_go(tensor)
        install(model, sparse)
        return len(sparse) < len(self._weights)


def _sparse_layer(dense: Any, state: State) -> BlockSparseLinear:
    _, outputs, inputs = state["geometry"].tolist()
    like = {"device": dense.weight.device, "dtype": dense.weight.dtype}
    layer = BlockSparseLinear(inputs, outputs, False, density=0, gated="gate" in state, **like)
    if "gain" in state:
        layer.weight_norm()
    layer.load_state_dict(state)
    layer.bias, layer._was_conv1d = dense.bias, not isinstance(dense, nn.Linear)
    return layer
