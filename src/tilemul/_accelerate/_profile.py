"""Where a program's time in products went."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilemul import _native
from tilemul._accelerate import _filters
from tilemul._accelerate._products import NAMES
from tilemul._native import Decision

MOST_PRODUCTS = 4096  # that have a tally of their own; the totals count all
_SHOWN_ROWS, _SHOWN_OPERANDS, _LONGEST_LINE = 10, 6, 200
_SPARSE = len(NAMES)  # the binding's number for the product of one of SciPy's matrices
_FUNCTIONS = (  # by the binding's numbers: each one's name and library
    *[(name, "NumPy") for name in NAMES],
    ("sparse matmul", "SciPy"),
    *[(x.shown, "SciPy" if x.module.startswith("scipy") else "NumPy") for x in _filters.FUNCTIONS],
)
_REASONS = {  # for which NumPy or SciPy runs a call
    Decision.small: "too small to gain",
    Decision.no_gain: "it is as fast on these shapes and strides",
    Decision.view: "an einsum of one operand that sums nothing",
    Decision.foreign: "an operand is a scalar, a list, a subclass or another kind of array",
    Decision.type: "no kernel for these types",
    Decision.arguments: "unusual arguments",
    Decision.overlap: "out may overlap an operand",
    Decision.warning: "repeated for NumPy's floating-point warning",
    Decision.range: "the order of the arithmetic could decide what overflows or underflows",
    Decision.memory: "no memory for scratch",
    Decision.format: "no kernel for this format; convert it with tocsr()",
}
_UNSEEN = (
    "Not seen: LAPACK (solve, svd, eigh), and whatever compiled code multiplies itself or by the "
    "BLAS (as in scipy.linalg, and much of scikit-learn)."
)


class Runner(NamedTuple):
    library: str
    decision: Decision

    def __str__(self) -> str:
        reason = _REASONS.get(self.decision)
        return f"{self.library}: {reason}" if reason else self.library


class Product(NamedTuple):
    function: int
    decision: Decision
    subscripts: str
    operands: tuple[Any, ...]  # of each, its format, shape and type; or its class

    @property
    def runner(self) -> Runner:
        theirs = _FUNCTIONS[self.function][1]
        return Runner("tilemul" if self.decision is Decision.tilemul else theirs, self.decision)

    def __str__(self) -> str:
        shapes = [
            x.__name__
            if isinstance(x, type)
            else f"{x[0]} {'x'.join(map(str, x[1])) or 'scalar'}".lstrip()
            for x in self.operands
        ]
        shapes[_SHOWN_OPERANDS:] = ["..."] * (len(shapes) > _SHOWN_OPERANDS)
        dtypes = dict.fromkeys(str(x[2]) for x in self.operands if not isinstance(x, type))
        name = _FUNCTIONS[self.function][0]
        words = name, self.subscripts, ", ".join(shapes), " ".join(dtypes)
        return f"{self.runner.library:7}  {' '.join(filter(None, words))}"[:_LONGEST_LINE]


def _operand(x: Any, may_be_sparse: bool) -> Any:
    """Another kind of array is asked nothing: even its shape may cost a computation."""
    kind = type(x)
    if may_be_sparse and hasattr(kind, "tocsr"):
        return x.format, x.shape, x.dtype
    is_array = (kind.__module__, kind.__name__) == ("numpy", "ndarray")
    return ("", x.shape, x.dtype) if is_array else kind


def product_of(function: int, decision: Decision, argument: Any, operands: list[Any]) -> Product:
    subscripts = argument if type(argument) is str else ""
    shown = [_operand(x, function == _SPARSE) for x in operands[: _SHOWN_OPERANDS + 1]]
    return Product(function, decision, subscripts, tuple(shown))


@dataclass
class Tally:
    calls: int = 0
    seconds: float = 0
    is_estimate: bool = False  # from a sample of the calls

    def add(self, other: Tally) -> None:
        self.calls += other.calls
        self.seconds += other.seconds
        self.is_estimate |= other.is_estimate


class Summary(NamedTuple):
    """A process's profile, by the lines of the report."""

    busy_seconds: float  # in which any of its threads was in a product
    runners: dict[str, Tally]
    products: dict[str, Tally]

    @property
    def is_sampled(self) -> bool:
        return any(tally.is_estimate for tally in self.runners.values())


