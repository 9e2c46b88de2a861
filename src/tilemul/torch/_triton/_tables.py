"""A layout's lookup tables on the device, built once."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tilemul._sparse._layout import Layout
from tilemul.torch._triton._device import ceil_div, power_of_two

# A segment shorter than this costs more to write out and add up than to finish in place.
_LEAST_SEGMENT_FEATURES = 512
_RUN_COLUMNS = 128


class Lines(NamedTuple):
    """The blocks that feed each block of the output, with long lines cut into segments."""

    entries: torch.Tensor  # per block, line by line: its block of x, its number in `values`
    segments: torch.Tensor  # line, first entry, entries, part (-1: the whole line); longest first
    cuts: torch.Tensor  # per cut line: line, first part, parts
    parts: int


class Tables:
    def __init__(self, layout: Layout, device: torch.device) -> None:
        if layout.nblocks >= 2**31:
            raise ValueError(f"the GPU kernels index blocks in 32 bits, too few for {layout}")
        self.layout, self.device = layout, device
        self.cols = self._upload(layout.cols)
        self.run_length = _RUN_COLUMNS // power_of_two(layout.block[1], 16, _RUN_COLUMNS)
        self.runs = self._runs()
        self.lines = (self._lines(0), self._lines(1))  # by the axis that the input meets

    def _runs(self) -> torch.Tensor:
        """Per run of up to `run_length` blocks in one block row: the row, first block, blocks."""
        rows = self.layout.rows
        before = np.arange(len(rows)) - np.searchsorted(rows, rows)
        first = np.flatnonzero(before % self.run_length == 0)
        return self._upload(rows[first], first, np.diff(first, append=len(rows)))

    def _lines(self, summed: int) -> Lines:
        layout = self.layout
        places = (layout.rows, layout.cols)
        sources, targets = places[summed], places[1 - summed]
        order = np.argsort(targets, kind="stable")
        lengths = np.bincount(targets, minlength=layout._grid[1 - summed])
        # Only lines of twice the mean are cut, so there are fewer parts than lines.
        longest = max(
            2 * ceil_div(layout.nblocks, max(1, len(lengths))),
            ceil_div(_LEAST_SEGMENT_FEATURES, layout.block[summed]),
        )
        pieces = np.maximum(1, -(-lengths // longest))  # an empty line still writes its zeros
        line = np.repeat(np.arange(len(lengths)), pieces)
        piece = np.arange(len(line)) - _starts(pieces)[line]
        begin, end = (lengths[line] * (piece + side) // pieces[line] for side in (0, 1))
        is_cut = pieces[line] > 1
        part = np.where(is_cut, np.cumsum(is_cut) - 1, -1)
        segments = (line, _starts(lengths)[line] + begin, end - begin, part)
        longest_first = np.argsort(begin - end, kind="stable")
        cut = np.flatnonzero(pieces > 1)
        return Lines(
            self._upload(sources[order], order),
            self._upload(*(column[longest_first] for column in segments)),
            self._upload(cut, _starts(pieces[cut]), pieces[cut]),
            int(is_cut.sum()),
        )

    def _upload(self, *columns: NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(np.stack(columns, 1).astype(np.int32)).to(self.device)


def _starts(lengths: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(np.cumsum(lengths) - lengths)
