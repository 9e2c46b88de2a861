"""An einsum planned ahead, to be printed, called many times, forced to a candidate, or tuned."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tilemul import _native
from tilemul._numpy import _einsum
from tilemul._ops import _calls, _tune
from tilemul._ops._candidates import PlannedEinsum
from tilemul._ops._einsum import CheckedEinsum
from tilemul._rules._geometry import Strided, geometry_of
from tilemul._rules._operands import plain_array
from tilemul._tuning import _contest


class _PlanSpec(NamedTuple):
    planned: PlannedEinsum

    def plan(self, out: Strided | None, *arrays: Strided) -> _calls.Runner:
        planned, einsum = self.planned, self.planned.einsum
        if len(arrays) != len(einsum.operands):
            raise ValueError(f"the plan takes {len(einsum.operands)} operands, not {len(arrays)}")
        operands = tuple(map(geometry_of, arrays))
        for i, (operand, wanted) in enumerate(zip(operands, einsum.operands, strict=True)):
            if operand.shape != wanted.shape:
                raise ValueError(f"operand {i} has shape {operand.shape}, not {wanted.shape}")
            if operand.dtype != wanted.dtype:
                raise TypeError(f"operand {i} has type {operand.dtype}, not {wanted.dtype}")
        target = None if out is None else geometry_of(out)
        is_its_result = planned.steps and target == geometry_of(einsum.result())
        if operands != einsum.operands or not (target == einsum.out or is_its_result):
            planned = PlannedEinsum(CheckedEinsum(einsum.spec, target, operands))
        return planned.runner()


class Plan:
    """A planned einsum, which `plan` and `tune` return.

    Call it to compute the einsum. Print it to see the order of contraction, the scratch memory,
    and each step's kernel, tile, packing and floating-point operations. A plan holds no array, and
    any number of threads may call it at once. It cannot be pickled.

    Examples:
        >>> a = np.ones((4, 4))
        >>> square = tm.plan("ij,jk->ik", a, a)
        >>> str(square).splitlines()[0]
        'plan for ij,jk->ik in float64'
        >>> len(square.candidates) >= 1
        True
    """

    def __init__(self, planned: PlannedEinsum, alpha: complex, beta: complex) -> None:
        self._planned, self._alpha, self._beta = planned, alpha, beta
        self._enter, self._spec = _native.CallCache(1 << 20).arrays, _PlanSpec(planned)

    def __call__(
        self,
        *operands: Any,
        out: NDArray[Any] | None = None,
        alpha: complex | None = None,
        beta: complex | None = None,
    ) -> Any:
        """Compute the planned einsum.

        Args:
            *operands: The arrays, without subscripts. They must have the planned shapes and types.
                Other strides are allowed, and are planned anew.
            out: An array to write the result to, as in `matmul`.
            alpha: A factor on the contraction. By default, the one given to `plan`.
            beta: A factor on what `out` holds. By default, the one given to `plan`.

        Returns:
            The result, as from `einsum`.

        Raises:
            ValueError: If the number of operands or a shape differs from the planned one.
            TypeError: If a type differs from the planned one.

        Examples:
            >>> a = np.array([[1.0, 2.0], [3.0, 4.0]])
            >>> product = tm.plan("ij,jk->ik", a, a)
            >>> product(a, np.eye(2), alpha=10).tolist()
            [[10.0, 20.0], [30.0, 40.0]]
        """
        alpha = self._alpha if alpha is None else alpha
        beta = self._beta if beta is None else beta
        return self._enter(out, alpha, beta, self._spec, *operands)

    @property
    def candidates(self) -> tuple[str, ...]:
        """Descriptions of the ways in which the planner could run this einsum.

        The first is its own choice, and `plan(..., candidate=i)` forces another. Their number,
        order and wording depend on the processor, and may change between releases.
        """
        return self._planned.candidates

    def __repr__(self) -> str:
        return str(self._planned)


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
    """Plan an `einsum` without computing it, to inspect the plan or to call it later.

    Only the shapes, strides and types of the arrays are read. `einsum` caches its own plans, so
    repeated calls do not need this function in order to be fast.

    Args:
        *operands: The subscripts and the arrays, as in `einsum`, but no `BlockSparse`.
        out: An array like the one that calls will write to. It is not kept, so pass `out` to each
            call too.
        alpha: The default `alpha` of the plan's calls.
        beta: The default `beta` of the plan's calls.
        dtype: The type of the product, as in `einsum`.
        casting: NumPy's casting rule, as in `einsum`.
        order: The memory layout of a new result, as in `einsum`.
        optimize: How to choose the order of contraction, as in `einsum`.
        conj: Which operands to conjugate, as in `einsum`.
        memory_limit: The most elements that one intermediate may have, as in `einsum`.
        candidate: An index into the plan's `candidates`. It forces that one, whatever `tune` has
            stored.

    Returns:
        A `Plan`, which can be printed and called.

    Examples:
        >>> a, b = np.ones((8, 3, 4)), np.ones((4, 5))
        >>> product = tm.plan("bij,jk->bik", a, b)
        >>> product(a, b).shape
        (8, 3, 5)
    """
    if out is not None and not isinstance(out, np.ndarray):
        raise TypeError(f"out must be a NumPy array, not {type(out).__name__}")
    spec, arrays = _einsum.spec_of(operands, dtype, casting, order, optimize, conj, memory_limit)
    geometries = tuple(geometry_of(plain_array(array)) for array in arrays)
    einsum = CheckedEinsum(spec, None if out is None else geometry_of(out), geometries)
    planned = PlannedEinsum(einsum, candidate)
    if planned.steps:
        _calls.check_factors(planned.steps[-1], alpha, beta)
    return Plan(planned, alpha, beta)


def tune(*operands: Any, budget: float = 5.0, progress: bool = True, **options: Any) -> Plan:
    """Time the ways of running an einsum on this machine, and store the fastest in a file.

    Later dense products with the same shapes, strides and types use the stored choice, in this
    process and in those that start later. `config()["tuning_file"]` names the file.

    The timings run on new arrays like yours, so tuning needs about as much memory again, and
    neither reads nor writes your data. For a slice of a much larger array, the gaps between its
    rows are shortened. Each step of an einsum of several operands is tuned on its own.

    Args:
        *operands: The subscripts and the arrays, as in `plan`.
        budget: Roughly the most seconds to spend. A call that has begun is finished. If the budget
            allows fewer than about ten calls, the planner's own choice is stored, so give a slow
            product a larger one.
        progress: Whether to show a progress bar, on a terminal or in a notebook.
        **options: Any keyword argument of `plan` except `candidate`.

    Returns:
        A `Plan` that runs the stored choice.

    Examples:
        >>> a, b = np.ones((24, 70)), np.ones((70, 30))
        >>> tuned = tm.tune("ij,jk->ik", a, b, budget=0.05, progress=False)
        >>> np.array_equal(tuned(a, b), a @ b)
        True
    """
    _contest.check_request(budget, options.get("candidate"))
    made = plan(*operands, **options)
    _tune.tune(made._planned, made._beta != 0, budget, progress)
    return made
