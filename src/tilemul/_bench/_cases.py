"""What a benchmark times: its operands, and the least arithmetic and memory traffic it needs."""

from __future__ import annotations

import importlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import opt_einsum
from numpy.typing import NDArray

import tilemul as tm
from tilemul._rules._geometry import Shape


def as_dtype(name: str) -> np.dtype[Any]:
    scalar = importlib.import_module("ml_dtypes").bfloat16 if name == "bfloat16" else name
    dtype: np.dtype[Any] = np.dtype(scalar)
    return dtype


def _shape_text(shape: Shape) -> str:
    return "x".join(map(str, shape))


class Case:
    dtype: str
    backward = False  # whether the operands' gradients are computed too

    def multiply_adds(self) -> float:
        raise NotImplementedError

    def arrays(self) -> tuple[Sequence[Shape], Sequence[Shape]]:
        """The shapes of the operands, and of the results."""
        raise NotImplementedError

    @property
    def flops(self) -> float:
        """A backward pass has two products for each of the forward pass."""
        passes = 3 if self.backward else 1
        return passes * (8 if "complex" in self.dtype else 2) * self.multiply_adds()

    @property
    def nbytes(self) -> int:
        elements = sum(math.prod(shape) for shapes in self.arrays() for shape in shapes)
        return elements * as_dtype(self.dtype).itemsize

    def operands(self) -> list[NDArray[Any]]:
        return self.random(self.arrays()[0])

    def random(self, shapes: Sequence[Shape]) -> list[NDArray[Any]]:
        """The same arrays in every process."""
        rng, dtype = np.random.default_rng(0), as_dtype(self.dtype)

        def draw(shape: Shape) -> NDArray[Any]:
            if "int" in self.dtype:
                return rng.integers(0, 100, shape, dtype)
            parts = 2 if "complex" in self.dtype else 1
            numbers = rng.random(parts * math.prod(shape), np.float32)
            numbers -= 0.5
            numbers = numbers.view(np.complex64) if parts == 2 else numbers
            return numbers.reshape(shape).astype(dtype, copy=False)

        return [draw(shape) for shape in shapes]


@dataclass(frozen=True)
class Matmul(Case):
    """`a @ b`. `transposed` names the operands, "a" or "b", that are transposed views."""

    a: Shape
    b: Shape
    dtype: str = "float32"
    transposed: str = ""

    def __str__(self) -> str:
        marks = ["T" if operand in self.transposed else "" for operand in "ab"]
        return f"{_shape_text(self.a)}{marks[0]} @ {_shape_text(self.b)}{marks[1]} {self.dtype}"

    def multiply_adds(self) -> float:
        return math.prod(self.arrays()[1][0]) * self.a[-1]

    def arrays(self) -> tuple[Sequence[Shape], Sequence[Shape]]:
        stack = np.broadcast_shapes(self.a[:-2], self.b[:-2])
        return [self.a, self.b], [(*stack, *self.a[-2:-1], *self.b[1:][-1:])]

    def operands(self) -> list[NDArray[Any]]:
        return [
            x.reshape(x.swapaxes(-1, -2).shape).swapaxes(-1, -2) if name in self.transposed else x
            for name, x in zip("ab", super().operands(), strict=True)
        ]


class Gram(Matmul):
    """`b.T @ b`, of which NumPy too computes only half, with the BLAS's syrk."""

    def __str__(self) -> str:
        return f"b.T @ b {_shape_text(self.b)} {self.dtype}"

    def multiply_adds(self) -> float:
        return super().multiply_adds() / 2

    def operands(self) -> list[NDArray[Any]]:
        _, b = super().operands()
        return [b.T, b]


class Quantized(Matmul):
    """Activations of uint8 times weights of int8, into int32."""

    def operands(self) -> list[NDArray[Any]]:
        a, b = super().operands()
        return [a.view(np.uint8), b - np.int8(50)]


@dataclass(frozen=True)
class Einsum(Case):
    """A contraction, whose result must have `order`."""

    subscripts: str
    shapes: tuple[Shape, ...]
    dtype: str = "float64"
    order: Literal["C", "K"] = "K"

    @classmethod
    def of_sizes(
        cls, subscripts: str, dtype: str, order: Literal["C", "K"] = "K", /, **sizes: int
    ) -> Einsum:
        terms = subscripts.split("->")[0].split(",")
        return cls(subscripts, tuple(tuple(sizes[x] for x in term) for term in terms), dtype, order)

    def __str__(self) -> str:
        return f"{self.subscripts} {self.dtype}"

    def path_info(self) -> Any:
        return opt_einsum.contract_path(self.subscripts, *self.shapes, shapes=True)[1]

    def multiply_adds(self) -> float:
        return float(self.path_info().opt_cost) / 2

    def arrays(self) -> tuple[Sequence[Shape], Sequence[Shape]]:
        info = self.path_info()
        return self.shapes, [tuple(info.size_dict[label] for label in info.output_subscript)]


