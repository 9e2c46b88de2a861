"""The layout generators that `tilemul.layouts` exports."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilemul._rules import _blocks
from tilemul._rules._blocks import Pair, PairLike, as_block, as_shape, block_grid, checked_count
from tilemul._sparse._layout import Indices, Layout


def _grid(shape: PairLike, block: PairLike) -> Pair:
    return block_grid(as_shape(shape), as_block(block))


def ranges(starts: Indices, stops: Indices) -> tuple[Indices, Indices]:
    """Each i, beside each number from starts[i] up to stops[i]."""
    lengths = np.maximum(stops - starts, 0)
    rows = np.repeat(np.arange(len(lengths)), lengths)
    return rows, np.arange(len(rows)) + (starts - (np.cumsum(lengths) - lengths))[rows]


def _from_graph(edges: list[Pair], shape: PairLike, block: PairLike) -> Layout:
    """The adjacency matrix of an undirected graph, and its diagonal.

    There is a node per block of the longer side; on the shorter, neighbouring nodes share one.
    """
    height, width = _grid(shape, block)
    nodes = np.arange(max(height, width))
    first, second = np.array(edges, np.int64).reshape(-1, 2).T
    rows = np.concatenate([first, second, nodes]) * height // len(nodes)
    cols = np.concatenate([second, first, nodes]) * width // len(nodes)
    rows, cols = np.divmod(np.unique(rows * width + cols), width)
    return Layout.from_blocks(rows, cols, block, shape=shape)


def _node_count(shape: PairLike, block: PairLike) -> int:
    grid = _grid(shape, block)
    if min(grid) == 0:
        raise ValueError(f"a graph needs at least one block, and shape {shape} has none")
    return max(grid)


def random(shape: PairLike, density: float, *, block: PairLike = 32, seed: Any = None) -> Layout:
    """Make a layout whose blocks are drawn uniformly at random.

    Args:
        shape: The shape of the matrix, in elements. One number means a square.
        density: The share of the blocks to store, rounded to a whole number of blocks. Only a
            density of 0 gives none.
        block: The shape of a block, in elements. One number means a square.
        seed: A seed, or anything else that `numpy.random.default_rng` takes.

    Returns:
        A new `Layout`.

    Examples:
        >>> tm.layouts.random((256, 128), 0.25, seed=0)
        Layout(shape=(256, 128), block=(32, 32), nblocks=8, density=0.25)
    """
    grid = _grid(shape, block)
    count = _blocks.count_at_density(density, grid)
    drawn = np.random.default_rng(seed).choice(grid[0] * grid[1], count, False, shuffle=False)
    return Layout._from_positions(np.sort(drawn), as_block(block), as_shape(shape))


def banded(shape: PairLike, width: int, *, block: PairLike = 32, seed: Any = None) -> Layout:
    """Make a layout with a band of blocks along the diagonal.

    Args:
        shape: The shape of the matrix, in elements. One number means a square.
        width: The number of blocks on each side of the diagonal. With 0, only that is stored.
        block: The shape of a block, in elements. One number means a square.
        seed: Ignored, since the pattern is fixed.

    Returns:
        A new `Layout`.

    Examples:
        >>> print(tm.layouts.banded(128, 1).mask.astype(int))
        [[1 1 0 0]
         [1 1 1 0]
         [0 1 1 1]
         [0 0 1 1]]
    """
    grid = _grid(shape, block)
    width = min(checked_count(width, "width", 0), max(grid))
    rows = np.arange(min(grid[0], grid[1] + width))  # the later ones lie below the band
    starts, stops = np.maximum(rows - width, 0), np.minimum(rows + width + 1, grid[1])
    return Layout.from_blocks(*ranges(starts, stops), block, shape)


def block_diagonal(
    shape: PairLike, groups: int, *, block: PairLike = 32, seed: Any = None
) -> Layout:
    """Make a layout with full rectangles of blocks along the diagonal.

    Args:
        shape: The shape of the matrix, in elements. One number means a square.
        groups: The number of rectangles. They are as equal in size as the blocks allow.
        block: The shape of a block, in elements. One number means a square.
        seed: Ignored, since the pattern is fixed.

    Returns:
        A new `Layout`.

    Examples:
        >>> print(tm.layouts.block_diagonal((64, 128), 2).mask.astype(int))
        [[1 1 0 0]
         [0 0 1 1]]
    """
    height, width = _grid(shape, block)
    groups = checked_count(groups, "groups", 1, min(height, width))
    group = np.arange(height) * groups // height
    first_cols = -(-np.arange(groups + 1) * width // groups)  # rounded as the rows are
    return Layout.from_blocks(*ranges(first_cols[group], first_cols[group + 1]), block, shape)


def barabasi_albert(shape: PairLike, m: int, *, block: PairLike = 32, seed: Any = None) -> Layout:
    """Make a layout from a scale-free graph, in which the first block rows and columns are hubs.

    The graph grows from a star of `m + 1` nodes. Each further node links to `m` older ones, drawn
    in proportion to the links that they have.

    The layout is the graph's symmetric adjacency matrix, with the diagonal, and has one node for
    each block row. If the grid of blocks is not square, there is one node for each block of its
    longer side, and neighbouring nodes are merged along the shorter.

    Args:
        shape: The shape of the matrix, in elements. One number means a square.
        m: The number of links that each new node makes, from 1 to one less than there are nodes.
        block: The shape of a block, in elements. One number means a square.
        seed: A seed, or anything else that `numpy.random.default_rng` takes.

    Returns:
        A new `Layout`.

    Examples:
        >>> layout = tm.layouts.barabasi_albert(512, 2, seed=0)
        >>> layout.nblocks, np.array_equal(layout.mask, layout.mask.T)
        (72, True)
    """
    nodes = _node_count(shape, block)
    m = checked_count(m, "m", 1, nodes - 1)
    rng = np.random.default_rng(seed)
    edges = [(0, leaf) for leaf in range(1, m + 1)]
    for node in range(m + 1, nodes):
        chosen: set[int] = set()
        while len(chosen) < m:
            # A uniform draw among the ends of all edges is one in proportion to degree.
            ends = rng.integers(2 * len(edges), size=m - len(chosen)).tolist()
            chosen.update(edges[end // 2][end % 2] for end in ends)
        edges.extend((older, node) for older in sorted(chosen))
    return _from_graph(edges, shape, block)


def watts_strogatz(
    shape: PairLike, k: int, p: float, *, block: PairLike = 32, seed: Any = None
) -> Layout:
    """Make a layout from a small-world graph: a ring of near neighbours, with some random links.

    The graph becomes a layout as in `barabasi_albert`.

    Args:
        shape: The shape of the matrix, in elements. One number means a square.
        k: The number of neighbours that each node starts with: the `k // 2` nearest on each side.
        p: The probability with which each link then moves its far end to a random node.
        block: The shape of a block, in elements. One number means a square.
        seed: A seed, or anything else that `numpy.random.default_rng` takes.

    Returns:
        A new `Layout`.

    Examples:
        >>> tm.layouts.watts_strogatz(512, 4, 0.1, seed=0)
        Layout(shape=(512, 512), block=(32, 32), nblocks=80, density=0.312)
    """
    nodes = _node_count(shape, block)
    k = checked_count(k, "k", 0, nodes)
    if not 0 <= p <= 1:
        raise ValueError(f"p must lie between 0 and 1, not {p}")
    rng = np.random.default_rng(seed)
    ring = [(node, (node + hop) % nodes) for hop in range(1, k // 2 + 1) for node in range(nodes)]
    linked = [{node} for node in range(nodes)]
    for near, far in ring:
        linked[near].add(far)
        linked[far].add(near)
    for edge in np.flatnonzero(rng.random(len(ring)) < p):
        near, far = ring[edge]
        if len(linked[near]) == nodes or far not in linked[near]:
            continue
        new = near
        while new in linked[near]:
            new = int(rng.integers(nodes))
        linked[near] ^= {far, new}
        linked[far].remove(near)
        linked[new].add(near)
    return _from_graph([(a, b) for a in range(nodes) for b in linked[a] if a < b], shape, block)
