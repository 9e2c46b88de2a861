"""`plan` and `tune` on tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tilemul._tuning import _contest
from tilemul.torch import _checks, _dense
from tilemul.torch._backends._interface import Tuning
from tilemul.torch._backends._selection import backend_for
from tilemul.torch._dispatch import compute
from tilemul.torch._ops._einsum import Einsum, without_lazy_conjugates


class Plan:
    """A contraction for tensors of fixed shapes, types and device, from `plan` or `tune`.

    Print it to see how each step will run, or call it to compute the contraction.

    Examples:
        >>> a = torch.ones(4, 4)
        >>> planned = tt.plan("ij,jk->ik", a, a)
        >>> len(planned.candidates) >= 1
        True
        >>> torch.equal(planned(a, a), a @ a)
        True
    """

    def __init__(
        self,
        arguments: Sequence[Any],
        tuning: Tuning | None,
        /,
        *,
        out: Tensor | None = None,
        alpha: complex = 1,
        beta: complex = 0,
        candidate: int | None = None,
        **options: Any,
    ) -> None:
        given, operands = _dense.contraction_of(arguments, **options)
        self._einsum, self._factors = Einsum(given._replace(candidate=candidate)), (alpha, beta)
        cast = _dense.autocast_for(given, operands, out)
        contraction = self._einsum.checked(out, cast)
        tensors, flags = without_lazy_conjugates(contraction.conj, cast)
        self._signature = [_signature(tensor) for tensor in operands]
        if out is not None:
            _checks.check_factors(contraction.dtype, alpha, beta)
        self._report = backend_for(tensors[0].device).report_einsum(
            out, *tensors, contraction=contraction._replace(conj=tuple(flags)), tuning=tuning
        )

    @property
    def candidates(self) -> Any:
        """The names of the alternatives to this plan. `plan(..., candidate=i)` forces one."""
        return self._report.candidates

    def __call__(self, *operands: Tensor, out: Tensor | None = None) -> Tensor:
        """Compute the contraction, with the `alpha` and `beta` that it was planned with.

        Args:
            *operands: Tensors of the planned shapes, types and device.
            out: A tensor to write the result to. Without it, the call is differentiable.

        Returns:
            The result, which is `out` if that is given.

        Raises:
            ValueError: If an operand has another shape or device.
            TypeError: If an operand has another type.

        Examples:
            >>> planned = tt.plan("i,i->", torch.empty(3), torch.empty(3), alpha=2)
            >>> float(planned(torch.ones(3), torch.ones(3)))
            6.0
        """
        if len(operands) != len(self._signature):
            raise ValueError(f"the plan takes {len(self._signature)} operands, not {len(operands)}")
        for i, (tensor, planned) in enumerate(zip(operands, self._signature, strict=True)):
            if isinstance(tensor, Tensor) and (given := _signature(tensor)) != planned:
                error = ValueError if given[1] == planned[1] else TypeError
                raise error(f"operand {i} is {given} but the plan is for {planned}")
        tensors = _dense.autocast_for(self._einsum.contraction, operands, out)
        return compute(self._einsum, tensors, out, *self._factors)

    def __repr__(self) -> str:
        return str(self._report)


def _signature(tensor: Tensor) -> tuple[Any, ...]:
    return tuple(tensor.shape), tensor.dtype, tensor.device


def plan(*operands: Any, **options: Any) -> Plan:
    """Plan an einsum on tensors without running it, to see or to choose how it runs.

    You need no plan for speed: `einsum` makes one in its first call and keeps it.

    Args:
        *operands: The subscripts and tensors, as for `einsum`. Their values are not read.
        **options: The keywords of `einsum`, and `candidate`: an index into a plan's `candidates`,
            which forces that one.

    Returns:
        The plan. Print it, or call it with tensors of the same shapes, types and device.

    Examples:
        >>> a, b = torch.ones(2, 3), torch.ones(3, 2)
        >>> planned = tt.plan("ij,jk->ik", a, b)
        >>> planned(a, b).tolist()
        [[3.0, 3.0], [3.0, 3.0]]
    """
    return Plan(operands, None, **options)


def tune(*operands: Any, budget: float = 5.0, progress: bool = True, **options: Any) -> Plan:
    """Time the candidate plans of an einsum on tensors, and store the fastest.

    Later products with the same shapes, strides and types use it, in any process. It is stored
    in the same file as the results of `tilemul.tune`.

    Args:
        *operands: The subscripts and tensors, as for `einsum`.
        budget: Roughly the most seconds to spend.
        progress: Whether to show a progress bar on a terminal or in a notebook.
        **options: The keywords of `einsum`.

    Returns:
        The plan of the fastest candidate, as `plan` returns it.

    Examples:
        >>> a, b = torch.ones(24, 70), torch.ones(70, 30)
        >>> tuned = tt.tune("ij,jk->ik", a, b, budget=0.05, progress=False)
        >>> torch.equal(tuned(a, b), a @ b)
        True
    """
    _contest.check_request(budget, options.get("candidate"))
    return Plan(operands, Tuning(budget, progress), **options)
