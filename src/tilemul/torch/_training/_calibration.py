"""The statistics of layers' inputs, gathered from batches for a few layers at a time."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from tilemul import _native, _patches
from tilemul.torch._fusion import _blocks
from tilemul.torch._layers._dense import (
    are_experts,
    base_of,
    is_transposed,
    matrix_of,
    weight_names,
)
from tilemul.torch._training._finished_blocks import FinishedBlocks
from tilemul.torch._training._moments import Moments
from tilemul.torch._training._padding import Arguments, Padding
from tilemul.torch._weights._float import float_linear

# A stage is the layers whose statistics are gathered in one pass over the batches. Stages are
# enlarged until there are this few, or until their statistics have this many elements.
_MOST_STAGES, _MOST_ELEMENTS = 16, 1 << 25
# A fit holds at least so many squares of a layer's inputs: sums, covariance, and two factors.
_SQUARES_OF_A_FIT = 4


def as_batches(calibration: Any) -> list[Arguments]:
    batches = [calibration] if isinstance(calibration, (Tensor, Mapping)) else list(calibration)
    if not batches:
        raise ValueError("calibration has no batches")
    for batch in batches:
        if not isinstance(batch, (Tensor, tuple, list, Mapping)):
            kind = type(batch).__name__
            raise TypeError(f"a batch of calibration is a tensor, a tuple or a dict, not {kind}")
    return [
        ((), dict(x)) if isinstance(x, Mapping) else ((x,) if isinstance(x, Tensor) else (*x,), {})
        for x in batches
    ]


def _check_memory(layer: nn.Module, name: str) -> None:
    """The system would grant each square, and kill the process once they are written."""
    weights = [matrix_of(layer, weight) for weight in weight_names(layer)]
    inputs, itemsize = max(x.shape[-1] for x in weights), max(weights[0].itemsize, 4)
    needed, there = _SQUARES_OF_A_FIT * itemsize * inputs**2, _native.physical_memory_bytes()
    if needed > there:
        raise MemoryError(
            f"calibrating the {inputs:,} inputs of {name or 'the layer'} takes at least "
            f"{needed / 1e9:,.0f} GB, and this machine has {there / 1e9:,.0f}: "
            "leave it out by `filter`"
        )


def _stages_of(layers: Sequence[nn.Module]) -> Iterator[list[nn.Module]]:
    sizes = [matrix_of(layer, weight_names(layer)[0]).shape[-1] ** 2 for layer in layers]
    room = max(2 * max(sizes), min(sum(sizes) // _MOST_STAGES, _MOST_ELEMENTS))
    stage, used = list[nn.Module](), 0
    for layer, size in zip(layers, sizes, strict=True):
        if used + size > room:
            yield stage
            stage, used = [], 0
        stage.append(layer)
        used += size
    yield stage


class RoutedRows:
    """The inputs of stacked experts, and which experts each chose. The moments of every expert
    would take far more memory."""

    def __init__(self) -> None:
        self.count = 0
        self.parts: list[tuple[Tensor, Tensor]] = []

    def add(self, rows: Tensor, chosen: Tensor) -> None:
        self.count += len(rows)
        self.parts.append((rows.clone(), chosen.clone()))

    def are_finite(self) -> bool:
        return all(rows.isfinite().all() for rows, _ in self.parts)


class _EndOfPass(BaseException):
    """Ends a forward pass, past any `except Exception` of the model's."""


@dataclasses.dataclass
class _Pass:
    call: Arguments
    padding: Padding | None = None  # if it could not be cut out of the batch
    layers: list[nn.Module] = dataclasses.field(default_factory=list)  # in the order of their calls
    finished: FinishedBlocks = dataclasses.field(default_factory=FinishedBlocks)


