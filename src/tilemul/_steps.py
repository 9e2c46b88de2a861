"""Planned steps, the stuff of einsums, plans and graphs alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from tilemul import _config, _native
from tilemul._geometry import nbytes
from tilemul._tuning import _store


class Step(NamedTuple):
    call: _native.Call
    reads: tuple[int, ...]  # results are numbered on from the operands
    pair: _native.Pair | None = None  # what a dense step was planned from


def planned(pair: _native.Pair, reads: tuple[int, ...]) -> Step:
    """The planner's choice, unless the tuner has stored one that it still offers."""
    candidate = 0
    if _store.in_use() and (choice := _store.lookup(_config.tuning_device(), pair.key())):
        names = pair.candidates()
        candidate = names.index(choice) if choice in names else 0
    return Step(pair.plan(candidate), reads, pair)


def check_factors(step: Step, alpha: Any, beta: Any) -> None:
    """Raise now what a run with these factors would raise."""
    _native.program(2, [], [(step.call, [0] * len(step.reads), 1, alpha, beta, [])])


def as_call(steps: Sequence[Step], operands: int) -> _native.Call:
    """The steps as one call, whose result is that of the last."""
    if len(steps) == 1 and steps[0].reads == tuple(range(operands)):
        return steps[0].call
    # In a program, the buffer after the operands is `out`, and the temporaries follow it.
    numbered = [
        (
            step.call,
            [read + (read >= operands) for read in step.reads],
            operands if i == len(steps) else operands + i,
            1,
            0,
            (),
        )
        for i, step in enumerate(steps, 1)
    ]
    return _native.program(operands, [nbytes(step.call) for step in steps[:-1]], numbered)
