"""The tiles that a dense product may use, and the rule that ranks them."""

from __future__ import annotations

from typing import NamedTuple

from tilemul.torch._triton._device import Chip, ceil_div, power_of_two


class Tile(NamedTuple):
    kernel: str  # "gemm", "gemm-tma" (loads by tensor descriptor) or "reduce"
    rows: int
    cols: int
    depth: int
    warps: int
    stages: int
    splits: int = 1

    def __str__(self) -> str:
        return (
            f"{self.kernel} {self.rows}x{self.cols}x{self.depth}, {self.warps} warps, "
            f"{self.stages} stages, K in {self.splits}"
        )


class Shape(NamedTuple):
    """All that the ranking knows of a product. M is the shorter side of the result."""

    batch: int
    m: int
    n: int
    k: int
    itemsize: int
    mode: str  # see `dot_mode`; "sum" for one operand
    along_k: bool  # the larger operand's unit stride lies on K
    vectors: bool  # all three tensors can be moved several elements at a time
    describable: bool  # both operands are aligned matrices, as tensor descriptors need

    @property
    def outputs(self) -> int:
        return self.batch * self.m * self.n


# Depths are for two-byte elements. Short tiles wait on memory, so they take deep steps.
GEMM_TILES = (
    Tile("gemm", 16, 64, 128, 4, 4),
    Tile("gemm", 16, 128, 64, 4, 4),
    Tile("gemm", 32, 64, 128, 4, 4),
    Tile("gemm", 32, 128, 64, 4, 4),
    Tile("gemm", 64, 64, 64, 4, 5),
    Tile("gemm", 64, 128, 64, 4, 4),
    Tile("gemm", 128, 128, 64, 8, 3),
    Tile("gemm", 128, 256, 64, 8, 4),
    Tile("gemm-tma", 128, 128, 64, 4, 3),
    Tile("gemm-tma", 128, 256, 64, 8, 4),
)

# Rough rates of one multiprocessor, from the H100's data sheet. Only their ratios matter.
_FLOPS_PER_NS = {"half": 6000, "tf32": 2500, "ieee": 350}
_L2_BYTES_PER_NS = 60
_LOAD_NS = 500  # from asking for data to having it
_LAUNCH_NS = 2500
_REGISTERS = 65536  # of one multiprocessor
_OTHER_REGISTERS = 56  # what a thread holds beside its accumulators, by the compiler's reports

MOST_PARTIAL_ELEMENTS = 2**22  # 16 MiB of scratch


