"""What a benchmark times: its operands, and the least arithmetic and memory traffic it needs."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
import opt_einsum
from numpy.typing import NDArray

from tilemul import layouts
from tilemul._sparse._layout import Layout

Shape = tuple[int, ...]
Call = Callable[[], Any]

HALF_TYPES = ("float16", "bfloat16")
EAGER = "-eager"  # ends the name of a contestant whose time is shown, but not ranked


def as_dtype(name: str) -> np.dtype[Any]:
    scalar = importlib.import_module("ml_dtypes").bfloat16 if name == "bfloat16" else name
    dtype: np.dtype[Any] = np.dtype(scalar)
    return dtype


def random_arrays(shapes: Sequence[Shape], dtype: str) -> list[NDArray[Any]]:
    """The same arrays in every process."""
    rng = np.random.default_rng(0)

    def draw(shape: Shape) -> NDArray[Any]:
        if "int" in dtype:
            return rng.integers(0, 100, shape, as_dtype(dtype))
        parts = 2 if "complex" in dtype else 1
        numbers = rng.random(parts * math.prod(shape), np.float32)
        numbers -= 0.5
        numbers = numbers.view(np.complex64) if parts == 2 else numbers
        return numbers.reshape(shape).astype(as_dtype(dtype), copy=False)

    return [draw(shape) for shape in shapes]


def _shape_text(shape: Shape) -> str:
    return "x".join(map(str, shape))


def _real_flops(flops: float, dtype: str) -> float:
    return flops * (4 if "complex" in dtype else 1)


def _bytes(shapes: Sequence[Shape], dtype: str) -> int:
    return sum(map(math.prod, shapes)) * as_dtype(dtype).itemsize


@dataclass(frozen=True)
class Matmul:
    """`a @ b`. `transposed` names the operands, "a" or "b", that are transposed views."""

    group: str
    a: Shape
    b: Shape
    dtype: str = "float32"
    transposed: str = ""

    @property
    def name(self) -> str:
        marks = ["T" if operand in self.transposed else "" for operand in "ab"]
        return f"{_shape_text(self.a)}{marks[0]} @ {_shape_text(self.b)}{marks[1]} {self.dtype}"

    @property
    def _result_shape(self) -> Shape:
        stack = np.broadcast_shapes(self.a[:-2], self.b[:-2])
        return (*stack, *self.a[-2:-1], *self.b[1:][-1:])

    @property
    def flops(self) -> float:
        return _real_flops(2 * math.prod(self._result_shape) * self.a[-1], self.dtype)

    @property
    def nbytes(self) -> int:
        return _bytes([self.a, self.b, self._result_shape], self.dtype)

    def operands(self) -> list[NDArray[Any]]:
        arrays = random_arrays([self.a, self.b], self.dtype)
        return [
            x.reshape(x.swapaxes(-1, -2).shape).swapaxes(-1, -2) if name in self.transposed else x
            for name, x in zip("ab", arrays, strict=True)
        ]


class Gram(Matmul):
    """`b.T @ b`, of which NumPy too computes only half, with the BLAS's syrk."""

    @property
    def name(self) -> str:
        return f"b.T @ b {_shape_text(self.b)} {self.dtype}"

    @property
    def flops(self) -> float:
        return super().flops / 2

    def operands(self) -> list[NDArray[Any]]:
        (b,) = random_arrays([self.b], self.dtype)
        return [b.T, b]


class Quantised(Matmul):
    """Activations of uint8 times weights of int8, into int32."""

    def operands(self) -> list[NDArray[Any]]:
        a, b = super().operands()
        return [a.view(np.uint8), b - np.int8(50)]


@dataclass(frozen=True)
class Einsum:
    """A contraction, whose result must have `order`."""

    group: str
    subscripts: str
    shapes: tuple[Shape, ...]
    dtype: str = "float64"
    order: Literal["C", "K"] = "K"

    @classmethod
    def of_sizes(
        cls,
        group: str,
        subscripts: str,
        dtype: str,
        sizes: dict[str, int],
        order: Literal["C", "K"] = "K",
    ) -> Einsum:
        terms = subscripts.split("->")[0].split(",")
        shapes = tuple(tuple(sizes[label] for label in term) for term in terms)
        return cls(group, subscripts, shapes, dtype, order)

    @property
    def name(self) -> str:
        return f"{self.subscripts} {self.dtype}"

    def _path_info(self) -> Any:
        return opt_einsum.contract_path(self.subscripts, *self.shapes, shapes=True)[1]

    @property
    def flops(self) -> float:
        return _real_flops(float(self._path_info().opt_cost), self.dtype)

    @property
    def loop_length(self) -> int:
        """The steps of one loop nest over all labels."""
        return int(math.prod(self._path_info().size_dict.values()))

    @property
    def nbytes(self) -> int:
        info = self._path_info()
        result = tuple(info.size_dict[label] for label in info.output_subscript)
        return _bytes([*self.shapes, result], self.dtype)

    def operands(self) -> list[NDArray[Any]]:
        return random_arrays(self.shapes, self.dtype)


