"""From an einsum's arguments to its planned steps."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tilemul import _dtypes, _intermediates, _native, _path, _subscripts
from tilemul._geometry import Geometry, Strided, axes_in, nbytes, resolve_order
from tilemul._intermediates import Term
from tilemul._path import Contraction
from tilemul._steps import Step, planned
from tilemul._subscripts import Equation

Order = Sequence[int] | None

_ONE = Term((), None, False)  # the second operand of a step that has one
_LARGE_INTERMEDIATE_BYTES = 1 << 20  # a smaller one is read from cache, in any layout


class Options(NamedTuple):
    """Hashable, to be the key of a call cache."""

    subscripts: _subscripts.Subscripts
    dtype: Any
    casting: Any
    order: Any
    strategy: _path.Strategy | None  # None is the default
    conj: tuple[bool, ...] | None


_DEFAULT_STRATEGY = _path.Strategy(True, None)


def options(
    subscripts: _subscripts.Subscripts,
    dtype: Any,
    casting: Any,
    order: Any,
    optimize: Any,
    conj: Any,
    memory_limit: Any,
) -> Options:
    if conj is not None:
        flags = tuple(conj) if np.iterable(conj) else None
        if flags is None or not all(
            isinstance(flag, (int, np.bool_, np.integer)) for flag in flags
        ):
            raise TypeError(f"conj must hold one bool for each operand, not {conj!r}")
        conj = tuple(map(bool, flags))
    return Options(subscripts, dtype, casting, order, _path.strategy(optimize, memory_limit), conj)


@lru_cache(maxsize=512)
def _is_one_step(equation: Equation) -> bool:
    """Whether no label is summed within one operand of two, which may be worth a step."""
    if len(equation.inputs) != 2:
        return len(equation.inputs) == 1
    a, b = map(set, equation.inputs)
    return (a ^ b) <= set(equation.output)


class Einsum:
    """One einsum on operands of given geometry, with its options checked."""

    def __init__(
        self, given: Sequence[Any], out: Strided | None, operands: Sequence[Strided]
    ) -> None:
        subscripts, dtype, casting, order, strategy, conj = given
        self.operands, self.out = operands, out
        self.shapes = [operand.shape for operand in operands]
        self.equation = _subscripts.parse(subscripts, tuple(map(len, self.shapes)))
        self.order = resolve_order(order, operands)
        self.strategy: _path.Strategy = strategy or _DEFAULT_STRATEGY
        self.conj: tuple[bool, ...] = (False,) * len(operands) if conj is None else conj
        if len(self.conj) != len(operands):
            raise ValueError(f"conj has {len(self.conj)} flags for {len(operands)} operands")
        dtypes = tuple([operand.dtype for operand in operands])
        out_dtype = None if out is None else out.dtype
        if len(dtypes) == 1 and dtype is None and not _dtypes.is_plain(dtypes[0]):
            self.dtype, self.needs_numpy = dtypes[0], not _dtypes.has_kernel(dtypes[0])
            if self.view() is not None:  # which needs no arithmetic, and so takes any type
                return
        self.dtype = _dtypes.result_type(dtypes, out_dtype, dtype, casting, True)
        self.needs_numpy = _dtypes.needs_numpy(self.dtype, dtypes, out_dtype)

    def sizes(self) -> list[int]:
        out_shape = None if self.out is None else self.out.shape
        return _subscripts.label_sizes(self.equation, self.shapes, out_shape)

    def contractions(self) -> Sequence[Contraction]:
        if self.strategy.how in (True, False) and _is_one_step(self.equation):
            return (Contraction((0, 1)[: len(self.operands)], self.equation.output),)
        if self.out is not None:
            self.sizes()
        return _path.pairwise_steps(self.equation, self.shapes, self.strategy)

    def view(self) -> Geometry | None:
        """The result as a view of the only operand, if it is one: a transpose or a diagonal."""
        if len(self.operands) != 1 or self.out is not None or self.order != "K":
            return None
        (labels,), operand, output = self.equation.inputs, self.operands[0], self.equation.output
        conjugates = self.conj[0] and self.dtype.kind in "cO"
        if len(output) < len(set(labels)) or conjugates or self.dtype != operand.dtype:
            return None
        sizes, strides = self.sizes(), dict.fromkeys(output, 0)
        for label, stride in zip(labels, operand.strides, strict=True):
            strides[label] += stride
        return Geometry(tuple(sizes[x] for x in output), tuple(strides.values()), self.dtype)

    def _intermediate_type(self, a: Strided, b: Strided | None) -> _dtypes.DType:
        if self.dtype.kind == "c" and a.dtype.kind != "c" and (b is None or b.dtype.kind != "c"):
            return np.finfo(self.dtype).dtype
        return _dtypes.accumulator(self.dtype)

    def _pair(
        self, contraction: Contraction, inputs: Sequence[Term], is_last: bool, order: Order = None
    ) -> _native.Pair:
        a, b = inputs[0], inputs[1] if len(inputs) == 2 else _ONE
        labels, dtype, out = contraction.labels, self.dtype, self.out
        if not is_last:
            dtype, out = self._intermediate_type(a.array, b.array), None
        elif self.order != "K":
            order = axes_in(self.order, len(labels))
        triple = a.labels, b.labels, labels
        try:
            return _native.Pair(triple, a.array, b.array, out, dtype, order, a.conj, b.conj)
        except ValueError:
            self.sizes()  # says it better, if the sizes are at fault
            raise

    def _for_its_reader(
        self, contractions: Sequence[Contraction], terms: Sequence[Term], fastest: _native.Pair
    ) -> _native.Pair:
        """The next step, with the layout that is cheapest to write and then to read."""
        number, count = len(terms), len(self.operands)
        own = contractions[number - count]
        reader = next(step for step in contractions[number - count :] if number in step.reads)
        others = [read for read in reader.reads if read != number]
        if not others:
            return fastest
        if others[0] < number:
            partner = terms[others[0]]
        else:
            labels = contractions[others[0] - count].labels
            partner = _intermediates.unplanned(labels, self.sizes(), own.labels, fastest)

        def cycles(pair: _native.Pair) -> float:
            inputs = Term(own.labels, pair, False), partner
            reading = self._pair(reader, inputs, reader is contractions[-1])
            return pair.rough_cycles() + reading.rough_cycles()

        inputs = [terms[read] for read in own.reads]
        orders = _intermediates.rival_orders(
            Term(own.labels, fastest, False), partner, reader.labels
        )
        return min([fastest, *(self._pair(own, inputs, False, x) for x in orders)], key=cycles)

    def steps(self) -> list[Step]:
        contractions = self.contractions()
        terms = list(map(Term, self.equation.inputs, self.operands, self.conj))
        steps: list[Step] = []
        for contraction in contractions:
            is_last = len(steps) + 1 == len(contractions)
            pair = self._pair(contraction, [terms[read] for read in contraction.reads], is_last)
            if not is_last and nbytes(pair) >= _LARGE_INTERMEDIATE_BYTES:
                pair = self._for_its_reader(contractions, terms, pair)
            steps.append(planned(pair, contraction.reads))
            terms.append(Term(contraction.labels, steps[-1].call, False))
        return steps
