"""`plan` and `tune` on tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilemul.torch import _checks, _dense
from tilemul.torch._backend import backend_for
from tilemul.torch._contraction import contraction, route_text, split_arguments


class Plan:
    """A contraction for tensors of fixed shapes, types and device. Print it, or call it."""

    def __init__(
        self,
        arguments: Sequence[Any],
        tuning: dict[str, Any] | None,
        /,
        *,
        out: Tensor | None = None,
        alpha: complex = 1,
        beta: complex = 0,
        dtype: torch.dtype | None = None,
        casting: str = "safe",
        order: str = "K",
        optimize: Any = True,
        conj: Sequence[bool] | None = None,
        memory_limit: int | None = None,
        candidate: int | None = None,
    ) -> None:
        self._subscripts, named = split_arguments(arguments)
        _checks.check_tensors(named)
        route = route_text(self._subscripts, named, optimize, memory_limit, candidate)
        self._options = (dtype, casting, conj, route)
        self._finish = (alpha, beta, order)
        self._signature = [_signature(tensor) for tensor in named.values()]
        call = contraction(*_dense.request_of(self._subscripts, named, out, *self._options))
        if out is not None:
            _checks.check_out(out, call.shape, alpha, beta)
        # Tuning writes results, so it gets a tensor of its own.
        target = (
            call.new_result() if out is None else out.new_empty_strided(out.shape, out.stride())
        )
        self._described = backend_for(target.device).plan(call, target, tuning)

    @property
    def candidates(self) -> Any:
        """The planner's alternatives; `plan(..., candidate=i)` forces one."""
        return self._described.candidates

    def __call__(self, *operands: Tensor, out: Tensor | None = None) -> Tensor:
        if len(operands) != len(self._signature):
            raise ValueError(f"the plan takes {len(self._signature)} operands, not {len(operands)}")
        _, named = split_arguments((self._subscripts, *operands))
        _checks.check_tensors(named)
        for (name, tensor), planned in zip(named.items(), self._signature, strict=True):
            given = _signature(tensor)
            if given != planned:
                error = ValueError if given[1] == planned[1] else TypeError
                raise error(f"{name} is {given} but the plan is for {planned}")
        request = _dense.request_of(self._subscripts, named, out, *self._options)
        return _dense.run(request, out, *self._finish)

    def __repr__(self) -> str:
        return str(self._described)


def _signature(tensor: Tensor) -> tuple[Any, ...]:
    return tuple(tensor.shape), tensor.dtype, tensor.device


def plan(*operands: Any, **options: Any) -> Plan:
    """Plan an einsum, reading no values. Takes `einsum`'s options, and `candidate`."""
    return Plan(operands, None, **options)


def tune(*operands: Any, budget: float = 5.0, progress: bool = True, **options: Any) -> Plan:
    """Time an einsum's candidates, store the verdict for later calls, and return the plan."""
    if options.get("candidate") is not None:
        raise TypeError("tune chooses the candidate; use plan to force one")
    return Plan(operands, {"budget": budget, "progress": progress}, **options)
