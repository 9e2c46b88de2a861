"""Plans and launches a dense product that is given as a problem's axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from tilemul.torch._backends.triton import _dense_kernels, _device, _tiles
from tilemul.torch._backends.triton._chips import power_of_two
from tilemul.torch._backends.triton._device import Launch
from tilemul.torch._backends.triton._indexing import (
    VECTOR_BYTES,
    Axes,
    Axis,
    Indexer,
    arrange,
    index_type,
    indexers,
    size_of,
)
from tilemul.torch._backends.triton._tiles import Tile

A, B, C, BIAS = range(4)
ROLES = ("batch", "m", "n", "k")
# Takes a, b, out, alpha and beta, which is None for 0. The bias, a tensor for the activation's
# input, the scales and the groups' ends may follow, in this order, each as a tensor or None.
Run = Callable[..., None]


class ProblemAxis(NamedTuple):
    role: str
    extent: int
    strides: tuple[int, ...]  # in a, b, out and any bias


class Problem(NamedTuple):
    """All that a plan for out = alpha * activation(sum(a * b) + bias) + beta * out depends on."""

    axes: tuple[ProblemAxis, ...]
    dtypes: tuple[torch.dtype, ...]  # of a, b, out and any bias
    mode: str  # see `dot_mode`; "sum" when there is no b
    aligned: bool  # both operands start on a vector boundary
    activation: str = ""
    quantized: str = ""  # the role along which the elements of an int8 a share their scales
    ragged: str = ""  # the role that groups divide; they are the batch


def are_aligned(*tensors: Tensor) -> bool:
    return not any(tensor.data_ptr() % VECTOR_BYTES for tensor in tensors)


class DensePlan:
    """A problem's candidate tiles, and what launches each."""

    def __init__(self, problem: Problem, device: torch.device) -> None:
        self.problem, self.device = problem, device
        self.chip = _device.chip_of(device)
        self.batch, m, n, self.k = self._by_role = [
            tuple(Axis(axis.extent, axis.strides) for axis in problem.axes if axis.role == role)
            for role in ROLES
        ]
        self.outputs = self.batch + m + n
        axes = self.outputs + self.k
        self.sizes = [size_of([axis for axis in axes if axis.strides[i]]) for i in (A, B, C)]
        self.larger = A if self.sizes[A] >= self.sizes[B] or problem.mode == "sum" else B
        spans = [
            sum((axis.extent - 1) * axis.strides[i] for axis in axes)
            for i in range(len(problem.dtypes))
        ]
        counts = [size_of(self.outputs), size_of(self.k)]
        if problem.quantized:  # the scales have no strides of 0, even if the weights do
            counts.append(size_of(m + self.k))
        if problem.ragged == "m":  # each group may end in a tile that is nearly empty
            counts.append(size_of(m) + size_of(self.batch) * _tiles.MOST_ROWS)
        self.index = index_type(*spans, *counts)

        # The tiles are wide, not tall, so a tall product is computed as its transpose.
        is_fixed = problem.quantized or problem.ragged or self._can_skew(m, n, B)
        is_transposed = not is_fixed and (size_of(m) > size_of(n) or self._can_skew(n, m, A))
        self.left, self.right, self.m, self.n = (B, A, n, m) if is_transposed else (A, B, m, n)
        is_aligned = [problem.aligned and self._has_vectors(which) for which in (A, B, C)]
        self.shape = _tiles.Shape(
            max(1, size_of(self.batch)),
            max(1, size_of(self.m)),
            max(1, size_of(self.n)),
            size_of(self.k),
            itemsize=max(problem.dtypes[A].itemsize, problem.dtypes[B].itemsize),
            mode=problem.mode,
            along_k=any(axis.strides[self.larger] == 1 for axis in self.k),
            loads_vectors=is_aligned[A] and is_aligned[B],
            stores_vectors=is_aligned[C],
            suits_tma=self._is_stack(self.left, self.m) and self._is_stack(self.right, self.n),
            skew=self._can_skew(self.m, self.n, self.right) * self._vector(C),
            quantized=bool(problem.quantized),
            ragged=problem.ragged,
            result_itemsize=problem.dtypes[C].itemsize,
        )
        self.candidates = _tiles.candidates(self.shape, self.chip)

    def runner(self, tile: Tile | None = None) -> Run:
        """With this tile or the rule's, or else with the next candidate that launches."""
        tiles = dict.fromkeys([tile or self.candidates[0], *self.candidates])
        return _device.first_that_launches(self.runner_with, list(tiles))

    def runner_with(self, tile: Tile) -> Run:
        """With this tile and no other."""
        if size_of(self.outputs) == 0:
            return lambda *_: None
        if tile.splits == 1:
            return self._reduce(tile) if tile.kernel == "reduce" else self._gemm(tile)

        # Split-K. Each partial result is laid out as `out` is, but without gaps.
        packed, steps, inner = [], [], 1
        for role, extent, strides in sorted(self.problem.axes, key=lambda axis: axis.strides[C]):
            packed.append(ProblemAxis(role, extent, (*strides[:C], 0 if role == "k" else inner)))
            if role != "k":
                steps.append(Axis(extent, strides[C:]))
                inner *= extent
        dtypes = (*self.problem.dtypes[:C], torch.float32)
        into_parts = self.problem._replace(axes=tuple(packed), dtypes=dtypes, activation="")
        partial = DensePlan(into_parts, self.device)
        multiply = partial._reduce(tile) if tile.kernel == "reduce" else partial._gemm(tile)
        problem = self.problem
        add = adder(tile.splits, steps, self.device, problem.dtypes[C:], problem.activation)
        shape = tile.splits, inner

        def run(a: Tensor, b: Tensor, out: Tensor, alpha: float, beta: Any, *more: Any) -> None:
            parts = out.new_empty(shape, dtype=torch.float32)
            multiply(a, b, parts, 1.0, None, None, None, *more[2:])
            add(parts, None, out, alpha, beta, *more[:2])

        return run

    def _vector(self, which: int) -> int:
        return VECTOR_BYTES // self.problem.dtypes[which].itemsize

    def _has_vectors(self, which: int) -> bool:
        sides = [
            tuple(sorted(side, key=lambda axis: axis.strides[which] or math.inf))
            for side in self._by_role
        ]
        vector: int = self._indexers(which, *sides, scalar=1)[0].vector.value
        return vector >= 4

    def _is_stack(self, which: int, side: Axes) -> bool:
        """Whether an operand is a stack of aligned matrices, as a tensor descriptor needs."""
        if len(self.batch) > 1 or len(side) != 1 or len(self.k) != 1 or self.index != tl.int32:
            return False
        inner, outer = sorted(side + self.k, key=lambda axis: axis.strides[which])
        # A tile must start on a vector's boundary along the inner axis, and a group may not.
        ragged = {"m": self.m, "k": self.k}.get(self.problem.ragged, ())
        return (
            self.problem.aligned
            and inner not in ragged
            and inner.strides[which] == 1
            and outer.strides[which] >= inner.extent > 1
            and not any(axis.strides[which] % self._vector(which) for axis in (outer, *self.batch))
        )

    def _can_skew(self, m: Axes, n: Axes, right: int) -> bool:
        """Whether the result's rows are misaligned, and a tile may start at any column."""
        if self.batch or self.problem.quantized or self.problem.ragged or not len(m) == len(n) == 1:
            return False
        return (
            n[0].strides[C] == 1
            and not self._has_vectors(C)
            and n[0].strides[right] != 1
            and min(m[0].extent, n[0].extent) >= _tiles.LEAST_SKEWED_SIDE
        )

    def _indexers(self, which: int, *sides: Axes, scalar: int = 0) -> tuple[Indexer, ...]:
        return indexers(self.problem.dtypes[which], which, *sides, scalar=scalar)

    def _descriptor_maker(self, which: int, sides: Sequence[Indexer], tile: Sequence[int]) -> Any:
        """With the unit stride last, and no axis for a batch that the operand does not have."""
        order = [1, 2] if sides[2].unit_stride else [2, 1]
        order = [0, *order] if sides[0].strides[0] else order
        return _device.descriptor_maker(
            self.problem.dtypes[which],
            [sides[i].size for i in order],
            [sides[i].strides[0] for i in order],
            [(1, *tile)[i] for i in order],
        )

    def _prepare(self, kernel: Any, tile: Tile, **own: Any) -> Launch:
        return Launch(
            kernel,
            _tiles.programs(tile, self.shape, self.chip),
            self.device,
            chunk=_tiles.steps(tile, self.shape) * tile.depth,
            split_stride=size_of(self.outputs) if tile.splits > 1 else 0,
            ROWS=tile.rows,
            DEPTH=tile.depth,
            INDEX=self.index,
            ACTIVATION=self.problem.activation,
            num_warps=tile.warps,
            num_stages=tile.stages,
            **own,
        )

    def _gemm(self, tile: Tile) -> Run:
        cols = 1 << tile.cols.bit_length() - 1
        m = arrange(self.m, (self.left, C), self.sizes, tile.rows)
        n = arrange(self.n, (self.right, C), self.sizes, tile.cols - cols or cols)
        k = arrange(self.k, (self.left, self.right), self.sizes, tile.depth)
        sides = (
            self._indexers(self.left, self.batch, m.first, k.first, scalar=1),
            self._indexers(self.right, self.batch, k.second, n.first, scalar=1),
        )
        of_bias: dict[str, Any] = {}
        if len(self.problem.dtypes) > BIAS:
            down, across = (any(x.strides[BIAS] for x in side) for side in (self.m, self.n))
            of_bias["bias_indexers"] = self._indexers(BIAS, m.second, n.second)
            of_bias["BIAS_VARIES"] = "cols" if not down else "both" if across else "rows"
        launch = self._prepare(
            _dense_kernels.gemm,
            tile,
            a_indexers=sides[0],
            b_indexers=sides[1],
            c_indexers=self._indexers(C, self.batch, m.second, n.second, scalar=1),
            COLS=cols,
            MORE_COLS=tile.cols - cols,
            SWAPS=m.swap + n.swap + k.swap,
            DESCRIPTORS=tile.uses_tma,
            PERSISTENT=tile.kernel == "gemm-persistent",
            SKEW=self.shape.skew if tile.kernel == "gemm-skewed" else 0,
            RAGGED=self.problem.ragged,
            INPUTS_AXIS=int(self.problem.quantized != "m"),
            MODE=self.shape.mode,
            **of_bias,
        )
        is_transposed, of_a, of_b, of_more = self.left == B, None, None, None
        if tile.uses_tma:
            of_a = self._descriptor_maker(self.left, sides[0], (tile.rows, tile.depth))
            of_b = self._descriptor_maker(self.right, sides[1], (tile.depth, cols))
            if tile.cols > cols:
                of_more = self._descriptor_maker(
                    self.right, sides[1], (tile.depth, tile.cols - cols)
                )

        def run(
            a: Any,
            b: Any,
            out: Tensor,
            alpha: float,
            beta: float | None,
            bias: Tensor | None = None,
            kept: Tensor | None = None,
            scales: Tensor | None = None,
            ends: Tensor | None = None,
        ) -> None:
            if is_transposed:
                a, b = b, a
            more_b = of_more and of_more(b)
            if of_a and of_b:
                a, b = of_a(a), of_b(b)
            launch(a, b, out, alpha, beta, bias, kept, scales, ends, more_b)

        return run

    def _reduce(self, tile: Tile) -> Run:
        first, second = self.larger, B - self.larger
        lead = first if self.sizes[first] > self.sizes[C] else C
        rows = tuple(sorted(self.outputs, key=lambda axis: axis.strides[lead] or math.inf))
        k = tuple(sorted(self.k, key=lambda axis: axis.strides[first] or math.inf))
        launch = self._prepare(
            _dense_kernels.reduce,
            tile,
            a_indexers=self._indexers(first, rows, k),
            b_indexers=self._indexers(second, rows, k),
            c_indexer=self._indexers(C, rows)[0],
            bias_indexer=self._indexers(BIAS, rows)[0] if len(self.problem.dtypes) > BIAS else None,
            B_IS_VECTOR=self.shape.mode != "sum" and not any(axis.strides[second] for axis in rows),
        )

        def run(
            a: Any, b: Any, out: Tensor, alpha: float, beta: Any, bias: Any = None, kept: Any = None
        ) -> None:
            launch(*((a, b) if first == A else (b, a)), out, alpha, beta, bias, kept)

        return run


def adder(
    count: int,
    steps: Sequence[Axis],
    device: torch.device,
    dtypes: Sequence[torch.dtype],
    activation: str = "",
) -> Run:
    """Adds `count` dense float32 parts, as operand a, in a fixed order.

    `steps` are a part's axes, innermost first, each with its strides in out and any bias, which
    have these `dtypes`.
    """
    axes, inner = [], 1
    for extent, strides in steps:
        axes.append(ProblemAxis("m", extent, (inner, 0, *strides)))
        inner *= extent
    axes.append(ProblemAxis("k", count, (inner, 0, *[0] * len(dtypes))))
    problem = Problem(tuple(axes), (torch.float32, torch.float32, *dtypes), "sum", True, activation)
    depth = power_of_two(count, 1, 16)
    tile = Tile("reduce", min(512, 2048 // depth), 1, depth, 4, 1)
    return DensePlan(problem, device).runner(tile)
