"""The generators of attention's usual patterns, which `tilemul.layouts` exports.

Their shape is (queries, keys). As in attention, the last query stands at the last key.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tilemul._rules._blocks import PairLike, as_block, as_shape, block_grid, checked_count
from tilemul._sparse._generators import ranges
from tilemul._sparse._layout import Indices, Layout


class _LayoutBuilder:
    """It starts with the keys at each query's own position, and `width` blocks on each side."""

    def __init__(self, shape: PairLike, block: PairLike, width: int) -> None:
        self.shape, self.block = as_shape(shape), as_block(block)
        self.rows, self.columns = block_grid(self.shape, self.block)
        (queries, keys), (height, side) = self.shape, self.block
        edges = np.minimum(np.arange(self.rows + 1) * height, queries) + keys - queries
        # The block columns in which each block row stands.
        self.first, self.end = edges[:-1] // side, -(-edges[1:] // side)
        self._positions: list[Indices] = []
        width = min(checked_count(width, "width", 0), queries + keys)
        self.add_spans(self.first - width, self.end + width)

    def add(self, rows: Indices, columns: Indices) -> None:
        self._positions.append(rows * self.columns + columns)

    def add_spans(self, starts: Indices, stops: Indices) -> None:
        self.add(*ranges(starts.clip(0, self.columns), stops.clip(0, self.columns)))

    def add_global(self, count: int) -> None:
        count = min(checked_count(count, "global_blocks", 0), self.columns)
        sees_all = (self.first < count) & (self.end > 0) & (count > 0)
        self.add_spans(np.zeros(self.rows, np.int64), np.where(sees_all, self.columns, count))

    def positions(self) -> Indices:
        return np.unique(np.concatenate(self._positions))

    def layout(self) -> Layout:
        return Layout._from_positions(self.positions(), self.block, self.shape)


def local_global(
    shape: PairLike, width: int, global_blocks: int = 1, *, block: PairLike = 32, seed: Any = None
) -> Layout:
    """Make a layout for attention with a sliding window and a few global positions.

    Queries see keys on both sides. Pass `causal=True` to `attention` to hide the later ones.

    Args:
        shape: The numbers of queries and of keys, or one number for both. As in `attention`, the
            last query stands at the last key.
        width: The number of blocks that a query sees on each side of its own.
        global_blocks: The number of blocks at the start whose keys all queries see, and whose
            queries see all keys.
        block: The shape of a block, in elements. One number means a square.
        seed: Ignored, since the pattern is fixed.

    Returns:
        A new `Layout`.

    Examples:
        >>> print(tm.layouts.local_global(128, width=0).mask.astype(int))
        [[1 1 1 1]
         [1 1 0 0]
         [1 0 1 0]
         [1 0 0 1]]
    """
    builder = _LayoutBuilder(shape, block, width)
    builder.add_global(global_blocks)
    return builder.layout()


def strided(
    shape: PairLike, width: int, stride: int, *, block: PairLike = 32, seed: Any = None
) -> Layout:
    """Make a layout for attention with a sliding window and evenly spaced blocks beyond it.

    Queries see keys on both sides. Pass `causal=True` to `attention` to hide the later ones.

    Args:
        shape: The numbers of queries and of keys, or one number for both. As in `attention`, the
            last query stands at the last key.
        width: The number of blocks that a query sees on each side of its own.
        stride: A query also sees every block that is a multiple of this many away from its own.
        block: The shape of a block, in elements. One number means a square.
        seed: Ignored, since the pattern is fixed.

    Returns:
        A new `Layout`.

    Examples:
        >>> print(tm.layouts.strided(128, width=0, stride=2).mask.astype(int))
        [[1 0 1 0]
         [0 1 0 1]
         [1 0 1 0]
         [0 1 0 1]]
    """
    builder = _LayoutBuilder(shape, block, width)
    stride = min(checked_count(stride, "stride", 1), sum(builder.shape) + 1)
    nearest = builder.first % stride
    rows, steps = ranges(np.zeros_like(nearest), -((nearest - builder.columns) // stride))
    builder.add(rows, nearest[rows] + steps * stride)
    return builder.layout()


def bigbird(
    shape: PairLike,
    width: int = 1,
    global_blocks: int = 2,
    random_blocks: int = 3,
    *,
    block: PairLike = 32,
    seed: Any = None,
) -> Layout:
    """Make BigBird's layout for attention (Zaheer et al., 2020): `local_global` plus random blocks.

    Args:
        shape: The numbers of queries and of keys, or one number for both. As in `attention`, the
            last query stands at the last key.
        width: The number of blocks that a query sees on each side of its own.
        global_blocks: The number of blocks at the start whose keys all queries see, and whose
            queries see all keys.
        random_blocks: The number of further blocks that are drawn for each block row.
        block: The shape of a block, in elements. One number means a square.
        seed: A seed, or anything else that `numpy.random.default_rng` takes.

    Returns:
        A new `Layout`.

    Examples:
        >>> layout = tm.layouts.bigbird(1024, seed=0)
        >>> int(layout.mask[10].sum())  # 3 local, 2 global and 3 random blocks
        8
    """
    builder = _LayoutBuilder(shape, block, width)
    builder.add_global(global_blocks)
    wanted, rng = checked_count(random_blocks, "random_blocks", 0), np.random.default_rng(seed)
    rows, columns = np.divmod(builder.positions(), max(builder.columns, 1))
    starts = np.searchsorted(rows, np.arange(builder.rows + 1))
    for row in range(builder.rows):
        taken = columns[starts[row] : starts[row + 1]]
        free = builder.columns - len(taken)
        ranks = rng.choice(free, min(wanted, free), False)  # among the free blocks
        skipped = np.searchsorted(taken - np.arange(len(taken)), ranks, "right")
        builder.add(np.full(len(ranks), row), ranks + skipped)
    return builder.layout()
