"""Plans and launches attention and its gradients."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilemul import _native
from tilemul._ops._calls import Runner
from tilemul.torch._backends._interface import AttentionOptions
from tilemul.torch._backends.triton import _attention_kernels, _device
from tilemul.torch._backends.triton._chips import Chip, ceil_div, power_of_two, shrinking
from tilemul.torch._backends.triton._device import Launch
from tilemul.torch._backends.triton._indexing import Indexer, TensorMeta, axis_indexers, index_type

MOST_FEATURES = 256
_LEAST_FACTOR = 2.0**-100  # not 0, so that a hidden score times it stays -inf


class Visibility(NamedTuple):
    """A kernel argument: which tokens of the other side each of a program's own side sees.

    It is flat, since Triton 3.6 loses the members of an inner tuple that holds a 1.
    """

    owns: int
    others: int
    least: int  # the band of visible tokens, in the other token's position minus one's own
    most: int
    batch_stride: int  # of the key mask
    key_stride: int
    own_block: int
    other_block: int
    head_stride: int  # of the layouts
    own_stride: int
    other_stride: int
    lists: int  # how many layouts there are

    def transposed(self) -> Visibility:
        return self._replace(
            owns=self.others,
            others=self.owns,
            least=-self.most,
            most=-self.least,
            own_block=self.other_block,
            other_block=self.own_block,
            own_stride=self.other_stride,
            other_stride=self.own_stride,
        )


class _Tile(NamedTuple):
    rows: int
    cols: int
    warps: int
    # A thread's limit, which leaves room for another program. The second pass alone needs more.
    registers: int | None = None


# The fastest on an H100, by the mode and the features. For the forward pass, the queries' gradient
# and the keys'.
_TILES = {
    ("half", 64): (_Tile(64, 64, 4, 128), _Tile(64, 64, 4, 168), _Tile(64, 64, 4)),
    ("half", 128): (_Tile(64, 64, 4), _Tile(128, 64, 8), _Tile(64, 32, 4)),
    ("half", 256): (_Tile(128, 64, 8), _Tile(128, 32, 8), _Tile(64, 64, 8)),
    ("tf32", 64): (_Tile(128, 32, 8),) * 3,
    ("tf32", 128): (_Tile(128, 32, 8),) * 3,
    ("tf32", 256): (_Tile(32, 32, 4), _Tile(32, 16, 4), _Tile(32, 16, 4)),
    ("ieee", 64): (_Tile(32, 32, 4),) * 3,
    ("ieee", 128): (_Tile(32, 32, 4),) * 3,
    ("ieee", 256): (_Tile(16, 32, 4), _Tile(16, 32, 4), _Tile(32, 16, 4)),
}
FORWARD, OF_QUERIES, OF_KEYS = range(3)


def _fitted(chip: Chip, mode: str, features: int, owns: int, kind: int) -> tuple[_Tile, int]:
    """The tile for one of the three kernels, and as many stages as shared memory holds."""
    tile = _TILES[mode, max(features, 64)][kind]
    rows, cols = power_of_two(owns, 16, tile.rows), tile.cols
    if chip.capability != 90 and kind != FORWARD:  # other chips need more room for the operands
        cols = max(16, cols // 2)
    tokens = chip.shared_bytes // (features * (2 if mode == "half" else 4))

    def stages(programs: int) -> int:
        return (tokens // programs - (1 if kind == FORWARD else 2) * rows) // (2 * cols)

    while stages(1) < 2 and max(rows, cols) > 16:
        rows, cols = (rows // 2, cols) if rows > cols else (rows, cols // 2)
    warps = max(4, tile.warps * rows // tile.rows)
    # Two programs of four warps hide each other's waits better than a third stage does.
    most = 3 if mode == "half" and stages(8 // warps) >= 3 else 2
    return tile._replace(rows=rows, cols=cols, warps=warps), max(1, min(stages(1), most))


def _indexers(**named: TensorMeta) -> dict[str, tuple[Indexer, ...]]:
    """As a kernel's arguments."""
    return {f"{name}_indexers": axis_indexers(x, 0, 1, 2, 3, scalar=2) for name, x in named.items()}


