"""`tilemul.tune`: the planner's candidates for each step of an einsum, with a stopwatch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilemul import _config, _native
from tilemul._geometry import Strided
from tilemul._plan import Plan, plan
from tilemul._progress import Progress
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


def _sampler(call: _native.Call, arguments: Sequence[Any], tick: Callable[[], None]) -> Any:
    run, repeats = _native.CallCache(lambda *_: call), 1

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


def _verdicts(made: Plan, budget: float, bar: Progress) -> dict[str, str]:
    """The best candidate for each distinct problem among the plan's steps."""
    steps, planner, start = made._steps, made._planner, perf_counter()
    arrays: list[Strided] = [*planner.operands, *(step.call for step in steps)]
    problems = {step.pair.key(): (step, step.pair) for step in steps if step.pair is not None}
    verdicts: dict[str, str] = {}

    def tick() -> None:
        label = f"tuning step {len(verdicts) + 1} of {len(problems)}"
        bar.show(max((perf_counter() - start) / budget, len(verdicts) / len(problems)), label)

    # The costliest step goes first, with its share of the budget; what it leaves passes on.
    cycles = {key: step.call.cycles + 1 for key, (step, _) in problems.items()}
    for key in sorted(problems, key=cycles.__getitem__, reverse=True):
        step, pair = problems[key]
        names, chosen = pair.candidates(), 0
        share = cycles[key] / sum(cycles[other] for other in cycles.keys() - verdicts.keys())
        if len(names) > 1 and perf_counter() < start + budget:
            is_last = step is steps[-1]
            target = planner.out if is_last else step.call
            out = None if target is None else _scratch_like(target)
            beta = int(is_last and out is not None and made._scales[1] != 0)
            arguments = out, 1, beta, None, *(_scratch_like(arrays[read]) for read in step.reads)
            samplers = [_sampler(pair.plan(i), arguments, tick) for i in range(len(names))]
            chosen = _contest.winner(samplers, share * (start + budget - perf_counter()))
        verdicts[key] = names[chosen]
    return verdicts


def tune(*operands: Any, budget: float = 5.0, progress: bool = True, **options: Any) -> Plan:
    """Time the candidates of `plan(*operands, **options)`, store the verdict, return the plan.

    The arrays themselves are neither read nor written. Later calls of `matmul` and `einsum` on the
    same problem use the verdict, in this process and in others.

    budget: roughly the most seconds to spend.
    progress: whether to show a bar, on a terminal or in a notebook.
    """
    if options.get("candidate") is not None:
        raise TypeError("tune chooses the candidate; use plan to force one")
    if not budget > 0:
        raise ValueError(f"budget must be a positive number of seconds, not {budget}")
    made = plan(*operands, **options)
    with Progress(progress) as bar:
        verdicts = _verdicts(made, min(budget, 1e9), bar)
    if verdicts:
        _store.record_all(_config.tuning_device(), verdicts)
        _native.CallCache.forget_all()
    # Set here rather than looked up, as the store may be switched off.
    steps = []
    for step in made._steps:
        assert step.pair is not None
        chosen = step.pair.candidates().index(verdicts[step.pair.key()])
        steps.append(step._replace(call=step.pair.plan(chosen)))
    made._planner.use(steps)
    return made
