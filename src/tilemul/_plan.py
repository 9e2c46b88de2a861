"""An einsum planned ahead, to be printed, called many times, or forced to a candidate."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tilemul import _einsum, _einsum_steps, _native, _path, _steps, _subscripts
from tilemul._einsum_steps import Einsum
from tilemul._geometry import Geometry, Strided, geometry_of
from tilemul._steps import Step

_NOTABLE_SHARE = 0.04  # of the time; a step that takes less offers no candidates


class Alternative(NamedTuple):
    step: int
    candidate: int  # among that step's
    name: str


class _Planner:
    """What a plan's cache calls. It must not refer back to the plan, or neither is ever freed."""

    def __init__(self, given: _einsum_steps.Options, out: Any, operands: Sequence[Any]) -> None:
        self.given = given
        self.operands = tuple(geometry_of(np.asarray(operand)) for operand in operands)
        self.out = None if out is None else geometry_of(out)
        self.einsum = Einsum(given, self.out, self.operands)
        self.runner = _einsum.without_steps(self.einsum, given)
        self.steps = self.einsum.steps() if self.runner is None else []
        self.use(self.steps)

    def use(self, steps: list[Step]) -> None:
        self.steps = steps
        if steps:
            self.runner = _steps.as_call(steps, len(self.operands))

    def __call__(self, _: None, out: Strided | None, *arrays: Strided) -> Any:
        if len(arrays) != len(self.operands):
            raise ValueError(f"the plan takes {len(self.operands)} operands, not {len(arrays)}")
        operands = tuple(map(geometry_of, arrays))
        for i, (given, planned) in enumerate(zip(operands, self.operands, strict=True)):
            if given.shape != planned.shape:
                raise ValueError(f"operand {i} has shape {given.shape}, not {planned.shape}")
            if given.dtype != planned.dtype:
                raise TypeError(f"operand {i} has type {given.dtype}, not {planned.dtype}")
        target: Geometry | None = None if out is None else geometry_of(out)
        call = self.runner if isinstance(self.runner, _native.Call) else None
        fits = target == self.out or (call is not None and target == geometry_of(call))
        if operands == self.operands and fits:
            return self.runner
        return _einsum.describe(self.given, target, *operands)


class Plan:
    """Made by `tilemul.plan`. It holds no array, and any number of threads may call it."""

    def __init__(self, planner: _Planner) -> None:
        self._planner = planner
        self._calls = _native.CallCache(planner)
        self._scales: tuple[complex, complex] = 1, 0

    def __call__(
        self,
        *operands: Any,
        out: NDArray[Any] | None = None,
        alpha: complex | None = None,
        beta: complex | None = None,
    ) -> Any:
        """Operands must have the planned shapes and dtypes; other strides are planned anew."""
        alpha = self._scales[0] if alpha is None else alpha
        beta = self._scales[1] if beta is None else beta
        return self._calls(out, alpha, beta, None, *operands)

    @property
    def _steps(self) -> list[Step]:
        return self._planner.steps

    @cached_property
    def _alternatives(self) -> list[Alternative]:
        """Each changes one step. The first leaves the planner's own choice in all."""
        pairs = [step.pair for step in self._steps if step.pair is not None]
        if len(pairs) <= 1:
            names = pairs[0].candidates() if pairs else ["no kernel to choose"]
            return [Alternative(0, i, name) for i, name in enumerate(names)]
        cycles = [pair.plan(0).cycles for pair in pairs]
        alternatives = [Alternative(0, 0, "the planner's choice in every step")]
        for step, pair in enumerate(pairs):
            if cycles[step] >= _NOTABLE_SHARE * sum(cycles):
                rivals = list(enumerate(pair.candidates()))[1:]
                alternatives += [Alternative(step, i, f"step {step}: {x}") for i, x in rivals]
        return alternatives

    @property
    def candidates(self) -> tuple[str, ...]:
        """The planner's alternatives, its own choice first; `plan(candidate=i)` forces one."""
        return tuple(alternative.name for alternative in self._alternatives)

    def _force(self, candidate: int) -> None:
        count = len(self._alternatives)
        if not 0 <= operator.index(candidate) < count:
            raise _NoSuchCandidate(f"candidate {candidate} is out of range: there are {count}")
        chosen = self._alternatives[candidate]
        self._planner.use(
            [
                step._replace(call=step.pair.plan(chosen.candidate if i == chosen.step else 0))
                for i, step in enumerate(self._steps)
                if step.pair is not None
            ]
        )

    def __repr__(self) -> str:
        einsum, call = self._planner.einsum, self._planner.runner
        equation = einsum.equation
        lines = [f"plan for {equation} in {einsum.dtype}"]
        if not isinstance(call, _native.Call):
            how = "computed by NumPy" if einsum.needs_numpy else "in slices, to fit memory_limit"
            return f"{lines[0]}: {'a view' if einsum.view() else how}"
        contractions, terms = einsum.contractions(), list(equation.inputs)
        if len(contractions) > 1:
            lines.append(f"path: {_path.as_path(contractions, len(terms))}")
        for i, (step, (reads, labels)) in enumerate(zip(self._steps, contractions, strict=True)):
            spelled = equation._replace(inputs=tuple(terms[x] for x in reads), output=labels)
            lines.append(
                f"step {i}: {spelled}, shape {step.call.shape}, {step.call.flops:.4g} flops"
            )
            lines += [f"  {line}" for line in step.call.describe().splitlines()]
            terms.append(labels)
        lines.append(
            f"flops: {call.flops:.4g}; scratch: {call.scratch_bytes} bytes a thread; "
            f"temporaries: {call.workspace_bytes} bytes"
        )
        return "\n".join(lines)


class _NoSuchCandidate(IndexError, ValueError):
    """It is both an index out of range and a bad argument."""


def plan(
    *operands: Any,
    out: NDArray[Any] | None = None,
    alpha: complex = 1,
    beta: complex = 0,
    dtype: DTypeLike | None = None,
    casting: str = "safe",
    order: str | None = "K",
    optimize: Any = True,
    conj: Sequence[bool] | None = None,
    memory_limit: int | str | None = None,
    candidate: int | None = None,
) -> Plan:
    """Plan `einsum` with these arguments, reading only the arrays' shapes, strides and dtypes.

    `candidate` forces one of the plan's `candidates`, whatever the tuner has stored.
    """
    if out is not None and not isinstance(out, np.ndarray):
        raise TypeError(f"out must be a NumPy array, not {type(out).__name__}")
    subscripts, arrays = _subscripts.split_arguments(operands)
    given = _einsum_steps.options(subscripts, dtype, casting, order, optimize, conj, memory_limit)
    made = Plan(_Planner(given, out, arrays))
    made._scales = alpha, beta
    if made._steps:
        _steps.check_factors(made._steps[-1], alpha, beta)
    if candidate is not None:
        made._force(candidate)
    return made