class Calibration(contextlib.ExitStack):
    """While it lasts, the model is in eval mode and the layers are watched."""

    def __init__(
        self, model: nn.Module, layers: Sequence[nn.Module], batches: list[Arguments]
    ) -> None:
        super().__init__()
        self._model, self._batches, self._layers = model, batches, list(layers)
        self._replacements: dict[nn.Module, Callable[..., Any]] = {}
        self._pending: set[nn.Module] = set()
        self._statistics: dict[nn.Module, Any] = {}
        self._too_late: set[nn.Module] = set()
        self._pass, self._called = _Pass(((), {})), list[nn.Module]()
        self._skips_blocks = True
        # For each layer, the one that has always been called just before it with the same input.
        self._twins: dict[nn.Module, nn.Module | None] = {}
        self._latest: Any = None, None  # the latest layer's input, and its version then
        self._names = {module: name for name, module in model.named_modules()}
        for layer in layers:
            _check_memory(layer, self._names[layer])
        for module in model.modules():
            self.callback(setattr, module, "training", module.training)
        model.eval()
        self.push(_patches.TORCH_FUSED_TRANSFORMER.apply())
        self.enter_context(_blocks.suspended(model))
        for layer in layers:
            self._wrap(layer, self._call_layer)
        # Those that are not to change, such as a tied head, can still end a pass early.
        self._dense = [module for module in model.modules() if base_of(module)]
        for layer in set(self._dense).difference(layers):
            self._wrap(layer, self._call_other_layer)
        for block in _blocks.repeated_blocks(model):
            self._wrap(block, self._call_block)

    def replace(self, layer: nn.Module, replacement: Callable[..., Any]) -> None:
        """Later layers then learn from the inputs that they will really get."""
        self._replacements[layer] = replacement

    def gather(self, title: str) -> Iterator[tuple[nn.Module, Any]]:
        """Each layer that the batches run, with its `Moments` or `RoutedRows`."""
        with tqdm(total=len(self._layers), desc=title, unit="layer", disable=None) as progress:
            passes = [each for batch in self._batches for each in self._passes_of(batch)]
            self._skips_blocks = self._can_skip_blocks(passes[0])
            self._pending = set(self._layers)
            for stage in _stages_of(self._layers):
                gathered = self._gather_or_fall_back(stage, passes)
                for layer in stage:
                    if (statistics := gathered.pop(layer)).count:
                        yield layer, statistics
                    progress.update()
                self._pending.difference_update(stage)

    def _wrap(self, module: nn.Module, call: Callable[..., Any]) -> None:
        own, plain = vars(module).get("forward"), module.forward
        # `Padding` reads the names of the arguments from its signature.
        vars(module)["forward"] = functools.wraps(plain)(functools.partial(call, module, plain))
        self.callback(
            lambda: vars(module).update(forward=own) if own else vars(module).pop("forward")
        )

    def _call_block(self, _: nn.Module, plain: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._pass.finished.call(plain, *args, **kwargs)

    def _call_other_layer(self, layer: Any, plain: Any, /, *args: Any, **kwargs: Any) -> Any:
        if layer in self._too_late:
            raise _EndOfPass
        self._called.append(layer)
        self._latest = self._latest[0], None
        return plain(*args, **kwargs)

    def _call_layer(self, layer: Any, plain: Any, /, *args: Any, **kwargs: Any) -> Any:
        inputs = *args, *kwargs.values()
        if layer in self._too_late:
            raise _EndOfPass
        if layer in self._pending:
            self._pass.finished.stop()
        if not self._pending:
            self._note_twin(layer, inputs[0])
        if (statistics := self._statistics.get(layer)) is not None:
            statistics.add(*[self._real_rows(layer, x) for x in inputs[:2]])
        self._called.append(layer)
        if replacement := self._replacements.get(layer):
            return replacement(*inputs)
        if are_experts(layer):
            return plain(*inputs)
        result = float_linear(inputs[0], layer.weight, layer.bias, is_transposed(layer))
        return plain(*inputs) if result is None else result

    def _note_twin(self, layer: nn.Module, x: Tensor) -> None:
        version = None if x.is_inference() else x._version
        is_same = x is self._latest[0] and version is not None and version == self._latest[1]
        twin = self._called[-1] if is_same and self._called and not are_experts(layer) else None
        self._twins[layer] = twin if self._twins.get(layer, twin) is twin else None
        self._latest = x, version

    def _real_rows(self, layer: nn.Module, x: Tensor) -> Tensor:
        padding = self._pass.padding
        rows = x if padding is None else padding.real_rows(x, self._names[layer])
        return rows.reshape(-1, x.shape[-1])

    def _gather_or_fall_back(self, stage: list[nn.Module], passes: list[_Pass]) -> dict[Any, Any]:
        if self._skips_blocks:
            with contextlib.suppress(Exception):
                gathered = self._gather_stage(stage, passes)
                if all(each.are_finite() for each in gathered.values()):
                    return gathered
            self._skips_blocks = False
            for each in passes:
                each.finished = FinishedBlocks()
        return self._gather_stage(stage, passes)

    def _gather_stage(self, stage: list[nn.Module], passes: list[_Pass]) -> dict[Any, Any]:
        gathered: dict[Any, Any] = {}
        self._statistics = {}
        for layer in stage:
            twin: Any = self._twins.get(layer)
            if isinstance(gathered.get(twin), Moments) and all(
                each.layers.count(twin) == each.layers.count(layer) for each in passes
            ):
                gathered[layer] = gathered[twin]
            elif are_experts(layer):
                gathered[layer] = self._statistics[layer] = RoutedRows()
            else:
                moments = Moments(matrix_of(layer).shape[1], matrix_of(layer).dtype)
                gathered[layer] = self._statistics[layer] = moments
        # New weights change which experts run, so only a layer after the stage can end a pass.
        later = set(self._dense[self._dense.index(stage[-1]) + 1 :])
        for each in passes:
            ends = [i for i, layer in enumerate(each.layers) if layer in gathered]
            self._too_late = later & {*each.layers} - {*each.layers[: ends[-1]]} if ends else set()
            self._run(each, None if self._skips_blocks else 0)
        self._statistics = {}
        return gathered

    def _passes_of(self, batch: Arguments) -> list[_Pass]:
        def tried(each: _Pass) -> _Pass:
            each.layers = self._run(each, 0)
            return each

        whole = self._start(_Pass(batch), 0)
        padding = Padding(self._model, batch)  # which may have to run the model
        if not padding:
            whole.layers = self._called
            return [whole if whole.layers else tried(whole)]
        with contextlib.suppress(Exception):  # a model may take only one length
            return [tried(_Pass(piece)) for piece in padding.pieces()]
        return [tried(_Pass(batch, padding))]

    def _can_skip_blocks(self, sample: _Pass) -> bool:
        """Whether the last layer's input is the same without them: they may have side effects."""
        trial, skipped = _Pass(sample.call, sample.padding), sample.finished.calls - 1
        inputs = []
        ends = [i for i, layer in enumerate(sample.layers) if layer in self._layers]
        self._too_late = {*sample.layers} - {*sample.layers[: max(ends, default=0) + 1]}
        try:
            for _ in range(2 * (skipped > 0)):
                self._run(trial, skipped)
                inputs.append(self._latest[0])
            return bool(inputs) and torch.equal(*inputs)
        except Exception:
            return False

    def _start(self, each: _Pass, most_finished: int | None) -> _Pass:
        self._pass, self._called = each, []
        each.finished.start(most_finished)
        return each

    def _run(self, each: _Pass, most_finished: int | None) -> list[nn.Module]:
        self._start(each, most_finished)
        with contextlib.suppress(_EndOfPass):
            self._model(*each.call[0], **each.call[1])
        return self._called
