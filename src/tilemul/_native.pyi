import enum
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from tilemul._rules._geometry import Strided

_T = TypeVar("_T")

version: str
isa: str
vector_bytes: int
NEEDS_GRADIENT: object

class Call:
    """A planned operation, and the geometry of its result."""

    form: Form | None
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def strides(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def flops(self) -> float: ...
    @property
    def cycles(self) -> float: ...
    @property
    def scratch_bytes(self) -> int: ...
    @property
    def workspace_bytes(self) -> int: ...
    def describe(self) -> str: ...
    def waves(self) -> list[list[int]]: ...

class CallCache:
    """`options[0](options, out, *operands)` gives a Call, or a function; binding/call_cache.cpp."""

    def __init__(self, budget_bytes: int, /) -> None: ...
    def arrays(self, out: Any, alpha: Any, beta: Any, options: Any, /, *operands: Any) -> Any: ...
    def tensors(self, out: Any, alpha: Any, beta: Any, options: Any, /, *operands: Any) -> Any: ...
    def plain_tensors(
        self, out: Any, alpha: Any, beta: Any, options: Any, /, *operands: Any
    ) -> Any:
        """None if the call needs an operator, and NEEDS_GRADIENT if it needs only autograd."""

class Shortcut:
    """Stands in for the function, and takes its usual calls to `enter`; binding/shortcut.cpp."""

    def __init__(
        self,
        function: Callable[..., Any],
        enter: Callable[..., Any],
        defaults: tuple[Any, ...],
        places: dict[str, int],
        takes_subscripts: bool,
        /,
    ) -> None: ...
    def __call__(self, *arguments: Any, **keywords: Any) -> Any: ...

class Activation(enum.Enum):
    none = 0
    relu = 1
    gelu = 2
    gelu_tanh = 3
    silu = 4

class Form:
    """What the rules made of one call, for all that differ from it only in sizes and strides."""

    def __init__(
        self, pair: Pair, exact: Sequence[int], stretches_out: bool, tuned: frozenset[float]
    ) -> None: ...

class Pair:
    """A contraction of two arrays, or of one if b is None, before it is planned."""

    def __init__(
        self,
        labels: tuple[Sequence[int], ...],  # of a, b, the result and any bias
        a: Strided,
        b: Strided | None,
        out: Strided | None,
        dtype: np.dtype[Any],
        order: Sequence[int] | None,
        conj_a: bool = False,
        conj_b: bool = False,
        bias: Strided | None = None,
        activation: Activation = ...,
        keeps_input: bool = False,
        unwraps_scalar: bool = True,
        read_as: Sequence[np.dtype[Any]] | None = None,  # for a and b, in place of dtype
    ) -> None: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def strides(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    def rough_cycles(self) -> float: ...
    def key(self) -> str: ...
    def candidates(self) -> list[str]: ...
    def plan(self, candidate: int) -> Call: ...
    def trial(self, candidate: int) -> tuple[Call, list[tuple[int, int]]]:
        """It runs on stand-ins for a, b and the result: so many bytes, from so far into them."""

    def copy(self) -> Call: ...

class BlockIndex:
    def __init__(
        self,
        rows: NDArray[np.int64],
        cols: NDArray[np.int64],
        block: tuple[int, int],
        shape: tuple[int, int],
    ) -> None: ...
    @property
    def shape(self) -> tuple[int, int]: ...
    @property
    def values_shape(self) -> tuple[int, int, int]: ...
    @property
    def nbytes(self) -> int: ...
    def plan_apply(
        self,
        transposed: bool,
        conj: bool,
        values: Strided,
        x: Strided,
        axis: int,
        out: Strided,
        dtype: np.dtype[Any],
        gate: Strided | None,
        bias: Strided | None,
    ) -> Call: ...
    def plan_sampled(
        self,
        operands: tuple[Strided, ...],
        out: Strided,
        dtype: np.dtype[Any],
        gate: Strided | None,
    ) -> Call: ...

def program(
    inputs: int,
    temporary_bytes: Sequence[int],
    steps: Sequence[tuple[Call, Sequence[int], int, Any, Any, Sequence[int], Sequence[int]]],
) -> Call: ...
def dependencies(
    arrays: list[NDArray[Any]], buffers: int, steps: Sequence[tuple[Sequence[int], int]]
) -> list[list[int]]: ...
def run_program(program: Call, arrays: list[NDArray[Any]]) -> None: ...
def problem_axes(
    labels: Sequence[Sequence[int]],
    shapes: Sequence[Sequence[int]],
    strides: Sequence[Sequence[int]],
) -> list[tuple[str, int, int, int, int]]: ...
def plan_norms(x: Strided, block: int, l2: bool, out: Strided) -> Call: ...
def forget_calls() -> None: ...
def overlaps_itself(shape: Sequence[int], strides: Sequence[int], item_bytes: int) -> bool: ...
def introduce_torch(torch: Any, exchange: Any, openmp_entry: int) -> None: ...
def is_watched() -> bool: ...
def on_torch_threads(function: Callable[[], _T]) -> _T: ...
def set_num_threads(threads: int) -> None: ...
def get_num_threads() -> int: ...
def threads_in_variable(name: str) -> int: ...
def cgroup_cpus(root: str) -> int: ...
def limit_this_thread(threads: int) -> int: ...
def peak_flops(dtype: str) -> float: ...
def read_bandwidth(nbytes: int) -> float: ...