@dataclass(frozen=True)
class Sparse:
    """A product with a square block-sparse W, or the gradient x.T @ dy at W's blocks."""

    group: str
    product: Literal["W@x", "x@W", "x@W.T", "x.T@dy"]
    width: int
    batch: int
    block: int
    density: float
    pattern: Literal["random", "barabasi-albert"] = "random"
    dtype: str = "float32"

    @property
    def name(self) -> str:
        return (
            f"{self.product} {self.width} n={self.batch} block={self.block} "
            f"{self.layout().density:.0%}"
        )

    def layout(self) -> Layout:
        if self.pattern == "random":
            return layouts.random(self.width, self.density, block=self.block, seed=0)
        # n nodes with m links each fill 2 m (n - m) of the n * n blocks.
        links = self.width // self.block * (1 - math.sqrt(1 - 2 * self.density)) / 2
        return layouts.barabasi_albert(self.width, max(1, round(links)), block=self.block, seed=0)

    def _shapes(self) -> list[Shape]:
        x = (self.width, self.batch) if self.product == "W@x" else (self.batch, self.width)
        return [(self.layout().nblocks, self.block, self.block), x, x]

    @property
    def flops(self) -> float:
        return _real_flops(2 * math.prod(self._shapes()[0]) * self.batch, self.dtype)

    @property
    def nbytes(self) -> int:
        return _bytes(self._shapes(), self.dtype)

    def operands(self) -> list[NDArray[Any]]:
        """W's values and x; or for the gradient, x and dy."""
        shapes = self._shapes()
        return random_arrays(shapes[1:] if self.product == "x.T@dy" else shapes[:2], self.dtype)


def _with_gradients(name: str, backward: bool) -> str:
    return f"{name} +backward" if backward else name


@dataclass(frozen=True)
class Attention:
    """Causal self-attention on one sequence; with `backward`, its three gradients too."""

    group: str
    heads: int
    tokens: int
    features: int
    window: int | None = None
    backward: bool = False
    dtype: str = "float32"

    @property
    def name(self) -> str:
        pattern = f"window {self.window}" if self.window else "causal"
        return _with_gradients(f"{_shape_text(self._shape[1:])} {pattern}", self.backward)

    @property
    def _shape(self) -> Shape:
        return 1, self.heads, self.tokens, self.features

    @property
    def flops(self) -> float:
        """Of the pairs that see each other, without the scores that a backward pass recomputes."""
        seen = min(self.window or self.tokens, self.tokens)
        pairs = seen * self.tokens - seen * (seen - 1) // 2
        return (12 if self.backward else 4) * self.heads * self.features * pairs

    @property
    def nbytes(self) -> int:
        return _bytes([self._shape] * (8 if self.backward else 4), self.dtype)

    def operands(self) -> list[NDArray[Any]]:
        return [3 * x for x in random_arrays([self._shape] * 3, self.dtype)]


@dataclass(frozen=True)
class Grouped:
    """A mixture of experts, whose weights are (groups, n, k), with a new routing in each call."""

    group: str
    rows: int
    groups: int
    k: int
    n: int
    backward: bool = False
    dtype: str = "float32"
    multiple: int = 1  # of each group's rows

    @property
    def name(self) -> str:
        name = f"{self.rows} rows, {self.groups} of {self.k}x{self.n}"
        return _with_gradients(name, self.backward)

    @property
    def flops(self) -> float:
        return (6 if self.backward else 2) * self.rows * self.k * self.n

    @property
    def nbytes(self) -> int:
        """Without the weights of empty groups, which are not read."""
        used = np.count_nonzero(np.diff(self.routings(), prepend=0), axis=1).min()
        return _bytes([(self.rows, self.k + self.n), (int(used), self.n, self.k)], self.dtype)

    def routings(self) -> NDArray[np.int32]:
        rng = np.random.default_rng(0)
        shares = rng.dirichlet(np.full(self.groups, 2), 200)
        counts = self.multiple * rng.multinomial(self.rows // self.multiple, shares)
        return counts.cumsum(1, np.int32)

    def operands(self) -> list[NDArray[Any]]:
        return random_arrays([(self.rows, self.k), (self.groups, self.n, self.k)], self.dtype)


@dataclass(frozen=True)
class Listed:
    """`count` matrix products, whose sides are drawn from 1 to `most`."""

    group: str
    count: int
    most: int
    dtype: str = "float64"

    @property
    def name(self) -> str:
        return f"{self.count} products, sides to {self.most}"

    def _sides(self) -> list[list[int]]:
        sides: list[list[int]] = (
            np.random.default_rng(0).integers(1, self.most + 1, (self.count, 3)).tolist()
        )
        return sides

    @property
    def flops(self) -> float:
        return 2 * sum(map(math.prod, self._sides()))

    @property
    def nbytes(self) -> int:
        return _bytes([(m * k + k * n + m * n,) for m, k, n in self._sides()], self.dtype)

    def operands(self) -> list[NDArray[Any]]:
        """Each product's two, in turn."""
        return random_arrays([x for m, k, n in self._sides() for x in ((m, k), (k, n))], self.dtype)


Case = Matmul | Einsum | Sparse | Attention | Grouped | Listed


class Device(Protocol):
    """What `tilemul bench` needs from the module of a device. See `_cpu` for the meanings."""

    DEFAULT_SUITE: str

    @property
    def SUITES(self) -> Mapping[str, Callable[[], list[Case]]]: ...
    def describe(self) -> str: ...
    def contestants(self, case: Case) -> list[str]: ...
    def prepare(self, case: Case, contestant: str) -> Call: ...
    def seconds(self, call: Call, repeats: int) -> float: ...
    def to_numpy(self, result: Any) -> NDArray[Any]: ...
    def peak_flops(self, dtype: str) -> float: ...
    def bandwidth(self, nbytes: int) -> float: ...


def load_device(name: str) -> Device:
    device: Any = importlib.import_module(f"tilemul._bench._{name}")
    return device  # type: ignore[no-any-return]
