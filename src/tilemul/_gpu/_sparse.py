"""Launches the block-sparse products and the block scores."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from tilemul._gpu import _device, _sparse_kernels
from tilemul._gpu._dense import add_parts, product_of
from tilemul._gpu._device import ceil_div, power_of_two
from tilemul._gpu._tables import Tables
from tilemul._gpu._tiles import MOST_PARTIAL_ELEMENTS
from tilemul._gpu._walks import Axis, Walk, index_type, size_of, span_of, walks

_STAGES = 3


def _axis_walks(tensor: torch.Tensor, *dims: int, scalar: int = 0) -> tuple[Walk, ...]:
    groups = ((Axis(tensor.shape[dim], (tensor.stride(dim),)),) for dim in dims)
    return walks(tensor.dtype, 0, *groups, scalar=scalar)


def _index_type(*tensors: torch.Tensor | None) -> Any:
    return index_type(*(max(span_of(t), t.numel()) for t in tensors if t is not None))


def _depth(mode: str) -> int:
    return {"half": 64, "tf32": 32, "ieee": 16}[mode]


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
    summed = int(transpose)
    lines = tables.lines[summed]
    height, width = tables.layout.block[summed], tables.layout.block[1 - summed]
    others = [Axis(n, (x.stride(d), out.stride(d))) for d, n in enumerate(x.shape) if d != axis]
    others.sort(key=lambda other: other.strides[0] or math.inf)
    x_walks = walks(x.dtype, 0, tuple(others), (Axis(x.shape[axis], (x.stride(axis),)),))
    y_walks = walks(out.dtype, 1, tuple(others), (Axis(out.shape[axis], (0, out.stride(axis))),))

    chip = _device.chip_of(out.device)
    mode = _device.dot_mode(x.dtype, values.dtype)
    cols = power_of_two(width, 16, 128 if mode == "half" else 64)
    # A gated kernel holds two accumulators.
    rows = power_of_two(size_of(others), 16, 64 if gate is not None or mode == "ieee" else 128)
    tiles_per_row = len(lines.segments) * ceil_div(width, cols)
    while rows > 32 and ceil_div(size_of(others), rows) * tiles_per_row < chip.multiprocessors:
        rows //= 2
    depth = _depth(mode) if gate is None else power_of_two(height, 16, _depth(mode))
    parts = None
    if lines.parts:
        parts = out.new_empty((lines.parts, size_of(others), width), dtype=torch.float32)
    shared = {
        "ROWS": rows,
        "COLS": cols,
        "WIDTH": width,
        "INDEX": _index_type(x, values, out, parts, lines.entries),
    }
    row_tiles = ceil_div(size_of(others), rows)
    _device.launch(
        _sparse_kernels.apply,
        row_tiles * tiles_per_row,
        out.device,
        *(x, values, None if gate is None else gate.contiguous(), out, parts),
        *(x_walks, _axis_walks(values, 0, 1 + summed, 2 - summed, scalar=1), y_walks),
        *(lines.segments, lines.entries),
        DEPTH=depth,
        HEIGHT=height,
        PITCH=height if gate is None else ceil_div(height, depth) * depth,
        MODE=mode,
        num_warps=8 if rows * cols >= 128 * 128 else 4,
        # The index loads take up stages of their own, ahead of the tiles that they address.
        num_stages=5 if chip.shared_bytes >= 160 * 1024 else _STAGES,
        **shared,
    )
    if parts is not None:
        programs = len(lines.cuts) * row_tiles * ceil_div(width, cols)
        arguments = (parts, out, y_walks, lines.cuts)
        _device.launch(
            _sparse_kernels.join, programs, out.device, *arguments, num_warps=8, **shared
        )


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
    height, width = tables.layout.block
    mode = _device.dot_mode(pairs[0][0].dtype, pairs[0][1].dtype)
    rows, cols = (power_of_two(side, 16, 128 if mode == "half" else 64) for side in (height, width))
    depth = _depth(mode) * (2 if rows * cols <= 32 * 32 else 1)
    tiles = len(out) * ceil_div(height, rows) * ceil_div(width, cols)
    steps = ceil_div(max(a.shape[1] for a, _ in pairs), depth)
    wanted = 2 * _device.chip_of(out.device).multiprocessors
    splits = max(1, min(wanted // tiles, steps // 4, MOST_PARTIAL_ELEMENTS // out.numel()))

    direct = splits == 1 and len(pairs) == 1
    parts = out[None] if direct else out.new_empty((splits, *out.shape), dtype=torch.float32)
    for number, (a, b) in enumerate(pairs):
        scale, keep = (alpha, beta) if direct else (1, number > 0)
        _device.launch(
            _sparse_kernels.sampled,
            tiles * splits,
            out.device,
            *(a, b, None if gate is None else gate.contiguous(), parts),
            *(_axis_walks(a, 0, 1), _axis_walks(b, 0, 1), _axis_walks(parts, 1, 2, 3, scalar=1)),
            tables.places,
            alpha=float(scale),
            beta=float(keep) if keep else None,
            chunk=ceil_div(ceil_div(a.shape[1], depth), splits) * depth,
            split_stride=0 if direct else out.numel(),
            ROWS=rows,
            COLS=cols,
            DEPTH=depth,
            HEIGHT=height,
            WIDTH=width,
            MODE=mode,
            INDEX=_index_type(a, b, parts, tables.places),
            num_warps=max(2, min(8, rows * cols // 1024)),
            num_stages=_STAGES,
        )
    if not direct:
        add_parts(parts, list(zip(out.shape, out.stride(), strict=True))[::-1], out, alpha, beta)


def block_scores(
    pairs: Sequence[tuple[torch.Tensor, torch.Tensor]],
    block: Sequence[int],
    norm: str,
    out: torch.Tensor,
    alpha: float,
    beta: float,
) -> None:
    if out.numel() == 0:
        return
    if alpha == 0:
        pairs = []
    left = _norms([a for a, _ in pairs], block[0], out.shape[0], norm, out.device)
    right = _norms([b.T for _, b in pairs], block[1], out.shape[1], norm, out.device)
    axes = [
        ("m", out.shape[0], left.stride(0), 0, out.stride(0)),
        ("n", out.shape[1], 0, right.stride(0), out.stride(1)),
        ("k", left.shape[1], 1, 1, 0),
    ]
    product = product_of([axis for axis in axes if axis[1] != 1], left, right, out)
    product.run(left, right, out, None, alpha, beta)


def _norms(
    matrices: Sequence[torch.Tensor], side: int, blocks: int, norm: str, device: torch.device
) -> torch.Tensor:
    """The norms of each block of rows, with the matrices' columns side by side."""
    samples = [x.shape[1] for x in matrices]
    result = torch.empty((blocks, sum(samples)), dtype=torch.float32, device=device)
    rows = power_of_two(side, 1, 128)
    cols = min(512, 4096 // rows)
    for x, out in zip(matrices, torch.split(result, samples, 1) if samples else (), strict=True):
        if x.numel():
            _device.launch(
                _sparse_kernels.norms,
                blocks * ceil_div(x.shape[1], cols),
                device,
                *(x, out, _axis_walks(x, 0, 1), out.stride(0)),
                ROWS=rows,
                COLS=cols,
                SIDE=side,
                L2=norm == "l2",
                INDEX=_index_type(x, result),
            )
    return result
