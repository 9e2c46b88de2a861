"""Moving a model's dense layers onto tilemul, and back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from tilemul.torch._fusion import _blocks
from tilemul.torch._layers import _dense
from tilemul.torch._layers._block_sparse import BlockSparseLinear
from tilemul.torch._layers._dense import Accelerated, matrix_of
from tilemul.torch._models import _conversion
from tilemul.torch._models._survey import Survey
from tilemul.torch._transformers import _in_place_of_sdpa as _sdpa
from tilemul.torch._weights._formats import FORMATS
from tilemul.torch._weights._quantized import QuantizedWeight

Model = TypeVar("Model", bound=nn.Module)


def _quantize(survey: Survey, chosen: Sequence[nn.Module], kind: type[QuantizedWeight]) -> None:
    among, by_first = set(chosen), {}
    for layer in chosen:
        if not survey.reason_against_quantizing(layer):
            sharers = survey.sharers(layer)
            if all(each in among or isinstance(each, nn.Embedding) for each in sharers):
                by_first[sharers[0]] = sharers
    for first in by_first:
        if problem := kind.problem_with_range(matrix_of(first)):
            raise ValueError(f"the weight of {survey.names[first] or 'the layer'} {problem}")
    with torch.inference_mode(False):  # a backward pass may have to keep the new tensors
        for first, sharers in by_first.items():
            outputs, inputs = matrix_of(first).shape
            shape, tensors = (outputs, inputs), kind.quantize(matrix_of(first))
            _dense.quantize_layers(sharers, kind, shape, survey.input_bits(first, shape), *tensors)


def _chooses_convolution(filter: Callable[[str, Any], bool], name: str, layer: nn.Module) -> bool:
    """One that is written for dense layers may fail on it, as by asking for `in_features`."""
    try:
        return filter(name, layer)
    except Exception:
        return False


def accelerate(
    model: Model,
    *,
    weights: str | None = None,
    filter: Callable[[str, Any], bool] | None = None,
    fuse: bool = True,
) -> Model:
    """Run each `nn.Linear` and `nn.Conv1d`, `2d` and `3d` on tilemul; in a Hugging Face model also
    `Conv1D`, stacked experts, and attention where that wins. In place; returns the model.

    The layers stay the same objects, with the same parameters and hooks. `filter(name, layer)`
    chooses among them, and attention goes with the layers inside it. `report` tells the outcome,
    and `densify` undoes it.

    weights: None reads them as they are. "int8" replaces them by frozen ones of about a quarter of
    their float32 size, and so the embeddings that are tied to them. Adapters stay as they are.

    fuse: when no gradient is needed, each block runs as a few native programs, with its norms,
    activations and residuals. False leaves the layers as separate calls, for debugging.
    """
    if weights not in (None, *FORMATS):
        names = " or ".join(f'"{name}"' for name in FORMATS)
        raise ValueError(f"weights must be None or {names}, not {weights!r}")
    survey = Survey(model)
    chosen = [
        layer
        for layer, name in survey.dense_layers()
        if not survey.reason_against_running(layer)
        and (weights or not isinstance(layer, Accelerated))
        and (not filter or filter(name, layer))
    ]
    convolutions = [
        layer
        for layer, name in survey.convolutions()
        if not (survey.reason_against_running(layer) or isinstance(layer, Accelerated))
        and (not filter or _chooses_convolution(filter, name, layer))
    ]
    if weights:
        _quantize(survey, chosen, FORMATS[weights])
    _dense.keep_freed_memory()
    for layer in chosen + convolutions:
        if not isinstance(layer, Accelerated):
            layer.__class__ = _dense.accelerated_class(type(layer))  # type: ignore[arg-type]
    for module in model.modules():
        if _sdpa.attends_by_sdpa(module) and (
            not filter or any(isinstance(layer, Accelerated) for layer in module.modules())
        ):
            _sdpa.mark(module)
    _blocks.unfuse(model)
    if fuse:
        layers = survey.dense_layers() + survey.convolutions()
        plain = {x for x, _ in layers if not isinstance(x, Accelerated)}
        _blocks.fuse(model, left_out=plain if filter else set())
    return model


def densify(model: nn.Module) -> nn.Module:
    """Undo `accelerate` and `sparsify`: all layers become plain ones that compute the same.

    In place; returns the model. What rounding or pruning has lost stays lost.
    """
    survey = Survey(model)
    sparse = [layer for layer in model.modules() if isinstance(layer, BlockSparseLinear)]
    _conversion.check_can_be_dense(model, {layer: survey.names[layer] for layer in sparse})
    _dense.dequantize_layers(model)
    for layer, _ in survey.dense_layers() + survey.convolutions():
        layer.__class__ = _dense.plain_class(type(layer))
    _sdpa.unmark(model)
    _blocks.unfuse(model)
    _conversion.make_dense(sparse)
    return model