def _heaviest(tallies: dict[Any, Tally]) -> list[tuple[Any, Tally]]:
    return sorted(tallies.copy().items(), key=lambda item: -item[1].seconds)


def _by_line(*all_tallies: dict[Any, Tally]) -> dict[str, Tally]:
    lines: dict[str, Tally] = {}
    for tallies in all_tallies:
        for key, tally in _heaviest(tallies):
            lines.setdefault(str(key), Tally()).add(tally)
    return lines


def _table(title: str, tallies: dict[str, Tally], is_sampled: bool) -> list[str]:
    """Once calls are sampled, a row of short ones may lack some, even if it has no sample yet."""
    lines = [f"{'seconds':>10} {'calls':>10}  {title}"]
    for text, tally in _heaviest(tallies)[:_SHOWN_ROWS]:
        are_short = tally.seconds < tally.calls * _native.always_recorded_seconds
        mark = "~" * (tally.is_estimate or (is_sampled and are_short))
        lines.append(f"{f'{mark}{tally.seconds:.3f}':>10} {f'{mark}{tally.calls:,}':>10}  {text}")
    return lines


def _now() -> tuple[float, float]:
    return _native.busy_seconds(), time.perf_counter()


class Profile:
    def __init__(self) -> None:
        self._start = _now()
        self._end: tuple[float, float] | None = None
        self.runners: dict[Runner, Tally] = {}
        self.products: dict[Product, Tally] = {}

    def add(self, product: Product, tally: Tally) -> None:
        self.runners.setdefault(product.runner, Tally()).add(tally)
        self.products.setdefault(product, Tally()).add(tally)
        if len(self.products) > MOST_PRODUCTS:
            self.products = dict(_heaviest(self.products)[: MOST_PRODUCTS // 2])

    def count_from(self, started: float) -> None:
        """From an earlier reading of `time.perf_counter`."""
        self._start = self._start[0], started

    def close(self) -> None:
        self._end = self._end or _now()

    def seconds(self) -> tuple[float, float]:
        """In products, and in all. An estimate could make the first exceed the second."""
        busy, elapsed = (b - a for a, b in zip(self._start, self._end or _now(), strict=True))
        return min(busy, elapsed), elapsed

    def report(self, workers: list[Summary]) -> list[str]:
        busy, elapsed = self.seconds()
        own = Summary(busy, _by_line(self.runners), _by_line(self.products))
        everyone = Summary(
            sum(each.busy_seconds for each in workers),
            _by_line(*(each.runners for each in [own, *workers])),
            _by_line(*(each.products for each in [own, *workers])),
        )
        about = "about " * own.is_sampled
        lines = [f"Products took {about}{busy:.3f} s of {elapsed:.3f} s ({busy / elapsed:.0%})."]
        if workers:
            processes = f"{len(workers)} worker process" + "es" * (len(workers) > 1)
            about = "about " * any(each.is_sampled for each in workers)
            lines.append(f"In {processes} they took {about}{everyone.busy_seconds:.3f} s more.")
        if everyone.runners:
            lines += _table("ran on", everyone.runners, everyone.is_sampled)
            lines += _table("the heaviest shapes", everyone.products, everyone.is_sampled)
        if everyone.is_sampled:
            lines.append("~ marks an estimate, from a sample of the calls.")
        if sum(tally.seconds for tally in own.runners.values()) > 1.2 * busy + 0.001:
            lines.append(
                "The rows count each thread's time, and so add up to more than has passed."
            )
        return [*lines, _UNSEEN]
