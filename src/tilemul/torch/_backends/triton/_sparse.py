"""Plans and launches SpMM, SDDMM and the block norms."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilemul._ops._block_sparse import applied_shape
from tilemul._ops._calls import Runner
from tilemul.torch._backends._interface import Out, Sparsity, SpmmOptions
from tilemul.torch._backends.triton import _device, _sparse_kernels
from tilemul.torch._backends.triton._chips import ceil_div, power_of_two, shrinking
from tilemul.torch._backends.triton._dense import adder
from tilemul.torch._backends.triton._device import Launch
from tilemul.torch._backends.triton._indexing import (
    Axis,
    TensorMeta,
    axis_indexers,
    index_type,
    indexers,
    size_of,
)
from tilemul.torch._backends.triton._tables import Contents, contents_of
from tilemul.torch._backends.triton._tiles import MOST_PARTIAL_ELEMENTS

_STAGES = 3
_DEPTHS = {"half": 64, "tf32": 32, "ieee": 16}
_BUNDLED_ROWS = 128  # with fewer, x is not most of what a step loads


def _tile_side(block_side: int, mode: str) -> int:
    return power_of_two(block_side, 16, 128 if mode == "half" else 64)


def _contents(sparsity: Sparsity, tables: Tensor) -> Contents:
    contents = contents_of(len(tables), *sparsity.sizes)
    assert contents is not None, "the tables were filled for these sizes"
    return contents


@_device.for_each_precision
def spmm(out: None, *tensors: Tensor, options: SpmmOptions) -> Runner:
    sparsity, axis, summed, gated = options  # `summed` is the axis of the matrix that x meets
    values, x, *others, tables = tensors
    _device.check(x, values, *others[:gated])
    contents, has_bias = _contents(sparsity, tables), len(others) > gated
    shape = applied_shape(tuple(x.shape), axis, *sparsity.sizes.matrix[:: -1 if summed else 1])[0]
    y = TensorMeta.dense(shape, x.dtype)
    multiply = _plan_spmm(
        contents, TensorMeta.of(x), TensorMeta.of(values), y, axis, summed, gated, x.device
    )

    def run(_: None, alpha: Any, beta: Any, values: Tensor, x: Tensor, *others: Tensor) -> Tensor:
        gate = others[0].contiguous() if gated else None
        bias = others[-2].contiguous() if has_bias else None
        y = x.new_empty(shape)
        multiply(x, values, gate, bias, y, others[-1])
        return y

    return run


def _plan_spmm(
    contents: Contents,
    x: TensorMeta,
    values: TensorMeta,
    y: TensorMeta,
    axis: int,
    summed: int,
    gated: bool,
    device: torch.device,
) -> Callable[..., None]:
    mode = _device.dot_mode(x.dtype, values.dtype)
    height, width = values.shape[1 + summed], values.shape[2 - summed]
    others = [Axis(n, (x.strides[d], y.strides[d])) for d, n in enumerate(x.shape) if d != axis]
    others.sort(key=lambda other: other.strides[0] or math.inf)
    samples = size_of(others)
    x_features, y_features = (Axis(z.shape[axis], (z.strides[axis],) * 2) for z in (x, y))

    chip, lines = _device.chip_of(device), contents.lines[summed]
    cols = _tile_side(width, mode)
    # A gated kernel holds two accumulators.
    rows = power_of_two(samples, 16, 64 if gated or mode == "ieee" else 128)
    col_tiles = ceil_div(width, cols)
    if contents.bundles and mode == "half" and not gated and rows >= _BUNDLED_ROWS:
        bundles = contents.bundles[summed]
        if ceil_div(samples, rows) * bundles.segments.rows >= chip.multiprocessors:
            lines = bundles
    segments, cuts = lines.segments.rows, lines.cuts

    def programs(rows: int) -> int:
        return ceil_div(samples, rows) * col_tiles * segments

    is_narrow = rows == 128 and mode == "half" and cols * lines.width <= 64
    if is_narrow and samples > rows and programs(2 * rows) >= 4 * chip.multiprocessors:
        rows *= 2
    while rows > 32 and programs(rows) < chip.multiprocessors:
        rows //= 2
    # A step that stays in one block loads one index, and not one for each element. That pays unless
    # it reads very short runs of x.
    depth = math.gcd(height, _DEPTHS[mode])
    if gated:
        depth = power_of_two(height, 16, _DEPTHS[mode])
    elif lines.width == 1 and depth < (32 if x.strides[axis] == 1 else 16):
        depth = _DEPTHS[mode]
    pitch = ceil_div(height, depth) * depth if gated else height
    # The last block of a line may overhang, and a spare segment names a line beyond the last.
    counts = x.shape[axis] + height, y.shape[axis] + 2 * width, values.shape[0] * pitch
    shared = {
        "y_indexers": indexers(y.dtype, 1, tuple(others), (y_features,)),
        "COLS": cols,
        "WIDTH": width,
        "INDEX": index_type(
            x.reach, values.reach, y.reach, contents.parts * samples * width, *counts
        ),
    }

    def plan(shrunk: tuple[int, int]) -> Callable[..., None]:
        rows, stages = shrunk
        tiles = ceil_div(samples, rows) * col_tiles
        multiply = Launch(
            _sparse_kernels.spmm,
            tiles * segments,
            device,
            entries_start=lines.entries.start,
            segments_start=lines.segments.start,
            x_indexers=indexers(x.dtype, 0, tuple(others), (x_features,)),
            value_indexers=axis_indexers(values, 0, 1 + summed, 2 - summed, scalar=1),
            ROWS=rows,
            LINES=lines.width,
            DEPTH=depth,
            HEIGHT=height,
            PITCH=pitch,
            MODE=mode,
            num_warps=8 if rows * cols >= 128 * 128 else 4,
            num_stages=stages,
            **shared,
        )
        add_segments = Launch(
            _sparse_kernels.add_segments,
            tiles * cuts.rows,
            device,
            cuts_start=cuts.start,
            ROWS=rows,
            num_warps=8,
            **shared,
        )

        def run(x: Tensor, values: Tensor, gate: Any, bias: Any, y: Tensor, tables: Tensor) -> None:
            parts = None
            if cuts.rows:
                parts = y.new_empty((contents.parts, samples, width), dtype=torch.float32)
            multiply(x, values, gate, bias, y, parts, tables)
            if cuts.rows:
                add_segments(parts, bias, y, tables)

        return run

    # The index loads take up stages of their own, ahead of the tiles that they address.
    stages = 5 if chip.shared_bytes >= 160 * 1024 else _STAGES
    return _device.first_that_launches(plan, shrinking(rows, stages))


@_device.for_each_precision
def sddmm(out: Out, *tensors: Tensor, sparsity: Sparsity, dtype: torch.dtype) -> Runner:
    """out = alpha * gate * (the sum of each a @ b, at the stored blocks) + beta * out."""
    *matrices, tables = tensors
    shape, contents = sparsity.sizes.values, _contents(sparsity, tables)
    result = TensorMeta.dense(shape, dtype) if out is None else TensorMeta.of(out)
    _device.check(*matrices)
    _device.check_dtype(result.dtype)
    device, gated = matrices[0].device, len(matrices) % 2
    terms = list(zip(matrices[::2], matrices[1::2], strict=False))
    wanted = 2 * _device.chip_of(device).multiprocessors // max(contents.runs.rows, 1)
    longest = max(a.shape[1] for a, _ in terms)
    splits = max(1, min(wanted, longest // 256, MOST_PARTIAL_ELEMENTS // max(math.prod(shape), 1)))
    is_direct = splits == 1 and len(terms) == 1
    parts = TensorMeta.dense((splits, *shape), torch.float32)
    if is_direct:
        parts = TensorMeta(parts.shape, (0, *result.strides), result.dtype)
    launches = [
        _plan_sddmm(contents, TensorMeta.of(a), TensorMeta.of(b), parts, device) for a, b in terms
    ]
    axes = [Axis(extent, (stride,)) for extent, stride in zip(shape, result.strides, strict=True)]
    add = adder(splits, axes[::-1], device, [result.dtype])

    def run(out: Out, alpha: Any, beta: Any, *tensors: Tensor) -> Tensor:
        alpha, beta = _device.factors(out, alpha, beta)
        out = tensors[0].new_empty(shape, dtype=dtype) if out is None else out
        gate, tables = tensors[-2].contiguous() if gated else None, tensors[-1]
        if is_direct:
            launches[0](tensors[0], tensors[1], gate, out, tables, alpha, beta)
            return out
        sums = out.new_empty(parts.shape, dtype=torch.float32)
        for i, launch in enumerate(launches):
            launch(tensors[2 * i], tensors[2 * i + 1], gate, sums, tables, 1.0, 1.0 if i else None)
        add(sums, None, out, alpha, beta)
        return out

    return run


def _plan_sddmm(
    contents: Contents, a: TensorMeta, b: TensorMeta, parts: TensorMeta, device: torch.device
) -> Callable[..., None]:
    mode, (splits, _, height, width) = _device.dot_mode(a.dtype, b.dtype), parts.shape
    rows, cols = _tile_side(height, mode), _tile_side(width, mode)
    # Shallower steps leave room for more programs, where one has enough arithmetic.
    depth, stages = (32, 4) if mode == "half" and rows >= 64 else (_DEPTHS[mode], _STAGES)

    def plan(shrunk: tuple[int, int]) -> Launch:
        rows, stages = shrunk
        return Launch(
            _sparse_kernels.sddmm,
            contents.runs.rows * ceil_div(height, rows) * ceil_div(width, cols) * splits,
            device,
            a_indexers=axis_indexers(a, 0, 1),
            b_indexers=axis_indexers(b, 0, 1),
            out_indexers=axis_indexers(parts, 1, 2, 3, scalar=1),
            runs_start=contents.runs.start,
            run_count=contents.runs.rows,
            chunk=ceil_div(ceil_div(a.shape[1], depth), splits) * depth,
            split_stride=parts.strides[0] if splits > 1 else 0,
            ROWS=rows,
            COLS=cols,
            RUN=contents.run_length,
            DEPTH=depth,
            HEIGHT=height,
            WIDTH=width,
            MODE=mode,
            # The last blocks may overhang.
            INDEX=index_type(
                a.reach, b.reach, parts.reach, a.shape[0] + height, b.shape[1] + width
            ),
            num_warps=4,
            num_stages=stages,
        )

    return _device.first_that_launches(plan, shrinking(rows, stages))


def block_norms(x: Tensor, block: int, norm: str) -> Runner:
    """Of each block of rows of a matrix, for each column."""
    _device.check(x)
    out = TensorMeta.dense((ceil_div(x.shape[0], block), x.shape[1]), torch.float32)
    rows = power_of_two(block, 1, 128)
    cols = min(512, 4096 // rows)
    launch = Launch(
        _sparse_kernels.block_norms,
        out.shape[0] * ceil_div(x.shape[1], cols),
        x.device,
        x_indexers=axis_indexers(TensorMeta.of(x), 0, 1),
        out_stride=out.strides[0],
        ROWS=rows,
        COLS=cols,
        SIDE=block,
        L2=norm == "l2",
        INDEX=index_type(TensorMeta.of(x).reach, out.reach, x.shape[0] + block),
    )

    def run(_: None, alpha: Any, beta: Any, x: Tensor) -> Tensor:
        launch(x, result := x.new_empty(out.shape, dtype=torch.float32))
        return result

    return run