class _Attention:
    """What both passes know. Its operands are q, k, v, any key mask, and any block mask."""

    def __init__(
        self, options: AttentionOptions, operands: Sequence[Tensor], *others: Tensor
    ) -> None:
        q, k, v = operands[:3]
        key_mask, blocks = options.masks(operands)
        mask_shape = None if key_mask is None else key_mask.shape
        _native.check_attention(q.shape, k.shape, v.shape, mask_shape, options.scale)
        _device.check(q)
        self.features = max(q.shape[3], v.shape[3])
        if self.features > MOST_FEATURES:
            raise NotImplementedError(
                f"on a GPU, attention takes up to {MOST_FEATURES} features, not {self.features}"
            )
        queries, keys = q.shape[2], k.shape[2]
        behind = min(options.window or math.inf, queries + keys) - 1
        shift, ahead = keys - queries, 0 if options.causal else behind
        fields = (
            *(queries, keys, int(shift - behind), int(shift + ahead)),
            *((0, 0) if key_mask is None else key_mask.stride()),
            *(options.block or (1, 1)),
            *((0, 0, 0) if blocks is None else blocks.expand(q.shape[1], -1, -1).stride()),
            1 if blocks is None else blocks.shape[:-2].numel(),
        )
        self.visibility = Visibility._make(fields)
        self.scale = max(q.shape[3], 1) ** -0.5 if options.scale is None else options.scale
        self.factor = max(abs(self.scale) * math.log2(math.e), _LEAST_FACTOR)
        self.device, self.has_layouts = q.device, blocks is not None
        self.heads_per_kv = q.shape[1] // max(k.shape[1], 1)
        self.mode = _device.dot_mode(q.dtype, q.dtype)
        hides = options.causal or options.window or len(operands) > 3
        reaches = [TensorMeta.of(x).reach for x in (*operands, *others)]
        most_tiles = ceil_div(queries, 16) * ceil_div(keys, 16)
        lists = 3 * self.visibility.lists * most_tiles if self.has_layouts else 0
        tokens = 2 * (queries + keys) + max(options.block or (1, 1))
        self.shared = {
            "DEPTH": power_of_two(q.shape[3], 16, MOST_FEATURES),
            "WIDTH": power_of_two(v.shape[3], 16, MOST_FEATURES),
            "HEADS_PER_KV": self.heads_per_kv,
            "NEGATES": self.scale < 0,
            "PASSES": 2 if hides else 1,
            "MODE": self.mode,
            "INDEX": index_type(*reaches, lists, tokens, q.shape[:3].numel() * max(v.shape[3], 2)),
        }

    def runner(
        self, kernel: Any, visibility: Visibility, stacks: int, owns: int, kind: int, **own: Any
    ) -> Callable[..., None]:
        """It takes a tuple of the kernel's arguments up to `blocks`, and those after `lists`."""
        features = power_of_two(self.features, 16, MOST_FEATURES)
        # A tile that is taller than a layout's blocks skips less.
        tallest = min(owns, max(visibility.own_block, 64)) if self.has_layouts else owns
        chip = _device.chip_of(self.device)
        tile, stages = _fitted(chip, self.mode, features, tallest, kind)

        def plan(shrunk: tuple[int, int]) -> Callable[..., None]:
            rows, stages = shrunk
            fixed = own | self.shared | {"visibility": visibility, "ROWS": rows, "COLS": tile.cols}
            fixed |= {"num_warps": tile.warps, "num_stages": stages, "maxnreg": tile.registers}
            launch = Launch(kernel, stacks * ceil_div(owns, rows), self.device, **fixed)
            listed = self._lister(visibility, rows, tile.cols)
            return lambda first, *others: launch(*first, listed(first[-1]), *others)

        return _device.first_that_launches(plan, shrinking(tile.rows, stages))

    def _lister(self, visibility: Visibility, rows: int, cols: int) -> Callable[[Any], Any]:
        """A function that lists the tiles that meet stored blocks. It runs in each call."""
        if not self.has_layouts:
            return lambda _: None
        own_tiles, other_tiles = ceil_div(visibility.owns, rows), ceil_div(visibility.others, cols)
        shape = visibility.lists * own_tiles, 2 * other_tiles + 1
        if shape[1] >= 2**31:
            raise ValueError(f"{visibility.others} tokens are too many for a layout on a GPU")
        list_tiles = Launch(
            _attention_kernels.list_tiles,
            shape[0],
            self.device,
            visibility=visibility,
            ROWS=rows,
            COLS=cols,
            SPAN=power_of_two(ceil_div(cols - 1, visibility.other_block) + 1, 1, cols),
            INDEX=self.shared["INDEX"],
        )

        def listed(blocks: Tensor) -> Tensor:
            list_tiles(blocks, lists := blocks.new_empty(shape, dtype=torch.int32))
            return lists

        return listed


