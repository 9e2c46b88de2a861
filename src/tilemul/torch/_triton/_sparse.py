"""Launches the block-sparse products and the block norms."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from tilemul.torch._triton import _device, _sparse_kernels
from tilemul.torch._triton._dense import add_parts
from tilemul.torch._triton._device import Launch, ceil_div, power_of_two
from tilemul.torch._triton._tables import Tables
from tilemul.torch._triton._tiles import MOST_PARTIAL_ELEMENTS
from tilemul.torch._triton._walks import Axis, Footprint, Walk, index_type, size_of, walks

_STAGES = 3
_DEPTHS = {"half": 64, "tf32": 32, "ieee": 16}


def _axis_walks(tensor: Footprint, *dims: int, scalar: int = 0) -> tuple[Walk, ...]:
    groups = ((Axis(tensor.shape[dim], (tensor.strides[dim],)),) for dim in dims)
    return walks(tensor.dtype, 0, *groups, scalar=scalar)


def _index_type(tensors: Sequence[Footprint], *sizes: int) -> Any:
    return index_type(*sizes, *(max(t.span, math.prod(t.shape)) for t in tensors))


def _tile_side(block_side: int, mode: str) -> int:
    return power_of_two(block_side, 16, 128 if mode == "half" else 64)


def apply(
    x: torch.Tensor,
    values: torch.Tensor,
    tables: Tables,
    axis: int,
    transpose: bool,
    gate: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    """Contract `axis` of x with the matrix's rows, or with its columns if `transpose`."""
    if out.numel() == 0:
        return
    if tables.layout.nblocks == 0:
        out.zero_()
        return
    lines = tables.lines[transpose]
    multiply, join, parts_shape = _plan_apply(
        *map(Footprint.of, (x, values, out)),
        *(axis, transpose, gate is not None),
        (lines.segments.shape[0], lines.cuts.shape[0], lines.parts),
        _device.dot_mode(x.dtype, values.dtype),
        out.device,
    )
    parts = out.new_empty(parts_shape, dtype=torch.float32) if lines.parts else None
    gate = None if gate is None else gate.contiguous()
    multiply(x, values, gate, out, parts, lines.segments, lines.entries)
    if parts is not None:
        join(parts, out, lines.cuts)


@functools.lru_cache(maxsize=1024)
def _plan_apply(
    x: Footprint,
    values: Footprint,
    y: Footprint,
    axis: int,
    summed: int,
    gated: bool,
    counts: tuple[int, int, int],
    mode: str,
    device: torch.device,
) -> tuple[Launch, Launch, tuple[int, ...]]:
    segments, cuts, parts = counts
    height, width = values.shape[1 + summed], values.shape[2 - summed]
    others = [Axis(n, (x.strides[d], y.strides[d])) for d, n in enumerate(x.shape) if d != axis]
    others.sort(key=lambda other: other.strides[0] or math.inf)
    samples = size_of(others)

    chip = _device.chip_of(device)
    cols = _tile_side(width, mode)
    # A gated kernel holds two accumulators.
    rows = power_of_two(samples, 16, 64 if gated or mode == "ieee" else 128)
    col_tiles = ceil_div(width, cols)
    while rows > 32 and ceil_div(samples, rows) * col_tiles * segments < chip.multiprocessors:
        rows //= 2
    tiles = ceil_div(samples, rows) * col_tiles
    depth = power_of_two(height, 16, _DEPTHS[mode]) if gated else _DEPTHS[mode]
    shared = {
        "y_walks": walks(y.dtype, 1, tuple(others), (Axis(y.shape[axis], (0, y.strides[axis])),)),
        "ROWS": rows,
        "COLS": cols,
        "WIDTH": width,
        "INDEX": _index_type(
            (x, values, y), parts * samples * width, 4 * (segments + values.shape[0])
        ),
    }
    multiply = Launch(
        _sparse_kernels.apply,
        tiles * segments,
        device,
        x_walks=walks(x.dtype, 0, tuple(others), (Axis(x.shape[axis], (x.strides[axis],)),)),
        value_walks=_axis_walks(values, 0, 1 + summed, 2 - summed, scalar=1),
        DEPTH=depth,
        HEIGHT=height,
        PITCH=ceil_div(height, depth) * depth if gated else height,
        MODE=mode,
        num_warps=8 if rows * cols >= 128 * 128 else 4,
        # The index loads take up stages of their own, ahead of the tiles that they address.
        num_stages=5 if chip.shared_bytes >= 160 * 1024 else _STAGES,
        **shared,
    )
    join = Launch(_sparse_kernels.join, tiles * cuts, device, num_warps=8, **shared)
    return multiply, join, (parts, samples, width)


