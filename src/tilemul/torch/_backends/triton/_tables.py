"""A layout's lookup tables, as one tensor of int32.

Where each table lies in it, and so every launch, follows from the sizes alone. A captured CUDA
graph therefore stays right when the tensor is filled with the tables of another layout.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tilemul._rules._blocks import block_grid
from tilemul._sparse._layout import Layout
from tilemul.torch._backends.triton._chips import ceil_div, power_of_two

# A segment shorter than this costs more to write out and add up than to finish in place.
_LEAST_SEGMENT_FEATURES = 512
_TILE_COLUMNS = 128
_BUNDLED_SIDES = 16, 32, 64
# Bundles multiply by zeros for absent blocks, which pays on an H100 once a load serves so many
# stored ones. By the lines in a bundle.
_LEAST_BLOCKS_PER_LOAD = {2: 1.45, 4: 1.8, 8: 2.2}


class Table(NamedTuple):
    start: int
    rows: int


class Lines(NamedTuple):
    """The blocks that feed each line of the output's blocks, or each bundle of such lines."""

    width: int  # the lines in a bundle
    entries: Table  # line by line: a block of x, and its number in `values` for each line, or -1
    segments: Table  # line, first entry, entries, part (-1: the whole line); longest first
    cuts: Table  # for each long line that is in several segments: line, first part, parts


class Contents(NamedTuple):
    """Rows that a layout does not need name a line beyond the last, and have no blocks."""

    blocks: Table  # in row-major order: its column, and its number in `values`
    runs: Table  # of up to `run_length` blocks in one block row: the row, first of `blocks`, count
    run_length: int
    lines: tuple[Lines, ...]  # by the axis that the input meets
    bundles: tuple[Lines, ...]  # the same, or nothing if they would not pay
    parts: int  # of all cut lines, at most
    length: int


def _side_by_side(side: int) -> int:
    return _TILE_COLUMNS // power_of_two(side, 16, _TILE_COLUMNS)


def _bundle_widths(block: tuple[int, ...]) -> list[int]:
    return [_side_by_side(side) for side in block[::-1]] if {*block} <= {*_BUNDLED_SIDES} else []


