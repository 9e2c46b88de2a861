"""Replacing a model's weights by quantized ones."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tilemul import _native
from tilemul.torch._layers._dense import (
    are_experts,
    is_transposed,
    matrix_of,
    watch_for_quantized_weights,
    weight_names,
)
from tilemul.torch._models._survey import Survey
from tilemul.torch._training._calibration import Calibration, RoutedRows
from tilemul.torch._training._compensation import round_to_int4
from tilemul.torch._training._moments import Moments
from tilemul.torch._training._padding import Arguments
from tilemul.torch._transformers import _experts
from tilemul.torch._weights._int4 import Int4Weight
from tilemul.torch._weights._int8 import Int8Weight, problem_with_range
from tilemul.torch._weights._quantized import QuantizedWeight, Role


class Target(NamedTuple):
    """A weight that is to be quantized."""

    owners: tuple[nn.Module, ...]  # all that have it, in the model's order
    name: str
    role: Role

    @staticmethod
    def of(survey: Survey, layer: nn.Module, name: str, shape: Sequence[int]) -> Target:
        owners, shape = tuple(survey.sharers(layer, name)), tuple(shape)
        bits, trains = survey.input_bits(layer, shape), getattr(layer, name).requires_grad
        return Target(owners, name, Role(shape, is_transposed(layer), bits, trains))

    def floats(self) -> Tensor:
        weight: Tensor = getattr(self.owners[0], self.name)
        return weight

    def install(self, weight: QuantizedWeight) -> None:
        watch_for_quantized_weights()
        for owner in self.owners:
            setattr(owner, self.name, weight)


def targets_among(survey: Survey, chosen: Sequence[nn.Module]) -> list[Target]:
    among, found = set(chosen), []
    for layer in chosen:
        for name in () if survey.reason_against_quantizing(layer) else weight_names(layer):
            target = Target.of(survey, layer, name, matrix_of(layer, name).shape)
            if all(each in among or isinstance(each, nn.Embedding) for each in target.owners):
                found.append(target)
    return list(dict.fromkeys(found))


def let_go(floats: Tensor) -> None:
    """Of a weight that has been read for the last time. One that lies in a mapped checkpoint would
    stay in memory for as long as any other tensor of that file lives."""
    if floats.is_cpu and not floats.untyped_storage().resizable() and floats.is_contiguous():
        _native.evict_pages(floats.data_ptr(), floats.nbytes)


def quantize(
    model: nn.Module, survey: Survey, chosen: Sequence[nn.Module], batches: list[Arguments] | None
) -> None:
    """With batches to int4, but for the weights that those cannot serve. Without, to int8."""
    targets = targets_among(survey, chosen)
    for target in targets:
        if problem := problem_with_range(target.floats()):
            path = survey.names[target.owners[0]] or "the layer"
            raise ValueError(f"the weight of {path} {problem}")
    with torch.inference_mode(False), torch.no_grad():
        fitted = dict(_fitted(model, survey, targets, batches)) if batches else {}
        for target in targets:
            floats = target.floats()
            is_fitted = target in fitted
            target.install(fitted[target] if is_fitted else Int8Weight.rounded(floats, target.role))
            let_go(floats)
            del floats
    _native.trim_heap()


def _fitted(
    model: nn.Module, survey: Survey, targets: list[Target], batches: list[Arguments]
) -> Iterator[tuple[Target, QuantizedWeight]]:
    by_layer: dict[Any, dict[str, Target]] = {}
    for target in targets:
        if not survey.is_vocabulary(target.owners[0], target.role.shape):
            by_layer.setdefault(target.owners[0], {})[target.name] = target
    if not by_layer:
        return
    with Calibration(model, list(by_layer), batches) as calibration:
        for layer, statistics in calibration.gather("int4"):
            if not statistics.are_finite():
                raise ValueError(f"the inputs of {survey.names[layer]} have a NaN or an infinity")
            fit = _fit_experts if are_experts(layer) else _fit_layer
            weights, replacement = fit(layer, by_layer[layer], statistics)
            calibration.replace(layer, replacement)
            yield from ((by_layer[layer][name], weight) for name, weight in weights.items())


def _round(matrix: Tensor, moments: Moments) -> tuple[Tensor, Tensor]:
    with torch.autocast("cpu", enabled=False):
        values, scales = round_to_int4(matrix.detach().cpu(), moments.covariance(is_centred=False))
    return values.to(matrix.device), scales.to(matrix.device)


def _fit_layer(layer: Any, targets: dict[str, Target], moments: Moments) -> Any:
    """Its new weights by name, and a function that computes the layer with them."""
    matrix = matrix_of(layer)
    weight = Int4Weight.of(*_round(matrix, moments), targets["weight"].role, matrix.dtype)
    return {"weight": weight}, lambda x: weight.linear(x, layer.bias)


def _fit_experts(layer: Any, targets: dict[str, Target], inputs: RoutedRows) -> Any:
    """Each expert is fitted to the rows that chose it, when a run of the layer reaches it."""
    weights: dict[str, QuantizedWeight] = {}

    def grouped(_: Any, name: str, rows: Tensor, offsets: Tensor) -> Tensor:
        if name not in weights:
            stack, rounded = matrix_of(layer, name), []
            for matrix, (start, end) in zip(
                stack, itertools.pairwise([0, *offsets.tolist()]), strict=True
            ):
                moments = Moments(matrix.shape[1], matrix.dtype)
                moments.add(rows[start:end])
                rounded.append(_round(matrix, moments))
            values, scales = map(torch.stack, zip(*rounded, strict=True))
            weights[name] = Int4Weight.of(values, scales, targets[name].role, stack.dtype)
        return weights[name].grouped(rows.float(), offsets).to(rows.dtype)

    rows, chosen = map(torch.cat, zip(*inputs.parts, strict=True))
    _experts.mix(layer, rows, chosen, rows.new_ones(chosen.shape), grouped)
    return weights, functools.partial(_experts.mix, layer, grouped=grouped)