def sampled(
    pairs: Sequence[tuple[torch.Tensor, torch.Tensor]],
    tables: Tables,
    gate: torch.Tensor | None,
    out: torch.Tensor,
    alpha: float,
    beta: float,
) -> None:
    """out = alpha * gate * (the sum of a @ b over `pairs`, at the stored blocks) + beta * out."""
    if out.numel() == 0:
        return
    runs = tables.runs.shape[0]
    wanted = 2 * _device.chip_of(out.device).multiprocessors
    longest = max(a.shape[1] for a, _ in pairs)
    splits = max(1, min(wanted // runs, longest // 256, MOST_PARTIAL_ELEMENTS // out.numel()))
    direct = splits == 1 and len(pairs) == 1
    parts = out[None] if direct else out.new_empty((splits, *out.shape), dtype=torch.float32)
    gate = None if gate is None else gate.contiguous()
    for number, (a, b) in enumerate(pairs):
        mode = _device.dot_mode(a.dtype, b.dtype)
        geometry = map(Footprint.of, (a, b, parts))
        launch = _plan_sampled(*geometry, runs, tables.run_length, mode, out.device)
        scale, keep = (alpha, beta) if direct else (1, number > 0)
        launch(a, b, gate, parts, tables.runs, tables.cols, float(scale), float(keep) or None)
    if not direct:
        add_parts(parts, list(zip(out.shape, out.stride(), strict=True))[::-1], out, alpha, beta)


@functools.lru_cache(maxsize=1024)
def _plan_sampled(
    a: Footprint,
    b: Footprint,
    parts: Footprint,
    runs: int,
    run_length: int,
    mode: str,
    device: torch.device,
) -> Launch:
    splits, blocks, height, width = parts.shape
    rows, cols, depth = _tile_side(height, mode), _tile_side(width, mode), _DEPTHS[mode]
    return Launch(
        _sparse_kernels.sampled,
        runs * ceil_div(height, rows) * ceil_div(width, cols) * splits,
        device,
        a_walks=_axis_walks(a, 0, 1),
        b_walks=_axis_walks(b, 0, 1),
        out_walks=_axis_walks(parts, 1, 2, 3, scalar=1),
        run_count=runs,
        chunk=ceil_div(ceil_div(a.shape[1], depth), splits) * depth,
        split_stride=parts.strides[0] if splits > 1 else 0,
        ROWS=rows,
        COLS=cols,
        RUN=run_length,
        DEPTH=depth,
        HEIGHT=height,
        WIDTH=width,
        MODE=mode,
        INDEX=_index_type((a, b, parts), 3 * blocks),
        num_warps=8 if rows == 128 else 4,
        num_stages=_STAGES,
    )


def block_norms(x: torch.Tensor, side: int, norm: str) -> torch.Tensor:
    """The norm of each block of rows of a matrix, for each column."""
    out = x.new_empty((ceil_div(x.shape[0], side), x.shape[1]), dtype=torch.float32)
    if x.numel():
        _plan_norms(Footprint.of(x), Footprint.of(out), side, norm, x.device)(x, out)
    return out


@functools.lru_cache(maxsize=1024)
def _plan_norms(x: Footprint, out: Footprint, side: int, norm: str, device: torch.device) -> Launch:
    rows = power_of_two(side, 1, 128)
    cols = min(512, 4096 // rows)
    return Launch(
        _sparse_kernels.norms,
        out.shape[0] * ceil_div(x.shape[1], cols),
        device,
        x_walks=_axis_walks(x, 0, 1),
        out_stride=out.strides[0],
        ROWS=rows,
        COLS=cols,
        SIDE=side,
        L2=norm == "l2",
        INDEX=_index_type((x, out)),
    )
