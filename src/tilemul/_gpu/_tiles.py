"""The tiles that a dense product may use, and the rule that ranks them."""

from __future__ import annotations

from typing import NamedTuple

from tilemul._gpu._device import Chip, ceil_div, power_of_two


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
    describable: bool  # both operands are aligned matrices, as tensor descriptors need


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
_PROGRAM_NS = 500  # to fill the pipeline and to write the tile
_LAUNCH_NS = 2500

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
        tile = tile._replace(depth=power_of_two(shape.k, 16, tile.depth))
        programs = shape.batch * ceil_div(shape.m, tile.rows) * ceil_div(shape.n, tile.cols)
        gemms += _with_splits(tile, programs, shape, chip.multiprocessors)
    gemms.sort(key=lambda tile: _estimate_ns(tile, shape, chip))
    thin = shape.m == 1 or shape.m * shape.n < 64 or shape.k < 4
    return tuple(reductions + gemms if thin else gemms + reductions[:1])


def _reductions(shape: Shape, chip: Chip) -> list[Tile]:
    outputs = shape.batch * shape.m * shape.n
    tiles = []
    for elements in (4096, 1024):
        if shape.along_k:
            depth = power_of_two(shape.k, 1, max(512, elements // power_of_two(outputs, 1, 8)))
        else:
            depth = power_of_two(shape.k, 1, elements // power_of_two(outputs, 1, 64))
        rows = power_of_two(outputs, 1, min(1024, elements // depth))
        tile = Tile("reduce", rows, 1, depth, 4, 1)
        # Memory stays busy only with several programs on each multiprocessor.
        tiles += _with_splits(tile, ceil_div(outputs, rows), shape, 4 * chip.multiprocessors)[::-1]
    return list(dict.fromkeys(tiles))


def _with_splits(tile: Tile, programs: int, shape: Shape, wanted: int) -> list[Tile]:
    """The tile whole, and with K split so as to come near `wanted` programs."""
    steps = ceil_div(shape.k, tile.depth)
    most = min(steps // 4, MOST_PARTIAL_ELEMENTS // (shape.batch * shape.m * shape.n))
    counts = {1, *(max(1, min(most, share // programs)) for share in (wanted // 2, wanted))}
    return [tile._replace(splits=count) for count in sorted(counts)]


def _estimate_ns(tile: Tile, shape: Shape, chip: Chip) -> float:
    programs = shape.batch * ceil_div(shape.m, tile.rows) * ceil_div(shape.n, tile.cols)
    depth = ceil_div(ceil_div(shape.k, tile.depth), tile.splits) * tile.depth
    # Hopper's widest tensor-core instruction needs 64 rows.
    rate = _FLOPS_PER_NS[shape.mode] * (1.0 if tile.rows >= 64 else 0.6)
    arithmetic = 2 * tile.rows * tile.cols * depth / rate
    loads = (tile.rows + tile.cols) * depth * shape.itemsize / _L2_BYTES_PER_NS
    stores = tile.rows * tile.cols * shape.itemsize / _L2_BYTES_PER_NS
    program = max(arithmetic, loads) + stores + _PROGRAM_NS
    if tile.kernel == "gemm-tma":
        # No address arithmetic in the loop, but descriptors to build at each launch.
        program *= 0.9
    time = ceil_div(programs * tile.splits, chip.multiprocessors) * program
    if tile.kernel == "gemm-tma":
        time += _LAUNCH_NS
    if tile.splits > 1:
        partial_bytes = 8 * tile.splits * shape.batch * shape.m * shape.n
        time += _LAUNCH_NS + partial_bytes / (_L2_BYTES_PER_NS * chip.multiprocessors)
    return time