@dataclass(frozen=True)
class Sparse(Case):
    """SpMM with a square block-sparse W, or the SDDMM x.T @ dy at W's blocks."""

    product: str  # "W@x", "x@W", "x@W.T" or "x.T@dy"
    width: int
    batch: int
    block: int
    density: float
    pattern: Literal["random", "barabasi-albert"] = "random"
    dtype: str = "float32"

    def __str__(self) -> str:
        sizes = f"{self.width} n={self.batch} block={self.block}"
        return f"{self.product} {sizes} {self.layout().density:.0%}"

    def layout(self) -> tm.Layout:
        if self.pattern == "random":
            return tm.layouts.random(self.width, self.density, block=self.block, seed=0)
        # n nodes with m links each fill 2 m (n - m) of the n * n blocks.
        links = round(self.width // self.block * (1 - math.sqrt(1 - 2 * self.density)) / 2)
        return tm.layouts.barabasi_albert(self.width, max(1, links), block=self.block, seed=0)

    def multiply_adds(self) -> float:
        return self.layout().nblocks * self.block**2 * self.batch

    def arrays(self) -> tuple[Sequence[Shape], Sequence[Shape]]:
        x = (self.width, self.batch) if self.product == "W@x" else (self.batch, self.width)
        values = self.layout().nblocks, self.block, self.block
        return ([x, x], [values]) if self.product == "x.T@dy" else ([values, x], [x])


@dataclass(frozen=True)
class Attention(Case):
    """Causal self-attention on one sequence."""

    heads: int
    tokens: int
    features: int
    window: int | None = None
    backward: bool = False
    dtype: str = "float32"

    def __str__(self) -> str:
        pattern = f"window {self.window}" if self.window else "causal"
        return f"{self.heads}x{self.tokens}x{self.features} {pattern}{' +backward' * self.backward}"

    def multiply_adds(self) -> float:
        """Of the keys that each query sees, without the scores that a backward pass recomputes."""
        seen = min(self.window or self.tokens, self.tokens)
        return 2 * self.heads * self.features * (seen * self.tokens - seen * (seen - 1) // 2)

    def arrays(self) -> tuple[Sequence[Shape], Sequence[Shape]]:
        shape = 1, self.heads, self.tokens, self.features
        return [shape] * 3, [shape] * (5 if self.backward else 1)

    def operands(self) -> list[NDArray[Any]]:
        """Large enough that the softmax is not flat."""
        return [(3 * x).astype(x.dtype) for x in super().operands()]


@dataclass(frozen=True)
class Grouped(Case):
    """A mixture of experts, whose weights are (groups, n, k), with a new routing in each call."""

    rows: int
    groups: int
    k: int
    n: int
    backward: bool = False
    dtype: str = "float32"
    multiple: int = 1  # of each group's rows

    def __str__(self) -> str:
        return f"{self.rows} rows, {self.groups} of {self.k}x{self.n}{' +backward' * self.backward}"

    def multiply_adds(self) -> float:
        return self.rows * self.k * self.n

    def arrays(self) -> tuple[Sequence[Shape], Sequence[Shape]]:
        return [(self.rows, self.k), (self.groups, self.n, self.k)], [(self.rows, self.n)]

    @property
    def nbytes(self) -> int:
        """Without the weights of empty groups, which are not read."""
        empty = int((np.diff(self.routings(), prepend=0) == 0).sum(1).max())
        return super().nbytes - empty * self.n * self.k * as_dtype(self.dtype).itemsize

    def routings(self) -> NDArray[np.int32]:
        """Each row has the ends of the groups for one call."""
        rng = np.random.default_rng(0)
        shares = rng.dirichlet(np.full(self.groups, 2), 200)
        counts = self.multiple * rng.multinomial(self.rows // self.multiple, shares)
        return counts.cumsum(1, np.int32)


@dataclass(frozen=True)
class Conv(Case):
    """A layer whose padding keeps the size of its input, but for the stride."""

    x: Shape
    outputs: int
    taps: int  # along each axis
    stride: int = 1
    groups: int = 1
    backward: bool = False
    dtype: str = "float32"

    def __str__(self) -> str:
        (x, weight), _ = self.arrays()
        text = f"{_shape_text(x)} * {_shape_text(weight)}"
        return text + f" /{self.stride}" * (self.stride > 1) + " +backward" * self.backward

    def multiply_adds(self) -> float:
        (_, weight), (y,) = self.arrays()
        return math.prod(y) * math.prod(weight[1:])

    def arrays(self) -> tuple[Sequence[Shape], Sequence[Shape]]:
        images, inputs, *sizes = self.x
        weight = self.outputs, inputs // self.groups, *[self.taps] * len(sizes)
        return [self.x, weight], [(images, self.outputs, *[-(-n // self.stride) for n in sizes])]


@dataclass(frozen=True)
class Listed(Case):
    """`count` matrix products, whose sides are drawn from 1 to `most`."""

    count: int
    most: int
    dtype: str = "float64"

    def __str__(self) -> str:
        return f"{self.count} products, sides to {self.most}"

    def _sides(self) -> Any:
        return np.random.default_rng(0).integers(1, self.most + 1, (self.count, 3)).tolist()

    def multiply_adds(self) -> float:
        return sum(map(math.prod, self._sides()))

    def arrays(self) -> tuple[Sequence[Shape], Sequence[Shape]]:
        sides = self._sides()
        return [x for m, k, n in sides for x in ((m, k), (k, n))], [(m, n) for m, _, n in sides]
