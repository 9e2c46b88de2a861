"""Plans and launches a dense product that is given as a problem's axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from tilemul.torch._triton import _dense_kernels, _device, _tiles
from tilemul.torch._triton._device import Launch, power_of_two
from tilemul.torch._triton._tiles import Tile
from tilemul.torch._triton._walks import (
    VECTOR_BYTES,
    Axis,
    Group,
    Walk,
    arrange,
    index_type,
    size_of,
    walks,
)

A, B, C = range(3)
ROLES = ("batch", "m", "n", "k")
ProblemAxis = tuple[str, int, int, int, int]  # role, extent, and the strides in a, b and out


class Problem(NamedTuple):
    """All that a plan depends on."""

    axes: tuple[ProblemAxis, ...]
    dtypes: tuple[torch.dtype, ...]  # of a, b and out
    mode: str  # see `dot_mode`; "sum" when there is no b
    aligned: bool  # both operands start on a vector boundary


def product_of(
    axes: Iterable[ProblemAxis],
    a: Tensor,
    b: Tensor | None,
    out: Tensor,
    device: torch.device | None = None,
) -> Product:
    """The plan for out = alpha * sum(a * b) + beta * out over `axes`; without b, for a sum of a."""
    mode = "sum" if b is None else _device.dot_mode(a.dtype, b.dtype)
    b = a if b is None else b
    aligned = (a.data_ptr() | b.data_ptr()) % VECTOR_BYTES == 0
    problem = Problem(tuple(axes), (a.dtype, b.dtype, out.dtype), mode, aligned)
    return cached_product(problem, device or out.device)


class Product:
    def __init__(self, problem: Problem, device: torch.device) -> None:
        self.problem, self.device = problem, device
        self.chip = _device.chip_of(device)
        self.batch, m, n, self.k = (
            tuple(Axis(axis[1], axis[2:]) for axis in problem.axes if axis[0] == role)
            for role in ROLES
        )
        # The tiles are wide, not tall, so a tall product is computed as its transpose.
        self.left, self.right = (B, A) if size_of(m) > size_of(n) else (A, B)
        self.m, self.n = (m, n) if self.left == A else (n, m)
        self.outputs = self.batch + m + n
        axes = self.outputs + self.k
        self.sizes = [size_of([axis for axis in axes if axis.strides[i]]) for i in (A, B, C)]
        self.larger = A if self.sizes[A] >= self.sizes[B] or problem.mode == "sum" else B
        spans = [sum((axis.extent - 1) * axis.strides[i] for axis in axes) for i in (A, B, C)]
        self.index = index_type(*spans, size_of(self.outputs), size_of(self.k))
        self.shape = _tiles.Shape(
            max(1, size_of(self.batch)),
            max(1, size_of(self.m)),
            max(1, size_of(self.n)),
            size_of(self.k),
            itemsize=max(problem.dtypes[A].itemsize, problem.dtypes[B].itemsize),
            mode=problem.mode,
            along_k=any(axis.strides[self.larger] == 1 for axis in self.k),
            vectors=problem.aligned and all(self._has_vectors(which) for which in (A, B, C)),
            describable=self._is_matrix(self.left, self.m) and self._is_matrix(self.right, self.n),
        )
        self.candidates = _tiles.candidates(self.shape, self.chip)
        self._launches: dict[Tile, tuple[Launch, int]] = {}  # and the operand that goes first

    def run(
        self,
        a: Tensor,
        b: Tensor | None,
        out: Tensor,
        tile: Tile | None = None,
        alpha: float = 1,
        beta: float = 0,
    ) -> None:
        if out.numel() == 0:
            return
        tile = tile or self.candidates[0]
        if tile.splits == 1:
            self._launch(tile, (a, b), out, alpha, beta)
            return
        parts = out.new_empty((tile.splits, out.numel()), dtype=torch.float32)
        partial, steps = self._into_parts
        partial._launch(tile, (a, b), parts, 1, 0)
        add_parts(parts, steps, out, alpha, beta)

    @functools.cached_property
    def _into_parts(self) -> tuple[Product, list[tuple[int, int]]]:
        """This product into a float32 part, which is laid out as `out` is, less its gaps."""
        axes = sorted(self.problem.axes, key=lambda axis: axis[4])
        packed, steps, inner = [], [], 1
        for role, extent, in_a, in_b, in_out in axes:
            packed.append((role, extent, in_a, in_b, 0 if role == "k" else inner))
            if role != "k":
                steps.append((extent, in_out))
                inner *= extent
        dtypes = (*self.problem.dtypes[:C], torch.float32)
        return Product(self.problem._replace(axes=tuple(packed), dtypes=dtypes), self.device), steps

    def _has_vectors(self, which: int) -> bool:
        axes = sorted(self.outputs + self.k, key=lambda axis: axis.strides[which] or math.inf)
        grain: int = self._walks(which, tuple(axes))[0].grain.value
        return grain >= 4

    def _is_matrix(self, which: int, side: Group) -> bool:
        if self.batch or len(side) != 1 or len(self.k) != 1 or self.index != tl.int32:
            return False
        inner, outer = sorted(side + self.k, key=lambda axis: axis.strides[which])
        return (
            self.problem.aligned
            and inner.strides[which] == 1
            and outer.strides[which] >= inner.extent > 1
            and outer.strides[which] * self.problem.dtypes[which].itemsize % VECTOR_BYTES == 0
        )

    def _launch(
        self, tile: Tile, operands: Sequence[Any], out: Tensor, alpha: float, beta: float
    ) -> None:
        if tile not in self._launches:
            self._launches[tile] = (self._reduce if tile.kernel == "reduce" else self._gemm)(tile)
        launch, first = self._launches[tile]
        a, b = operands[first], operands[B - first]
        if tile.kernel == "gemm-tma":
            _device.bind_context(self.device)
            a = _describe(a, launch.fixed["a_walks"][1:], (tile.rows, tile.depth))
            b = _describe(b, launch.fixed["b_walks"][1:], (tile.depth, tile.cols))
        launch(a, b, out, float(alpha), float(beta) if beta else None)

    def _walks(self, which: int, *groups: Group, scalar: int = 0) -> tuple[Walk, ...]:
        return walks(self.problem.dtypes[which], which, *groups, scalar=scalar)

    def _prepare(self, kernel: Any, tile: Tile, **own: Any) -> Launch:
        return Launch(
            kernel,
            _tiles.programs(tile, self.shape),
            self.device,
            chunk=_tiles.steps(tile, self.shape) * tile.depth,
            split_stride=size_of(self.outputs) if tile.splits > 1 else 0,
            ROWS=tile.rows,
            DEPTH=tile.depth,
            INDEX=self.index,
            num_warps=tile.warps,
            num_stages=tile.stages,
            **own,
        )

    def _gemm(self, tile: Tile) -> tuple[Launch, int]:
        m = arrange(self.m, (self.left, C), self.sizes, tile.rows)
        n = arrange(self.n, (self.right, C), self.sizes, tile.cols)
        k = arrange(self.k, (self.left, self.right), self.sizes, tile.depth)
        launch = self._prepare(
            _dense_kernels.gemm,
            tile,
            a_walks=self._walks(self.left, self.batch, m.first, k.first, scalar=1),
            b_walks=self._walks(self.right, self.batch, k.second, n.first, scalar=1),
            c_walks=self._walks(C, self.batch, m.second, n.second, scalar=1),
            COLS=tile.cols,
            SWAPS=m.swap + n.swap + k.swap,
            DESCRIPTORS=tile.kernel == "gemm-tma",
            MODE=self.shape.mode,
        )
        return launch, self.left

    def _reduce(self, tile: Tile) -> tuple[Launch, int]:
        first, second = self.larger, B - self.larger
        lead = first if self.sizes[first] > self.sizes[C] else C
        rows = tuple(sorted(self.outputs, key=lambda axis: axis.strides[lead] or math.inf))
        k = tuple(sorted(self.k, key=lambda axis: axis.strides[first] or math.inf))
        launch = self._prepare(
            _dense_kernels.reduce,
            tile,
            a_walks=self._walks(first, rows, k),
            b_walks=self._walks(second, rows, k),
            c_walk=self._walks(C, rows)[0],
            B_IS_VECTOR=self.shape.mode != "sum" and not any(axis.strides[second] for axis in rows),
        )
        return launch, first


cached_product = functools.lru_cache(maxsize=1024)(Product)


def add_parts(
    parts: Tensor, steps: Sequence[tuple[int, int]], out: Tensor, alpha: float, beta: float
) -> None:
    """out = alpha * parts.sum(0) + beta * out, added in a fixed order.

    Each part is dense; `steps` are its extents, innermost first, with their strides in `out`.
    """
    axes = [("k", len(parts), parts.stride(0), 0, 0)]
    inner = 1
    for extent, stride in steps:
        axes.append(("m", extent, inner, 0, stride))
        inner *= extent
    depth = power_of_two(len(parts), 1, 16)
    tile = Tile("reduce", min(512, 2048 // depth), 1, depth, 4, 1)
    product_of(axes, parts, None, out).run(parts, None, out, tile, alpha, beta)


def _describe(tensor: Tensor, sides: Sequence[Walk], tile: Sequence[int]) -> Any:
    """A descriptor of a matrix, with its unit stride last."""
    order = (0, 1) if sides[1].unit else (1, 0)
    return TensorDescriptor(
        tensor,
        [sides[i].size for i in order],
        [sides[i].strides[0] for i in order],
        [tile[i] for i in order],
    )
