"""The statistics of layers' inputs, gathered from batches for a few layers at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import mha

from tilemul.torch._dense import matmul
from tilemul.torch._nn._survey import matrix_of

# Each stage costs a pass over the batches, so small layers are joined up to this many elements.
_MOST_STAGES, _MOST_ELEMENTS = 16, 1 << 25


class Moments:
    """Of one layer's inputs, less the first batch's mean, which could swamp the variances."""

    def __init__(self, layer: nn.Module) -> None:
        weight = matrix_of(layer)
        features, dtype = weight.shape[1], torch.promote_types(weight.dtype, torch.float32)
        self.count = 0
        self._sums = torch.zeros(features, dtype=dtype, device="cpu")
        self._shift = self._sums.clone()
        self._products = self._sums.new_zeros(features, features)

    def add(self, rows: Tensor) -> None:
        rows = rows.to(self._sums)
        if len(rows) and not self.count:
            self._shift = rows.mean(0)
        rows = rows - self._shift
        self.count += len(rows)
        self._sums += rows.sum(0)
        with torch.autocast("cpu", enabled=False):
            self._products += matmul(rows.T, rows)

    def are_finite(self) -> bool:
        return bool(self._products.diagonal().isfinite().all())

    def mean(self) -> Tensor:
        return self._shift + self._sums / self.count

    def covariance(self, is_centred: bool) -> Tensor:
        """About the mean, or about zero; damped, the more the fewer the rows. Once: in place."""
        offset, mean = self._sums / self.count, self.mean()
        result = self._products.div_(self.count).addr_(offset, offset, alpha=-1)
        variances = result.diagonal().clamp(min=0)
        if not is_centred:
            result.addr_(mean, mean)
        largest = result.diagonal().max()
        if largest <= 0:
            return torch.eye(len(result), dtype=result.dtype)
        damping = 0.01 + 0.03 * len(result) / self.count
        # The last terms outweigh rounding, and serve inputs that never change.
        floor = 1e-3 * result.diagonal() + 1e-9 * largest
        result.diagonal().add_(damping * (variances + variances.median()) + floor)
        return result


def as_batches(calibration: Any) -> list[Any]:
    batches = [calibration] if isinstance(calibration, (Tensor, Mapping)) else list(calibration)
    if not batches:
        raise ValueError("calibration has no batches")
    for batch in batches:
        if not isinstance(batch, (Tensor, tuple, list, Mapping)):
            kind = type(batch).__name__
            raise TypeError(f"a batch of calibration is a tensor, a tuple or a dict, not {kind}")
    return batches


def stages_of(layers: Sequence[nn.Module]) -> Iterator[list[nn.Module]]:
    sizes = [matrix_of(layer).shape[1] ** 2 for layer in layers]
    room = max(2 * max(sizes), min(sum(sizes) // _MOST_STAGES, _MOST_ELEMENTS))
    stage, used = list[nn.Module](), 0
    for layer, size in zip(layers, sizes, strict=True):
        if used + size > room:
            yield stage
            stage, used = [], 0
        stage.append(layer)
        used += size
    yield stage


class _Enough(BaseException):
    """Ends a forward pass, past any `except Exception` of the model's."""


class Calibration(contextlib.ExitStack):
    """While it lasts, the model is in eval mode and the layers are watched."""

    def __init__(self, model: nn.Module, layers: Sequence[nn.Module], batches: list[Any]) -> None:
        super().__init__()
        self._model, self._batches = model, batches
        self._calls: list[list[nn.Module]] = []  # of each batch's first pass
        self._stand_ins: dict[nn.Module, nn.Module] = {}
        self._moments: dict[nn.Module, Moments] = {}
        self._called: list[nn.Module] = []
        self._enough, self._mask = -1, None
        for module in model.modules():
            self.callback(setattr, module, "training", module.training)
        model.eval()
        # The fused path of `nn.Transformer*` would pass the layers by.
        self.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        for layer in layers:
            self._watch(layer)

    def _watch(self, layer: nn.Module) -> None:
        dense = layer.forward

        def forward(*arguments: Any, **named: Any) -> Any:
            (x,) = *arguments, *named.values()
            if layer in self._moments:
                is_masked = self._mask is not None and self._mask.shape == x.shape[:-1]
                rows = x[self._mask != 0] if is_masked else x.reshape(-1, x.shape[-1])
                self._moments[layer].add(rows)
            self._called.append(layer)
            if len(self._called) == self._enough:
                raise _Enough
            return self._stand_ins.get(layer, dense)(x)

        vars(layer)["forward"] = forward
        self.callback(vars(layer).pop, "forward")

    def replace(self, layer: nn.Module, stand_in: nn.Module) -> None:
        """Later layers then learn from the inputs that they will really get."""
        self._stand_ins[layer] = stand_in

    def gather(self, stage: Sequence[nn.Module]) -> dict[nn.Module, Moments]:
        self._moments = {layer: Moments(layer) for layer in stage}
        for number, batch in enumerate(self._batches):
            is_known = number < len(self._calls)
            calls = enumerate(self._calls[number] if is_known else (), 1)
            self._enough = max((i for i, layer in calls if layer in self._moments), default=-1)
            self._called = []
            self._run(batch)
            if not is_known:
                self._calls.append(self._called)
        return self._moments

    def _run(self, batch: Any) -> None:
        named = batch if isinstance(batch, Mapping) else {}
        arguments = () if named is batch else (batch,) if isinstance(batch, Tensor) else batch
        self._mask = named.get("attention_mask")
        with contextlib.suppress(_Enough):
            self._model(*arguments, **named)