@_device.for_each_precision
def forward(
    out: None, *operands: Tensor, options: AttentionOptions, keeps_statistics: bool
) -> Runner:
    attention, (q, k, v) = _Attention(options, operands), map(TensorMeta.of, operands[:3])
    shape = *q.shape[:3], v.shape[3]
    # Few queries would leave a tile empty, and load each key once for every head.
    packed = attention.heads_per_kv if q.shape[2] < 64 and not attention.has_layouts else 1
    launch = attention.runner(
        _attention_kernels.forward,
        attention.visibility,
        q.shape[0] * q.shape[1] // max(packed, 1),
        q.shape[2] * packed,
        FORWARD,
        PACKED=packed,
        **_indexers(q=q, k=k, v=v, out=TensorMeta.dense(shape, q.dtype)),
    )

    def run(_: None, alpha: Any, beta: Any, *operands: Tensor) -> Any:
        result, (key_mask, blocks) = operands[0].new_empty(shape), options.masks(operands)
        statistics = None
        if keeps_statistics:
            statistics = result.new_empty((*q.shape[:3], 2), dtype=torch.float32)
        launch((*operands[:3], key_mask, blocks), result, statistics, attention.factor)
        return (result, statistics) if keeps_statistics else result

    return run


@_device.for_each_precision
def backward(out: None, *tensors: Tensor, options: AttentionOptions) -> Runner:
    upstream, operands = tensors[0], tensors[3:]
    attention = _Attention(options, operands, upstream)
    q, k, v, u = map(TensorMeta.of, (*operands[:3], upstream))
    d_q, d_k, d_v = (TensorMeta.dense(x.shape, x.dtype) for x in (q, k, v))

    def of_side(visibility: Visibility, kind: int, *tensors: TensorMeta) -> Any:
        names = "own_a", "own_b", "other_a", "other_b", "d_a", "d_b"
        given = _indexers(**dict(zip(names, tensors, strict=True)))
        stacks = tensors[0].shape[0] * tensors[0].shape[1]
        kernel = _attention_kernels.backward
        return attention.runner(kernel, visibility, stacks, visibility.owns, kind, **given)

    by_queries = of_side(attention.visibility, OF_QUERIES, q, u, k, v, d_q, d_q)
    by_keys = of_side(attention.visibility.transposed(), OF_KEYS, k, v, q, u, d_k, d_v)
    factors = attention.factor, float(attention.scale)

    def run(_: None, alpha: Any, beta: Any, upstream: Tensor, *tensors: Tensor) -> Any:
        sums, operands = tensors[:2], tensors[2:]  # the former are the statistics and the deltas
        (q, k, v), (key_mask, blocks) = operands[:3], options.masks(operands)
        d_q, d_k, d_v = (x.new_empty(x.shape) for x in (q, k, v))
        by_queries((q, upstream, k, v, key_mask, blocks), *sums, d_q, None, *factors)
        by_keys((k, v, q, upstream, key_mask, blocks), *sums, d_k, d_v, *factors)
        return d_q, d_k, d_v

    return run