def family(chip: Chip, itemsize: int, mode: str) -> list[Tile]:
    """The GEMM tiles, fitted to an element size and to the chip's shared memory."""
    tiles = []
    for tile in GEMM_TILES:
        if tile.kernel == "gemm-tma" and (chip.capability < 90 or itemsize > 2):
            continue
        # Without tensor cores, the operands' fragments crowd a large tile out of the registers.
        if itemsize > 2 and tile.rows * tile.cols > 128 * (64 if mode == "ieee" else 128):
            continue
        depth = tile.depth * 2 // itemsize
        if mode == "ieee":
            depth = max(16, depth // 2)
        stage_bytes = (tile.rows + tile.cols) * depth * itemsize
        stages = min(tile.stages, chip.shared_bytes // stage_bytes)
        if stages >= 2:
            tiles.append(tile._replace(depth=depth, stages=stages))
    return tiles


def candidates(shape: Shape, chip: Chip) -> tuple[Tile, ...]:
    """Every way to run a product, the most promising first."""
    reductions = _reductions(shape, chip)
    if shape.mode == "sum":
        return tuple(reductions)
    gemms = []
    for tile in family(chip, shape.itemsize, shape.mode):
        if tile.kernel == "gemm-tma" and not shape.describable:
            continue
        if shape.k <= 2 * tile.depth:  # idle stages would only keep other programs off the chip
            tile = tile._replace(depth=power_of_two(shape.k, 16, tile.depth), stages=2)
        gemms += _with_splits(tile, shape, chip.multiprocessors)
    gemms.sort(key=lambda tile: _estimate_ns(tile, shape, chip))
    thin = shape.m == 1 or shape.m * shape.n < 64 or shape.k < 4
    return tuple(reductions + gemms if thin else gemms + reductions[:1])


def _reductions(shape: Shape, chip: Chip) -> list[Tile]:
    tiles = []
    # The loop has one step in flight, so few outputs need deep steps or a split.
    for elements, rows_wanted, warps in ((4096, 64, 4), (8192, 32, 8), (1024, 64, 4)):
        if shape.along_k:
            depth = max(512, elements // power_of_two(shape.outputs, 1, rows_wanted // 8))
        else:
            depth = elements // power_of_two(shape.outputs, 1, rows_wanted)
        depth = power_of_two(shape.k, 1, depth)
        rows = power_of_two(shape.outputs, 1, min(1024, elements // depth))
        tile = Tile("reduce", rows, 1, depth, warps, 1)
        # Memory stays busy only with several programs on each multiprocessor.
        tiles += _with_splits(tile, shape, 4 * chip.multiprocessors)
    return sorted(dict.fromkeys(tiles), key=lambda tile: _estimate_ns(tile, shape, chip))


def programs(tile: Tile, shape: Shape) -> int:
    if tile.kernel == "reduce":
        return ceil_div(shape.outputs, tile.rows) * tile.splits
    return shape.batch * ceil_div(shape.m, tile.rows) * ceil_div(shape.n, tile.cols) * tile.splits


def steps(tile: Tile, shape: Shape) -> int:
    """How often a program goes round its loop."""
    return ceil_div(ceil_div(shape.k, tile.depth), tile.splits)


def _with_splits(tile: Tile, shape: Shape, wanted: int) -> list[Tile]:
    """The tile whole, and with K split so as to come near `wanted` programs."""
    most = min(steps(tile, shape) // 4, MOST_PARTIAL_ELEMENTS // shape.outputs)
    counts = {min(most, share // programs(tile, shape)) for share in (wanted // 2, wanted)}
    return [tile._replace(splits=count) for count in sorted(counts | {1}) if count]


def _estimate_ns(tile: Tile, shape: Shape, chip: Chip) -> float:
    """A program is busy, and it waits; those that share a multiprocessor overlap in both."""
    count = steps(tile, shape)
    if tile.kernel == "reduce":
        accumulators = tile.rows * tile.depth
        step_bytes, arithmetic = accumulators * shape.itemsize, 0.0
        waiting = (count + 1) * _LOAD_NS
    else:
        accumulators = tile.rows * tile.cols
        step_bytes = (tile.rows + tile.cols) * tile.depth * shape.itemsize
        # Hopper's widest tensor-core instruction needs 64 rows.
        rate = _FLOPS_PER_NS[shape.mode] * (1.0 if tile.rows >= 64 else 0.6)
        arithmetic = 2 * accumulators * tile.depth / rate
        waiting = 2 * _LOAD_NS  # to fill the pipeline and to write the tile
    registers = accumulators + 32 * tile.warps * _OTHER_REGISTERS
    queue = ceil_div(programs(tile, shape), chip.multiprocessors)
    together = min(queue, _REGISTERS // registers, chip.shared_bytes // (tile.stages * step_bytes))
    loop = count * max(arithmetic, step_bytes / _L2_BYTES_PER_NS)
    stores = tile.rows * tile.cols * shape.itemsize / _L2_BYTES_PER_NS
    busy = max(loop, stores) if together > 1 else loop + stores
    if not shape.vectors and accumulators > 64 * 32 * tile.warps:
        busy *= 2  # beside an address for each element, so many accumulators spill
    extra = 0.0
    if tile.kernel == "gemm-tma":
        # No address arithmetic in the loop, but descriptors to build at each launch.
        busy, extra = 0.9 * busy, _LAUNCH_NS
    if tile.splits > 1:
        partial_bytes = 8 * tile.splits * shape.outputs
        extra += _LAUNCH_NS + partial_bytes / (_L2_BYTES_PER_NS * chip.multiprocessors)
    return queue * busy + ceil_div(queue, max(1, together)) * waiting + extra