def _laid_out(
    values: tuple[int, ...], shape: tuple[int, ...], parts: int, bundled: bool
) -> Contents:
    nblocks, height, width = values
    grid, length = block_grid((shape[0], shape[1]), (height, width)), 0

    def table(rows: int, columns: int) -> Table:
        nonlocal length
        length += rows * columns
        return Table(length - rows * columns, rows)

    def lines(summed: int, width: int, parts: int) -> Lines:
        count = ceil_div(grid[1 - summed], width)
        entries = table(min(nblocks, count * grid[summed]), 1 + width)
        return Lines(width, entries, table(count + parts, 4), table(parts, 3))

    run = _side_by_side(width)
    blocks, runs = table(nblocks, 2), table(min(nblocks, (nblocks + grid[0] * (run - 1)) // run), 3)
    alone = lines(0, 1, parts), lines(1, 1, parts)
    bundles = tuple(lines(*each, 0) for each in enumerate(_bundle_widths(values[1:])))
    # With one more element, the length tells this too.
    return Contents(blocks, runs, run, alone, bundles if bundled else (), parts, length + bundled)


@functools.lru_cache(maxsize=1024)
def contents_of(length: int, values: tuple[int, ...], shape: tuple[int, ...]) -> Contents | None:
    """Of tables with this length, for values and a matrix of these shapes, if any has it."""
    least, more = (_laid_out(values, shape, parts, False).length for parts in (0, 1))
    parts, rest = divmod(length - least, more - least)
    return _laid_out(values, shape, parts, rest == 1) if parts >= 0 and rest < 2 else None


def new(layout: Layout, device: torch.device, is_constant: bool) -> torch.Tensor:
    """Unless it `is_constant`, its length suits every layout of these sizes, and cuts no line."""

    def count_loads(summed: int, width: int) -> float:
        if is_constant:
            return len(np.unique(_bundle_keys(layout, summed, width)))
        share = 1 - (1 - layout.density) ** width  # that a random layout would need
        return share * layout._grid[summed] * ceil_div(layout._grid[1 - summed], width)

    widths = enumerate(_bundle_widths(layout.block))
    needed = [_LEAST_BLOCKS_PER_LOAD[width] * count_loads(i, width) for i, width in widths]
    bundled = layout.nblocks >= max(needed, default=math.inf)
    pieces = [_pieces(layout, summed) for summed in (0, 1)] if is_constant else []
    parts = max((int(each[each > 1].sum()) for each in pieces), default=0)
    return _filled(layout, _laid_out(layout._values_shape, layout.shape, parts, bundled), device)


def refill(tables: torch.Tensor, layout: Layout) -> bool:
    """Whether its length suits the layout. Only then is it written."""
    contents = contents_of(len(tables), layout._values_shape, layout.shape)
    if contents is not None:
        tables.copy_(_filled(layout, contents, torch.device("cpu")))
    return contents is not None


def _filled(layout: Layout, contents: Contents, device: torch.device) -> torch.Tensor:
    if contents.length >= 2**31:
        raise ValueError(f"the GPU kernels index blocks in 32 bits, too few for {layout}")
    numbers = np.zeros(contents.length, np.int32)

    def put(table: Table, *columns: NDArray[Any], spare: int = 0) -> None:
        rows = numbers[table.start :][: table.rows * len(columns)].reshape(-1, len(columns))
        rows[:, 0] = spare
        rows[: len(columns[0])] = np.stack(columns, 1)

    layout, order = layout._row_major()
    (rows, cols), numbered = layout._coordinates(), np.arange(layout.nblocks)[order]
    put(contents.blocks, cols, numbered)
    before = np.arange(len(rows)) - np.searchsorted(rows, rows)
    first = np.flatnonzero(before % contents.run_length == 0)
    put(contents.runs, rows[first], first, np.diff(first, append=len(rows)))
    for summed, lines in (*enumerate(contents.lines), *enumerate(contents.bundles)):
        count, sources = lines.segments.rows - lines.cuts.rows, max(1, layout._grid[summed])
        keys, entry = np.unique(_bundle_keys(layout, summed, lines.width), return_inverse=True)
        blocks = np.full((lines.width, len(keys)), -1)
        blocks[(cols, rows)[summed] % lines.width, entry] = numbered
        put(lines.entries, keys % sources, *blocks)

        lengths = np.bincount(keys // sources, minlength=count)
        pieces = _pieces(layout, summed) if lines.cuts.rows else np.ones(count, int)
        if pieces[pieces > 1].sum() > contents.parts:
            pieces[:] = 1
        put(lines.segments, *_segments(lengths, pieces), spare=count)
        cut = np.flatnonzero(pieces > 1)
        put(lines.cuts, cut, _starts(pieces[cut]), pieces[cut], spare=count)
    with torch.inference_mode(False):  # or it would have no version, and could not be refilled
        return torch.tensor(numbers, device=device)


def _bundle_keys(layout: Layout, summed: int, width: int) -> NDArray[Any]:
    """For each block: equal if they share a load of x, and in the order of the bundles."""
    places = layout._coordinates()
    return places[1 - summed] // width * layout._grid[summed] + places[summed]


def _pieces(layout: Layout, summed: int) -> NDArray[Any]:
    """Into how many segments each line goes. An empty one still writes its zeros."""
    lengths = np.bincount(layout._coordinates()[1 - summed], minlength=layout._grid[1 - summed])
    # Only lines of twice the mean are cut, so there are fewer parts than lines.
    longest = max(
        2 * ceil_div(layout.nblocks, max(1, len(lengths))),
        ceil_div(_LEAST_SEGMENT_FEATURES, layout.block[summed]),
    )
    return np.asarray(np.maximum(1, -(-lengths // longest)))


def _segments(lengths: NDArray[Any], pieces: NDArray[Any]) -> list[NDArray[Any]]:
    line = np.repeat(np.arange(len(lengths)), pieces)
    piece = np.arange(len(line)) - _starts(pieces)[line]
    begin, end = (lengths[line] * (piece + side) // pieces[line] for side in (0, 1))
    is_cut = pieces[line] > 1
    part = np.where(is_cut, np.cumsum(is_cut) - 1, -1)
    longest_first = np.argsort(begin - end, kind="stable")
    return [x[longest_first] for x in (line, _starts(lengths)[line] + begin, end - begin, part)]


def _starts(lengths: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(np.cumsum(lengths) - lengths)
