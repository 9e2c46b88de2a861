"""The planner's candidates for each step of an einsum, with a stopwatch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilemul import _native
from tilemul._planning._candidates import PlannedEinsum
from tilemul._rules._geometry import Strided
from tilemul._system._processor import tuning_device
from tilemul._tuning import _contest, _store

_SHORTEST_SAMPLE = 2e-3  # seconds; shorter calls are timed in batches


def _scratch_like(array: Strided) -> NDArray[Any]:
    """New memory with the same shape, strides and type, full of ones."""
    reaches = [max(n - 1, 0) * s for n, s in zip(array.shape, array.strides, strict=True)]
    memory = np.zeros(sum(map(abs, reaches)) + array.dtype.itemsize, np.uint8)
    start = -sum(reach for reach in reaches if reach < 0)
    scratch: NDArray[Any] = np.ndarray(array.shape, array.dtype, memory, start, array.strides)
    scratch[tuple(slice(None if stride else 1) for stride in array.strides) or ...] = 1
    return scratch


def _sampler(
    call: _native.Call, out: Any, beta: int, operands: Sequence[Any], tick: Callable[[], None]
) -> _contest.Sampler:
    run, repeats = _native.CallCache(1 << 16).arrays, 1
    arguments = out, 1, beta, (lambda *_: call,), *operands

    def sample() -> float:
        nonlocal repeats
        tick()
        start = perf_counter()
        for _ in itertools.repeat(None, repeats):
            run(*arguments)
        seconds = (perf_counter() - start) / repeats
        repeats = math.ceil(_SHORTEST_SAMPLE / seconds)
        return seconds

    return sample


def _verdicts(planned: PlannedEinsum, adds_to_out: bool, budget: float, bar: Any) -> dict[str, str]:
    """The best candidate for each distinct problem among the plan's steps."""
    steps, einsum, start = planned.steps, planned.einsum, perf_counter()
    arrays: list[Strided] = [*einsum.operands, *(step.call for step in steps)]
    problems = {step.pair.key(): (step, step.pair) for step in steps if step.pair is not None}
    verdicts: dict[str, str] = {}

    def tick() -> None:
        done = max((perf_counter() - start) / budget, len(verdicts) / len(problems))
        bar.set_description_str(f"step {len(verdicts) + 1} of {len(problems)}", refresh=False)
        bar.update(min(done, 1) - bar.n)

    # The costliest step goes first, with its share of the budget; what it leaves passes on.
    cycles = {key: step.call.cycles + 1 for key, (step, _) in problems.items()}
    for key in sorted(problems, key=cycles.__getitem__, reverse=True):
        step, pair = problems[key]
        names, chosen = pair.candidates(), 0
        share = cycles[key] / sum(cycles[other] for other in cycles.keys() - verdicts.keys())
        if len(names) > 1 and perf_counter() < start + budget:
            is_last = step is steps[-1]
            target = einsum.out if is_last else step.call
            out = None if target is None else _scratch_like(target)
            beta = int(is_last and out is not None and adds_to_out)
            operands = [_scratch_like(arrays[read]) for read in step.reads]
            samplers = [
                _sampler(pair.plan(i), out, beta, operands, tick) for i in range(len(names))
            ]
            chosen = _contest.winner(samplers, share * (start + budget - perf_counter()))
        verdicts[key] = names[chosen]
    return verdicts


def tune(planned: PlannedEinsum, adds_to_out: bool, budget: float, progress: bool) -> None:
    """Store the verdicts, and make the plan follow them."""
    with _contest.progress_bar(progress) as bar:
        verdicts = _verdicts(planned, adds_to_out, min(budget, 1e9), bar)
    if verdicts:
        _store.record_all(tuning_device(), verdicts)
        _native.forget_calls()
    # Set here rather than looked up, as the store may be switched off.
    planned.choose([pair.candidates().index(verdicts[pair.key()]) for pair in planned.pairs])
