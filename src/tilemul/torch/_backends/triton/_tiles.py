"""The tiles that a dense product may use, and the rule that ranks them."""

from __future__ import annotations

from typing import NamedTuple

from tilemul.torch._backends.triton._chips import Chip, ceil_div, power_of_two


class Tile(NamedTuple):
    # "reduce", "gemm", or a gemm that is "-tma" (loads by tensor descriptor), "-persistent" (that
    # too, with one program on each multiprocessor) or "-skewed" (aligns the result's rows).
    kernel: str
    rows: int
    cols: int
    depth: int
    warps: int
    stages: int
    splits: int = 1

    @property
    def uses_tma(self) -> bool:
        """Whether it loads by the Tensor Memory Accelerator."""
        return self.kernel in ("gemm-tma", "gemm-persistent")

    def __str__(self) -> str:
        return (
            f"{self.kernel} {self.rows}x{self.cols}x{self.depth}, {self.warps} warps, "
            f"{self.stages} stages, K in {self.splits}"
        )


class Shape(NamedTuple):
    """All that the ranking knows of a product. M is usually the shorter side of the result."""

    batch: int
    m: int
    n: int
    k: int
    itemsize: int
    mode: str  # see `dot_mode`; "sum" for one operand
    along_k: bool = False  # the larger operand's unit stride lies on K
    loads_vectors: bool = True  # both operands can be moved several elements at a time
    stores_vectors: bool = True
    suits_tma: bool = False  # both operands are stacks of aligned matrices
    skew: int = 0  # the elements in a vector of the result, if skewed tiles can align its rows
    quantized: bool = False  # the left operand is int8, with scales
    ragged: str = ""  # "m" or "k", in a grouped GEMM: the side that the groups, its batch, divide
    result_itemsize: int = 4

    @property
    def outputs(self) -> int:
        return self.batch * self.m * self.n


# Depths are for two-byte elements. Small tiles wait on memory, so they take many deep steps ahead.
GEMM_TILES = (
    Tile("gemm", 16, 64, 128, 4, 4),
    Tile("gemm", 16, 128, 64, 4, 4),
    Tile("gemm", 32, 128, 64, 4, 4),
    Tile("gemm", 64, 16, 128, 4, 8),
    Tile("gemm", 64, 32, 128, 4, 8),
    Tile("gemm", 64, 64, 128, 4, 6),
    Tile("gemm", 64, 128, 64, 4, 4),
    Tile("gemm", 128, 64, 64, 4, 4),
    Tile("gemm", 128, 128, 64, 8, 3),
    # So that a result of little more than a tile for each multiprocessor needs no second round.
    Tile("gemm", 128, 144, 64, 8, 4),
    Tile("gemm", 128, 192, 64, 8, 4),
    Tile("gemm", 128, 256, 64, 8, 4),
    Tile("gemm-skewed", 128, 128, 64, 8, 3),
    Tile("gemm-skewed", 128, 256, 64, 8, 4),
    Tile("gemm-tma", 64, 32, 128, 4, 8),
    Tile("gemm-tma", 64, 64, 128, 4, 6),
    Tile("gemm-tma", 64, 128, 128, 4, 4),
    Tile("gemm-tma", 128, 128, 64, 8, 6),
    Tile("gemm-tma", 128, 192, 64, 8, 5),
    Tile("gemm-tma", 128, 256, 64, 8, 4),
    Tile("gemm-persistent", 128, 128, 64, 4, 5),
    Tile("gemm-persistent", 128, 256, 64, 8, 3),
)
# Only the left operand goes from registers to the tensor cores, so int8 weights stand there.
QUANTIZED_TILES = (
    Tile("gemm", 64, 16, 128, 4, 4),
    Tile("gemm", 64, 32, 128, 4, 4),
    Tile("gemm", 64, 64, 64, 4, 4),
    Tile("gemm", 64, 256, 64, 4, 3),
    Tile("gemm", 128, 16, 128, 8, 3),
    Tile("gemm", 128, 64, 64, 8, 4),
    Tile("gemm", 128, 128, 64, 8, 3),
    Tile("gemm", 128, 256, 64, 8, 3),
)
MOST_ROWS = max(tile.rows for tile in GEMM_TILES)
LEAST_SKEWED_SIDE = 512  # wider than any tile, and tall enough to fill eight

# Of one multiprocessor. They are fitted to rank the tiles of an H100, as docs/gpu.md describes,
# and not to predict times.
_FLOPS_PER_NS = {"half": 11700, "tf32": 2100, "ieee": 120}
_SHORT_TILES = 0.7  # of that rate, below the 64 rows of Hopper's widest instruction
_DEQUANTIZED_PER_NS = 15
_LOADED_BYTES_PER_NS = 81
_TMA_BYTES_PER_NS = 182
_STORED_BYTES_PER_NS = 190
_SCALAR_LOADS, _SCALAR_STORES = 12, 3.75  # how much longer than whole vectors they take
_LOAD_NS = 990  # from asking for data to having it
_STEP_NS, _TMA_STEP_NS = 53, 152  # of waiting at a step's barriers
_TILE_NS, _PERSISTENT_TILE_NS = 390, 220  # between one tile and the next
# Of the whole chip, and with the host's extra work.
_DESCRIPTORS_NS = 960
_SECOND_LAUNCH_NS = 3560
_PARTIAL_BYTES_PER_NS = 2200
_REGISTERS = 65536  # of one multiprocessor
_OTHER_REGISTERS = 56  # what a thread holds beside its accumulators, by the compiler's reports

MOST_PARTIAL_ELEMENTS = 2**22  # 16 MiB of scratch


def suitable(chip: Chip, shape: Shape) -> list[Tile]:
    """The GEMM tiles that suit a product, fitted to its elements and the chip's shared memory."""
    tiles = []
    for tile in QUANTIZED_TILES if shape.quantized else GEMM_TILES:
        depth = tile.depth * 2 // shape.itemsize
        if shape.mode == "ieee":
            depth = max(16, depth // 2)
        # The persistent kernel has given up a stage already, to make room for its result.
        least = tile.stages if tile.kernel == "gemm-persistent" else 2
        if _suits(tile, shape, chip):
            staged = [tile._replace(depth=depth, stages=n) for n in range(least, tile.stages + 1)]
            tiles += [x for x in staged if _shared_bytes(x, shape, chip) < chip.shared_bytes][-1:]
    return tiles


def _step_bytes(tile: Tile, shape: Shape) -> int:
    """What one step loads of the operands."""
    if tile.kernel == "reduce":
        return tile.rows * tile.depth * shape.itemsize
    left_itemsize = 1 if shape.quantized else shape.itemsize
    return (tile.rows * left_itemsize + tile.cols * shape.itemsize) * tile.depth


def _shared_bytes(tile: Tile, shape: Shape, chip: Chip) -> int:
    """About what Triton gives a GEMM. The tests compile the rule's choices to check it."""
    total = (tile.stages - 1) * _step_bytes(tile, shape)  # the steps that are loaded ahead
    # The step that is being multiplied has moved to registers, unless it is read in place or
    # has been converted.
    if chip.multiplies_in_shared_memory or shape.mode != "half" or shape.quantized:
        total += (tile.rows + tile.cols) * tile.depth * (2 if shape.mode == "half" else 4)
    # A result is rearranged there to be stored. Other kernels reuse the operands' room for that.
    if tile.kernel == "gemm-persistent":
        total += tile.rows * tile.cols * shape.result_itemsize
    return total


def _suits(tile: Tile, shape: Shape, chip: Chip) -> bool:
    is_skewed, is_two_tiles = tile.kernel == "gemm-skewed", tile.cols.bit_count() > 1
    if tile.uses_tma and not (shape.suits_tma and chip.capability >= 90 and shape.itemsize == 2):
        return False
    if (is_skewed and not shape.skew) or (tile.uses_tma and shape.ragged == "k"):
        return False
    if shape.ragged and (is_two_tiles or tile.kernel == "gemm-persistent"):
        return False
    # Beside an address for each element, or operands that pass through the registers, the
    # accumulators of a large tile would spill.
    has_vectors = shape.loads_vectors and (shape.stores_vectors or is_skewed)
    widest = 64 if shape.mode == "ieee" else 256 if has_vectors and shape.itemsize == 2 else 128
    return tile.rows * tile.cols <= 128 * widest and (has_vectors or not tile.uses_tma)


def candidates(shape: Shape, chip: Chip) -> tuple[Tile, ...]:
    """Every way to run a product, the most promising first."""
    reductions = [] if shape.quantized or shape.ragged else _reductions(shape, chip)
    if shape.mode == "sum":
        return tuple(reductions)
    gemms = []
    for tile in suitable(chip, shape):
        if shape.k <= 2 * tile.depth:
            tile = tile._replace(depth=power_of_two(shape.k, 16, tile.depth))
            if tile.kernel != "gemm-persistent":  # idle stages would only keep others off the chip
                tile = tile._replace(stages=2)
        is_whole = shape.ragged or tile.kernel in ("gemm-persistent", "gemm-skewed")
        gemms += [tile] if is_whole else _with_splits(tile, shape, chip.multiprocessors)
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


def _count(tile: Tile, shape: Shape) -> int:
    """How many tiles the kernel computes."""
    if tile.kernel == "reduce":
        return ceil_div(shape.outputs, tile.rows) * tile.splits
    rows, cols = ceil_div(shape.m, tile.rows), ceil_div(shape.n, tile.cols)
    if tile.kernel == "gemm-skewed":
        rows = ceil_div(rows, shape.skew) * shape.skew
        cols = ceil_div(shape.n + shape.skew - 1, tile.cols)
    if shape.ragged == "m":
        return min(shape.m, (shape.m + shape.batch * (tile.rows - 1)) // tile.rows) * cols
    return shape.batch * rows * cols * tile.splits


def programs(tile: Tile, shape: Shape, chip: Chip) -> int:
    count = _count(tile, shape)
    return min(count, chip.multiprocessors) if tile.kernel == "gemm-persistent" else count


def steps(tile: Tile, shape: Shape) -> int:
    """How often a program goes round its loop."""
    return ceil_div(ceil_div(shape.k, tile.depth), tile.splits)


def _with_splits(tile: Tile, shape: Shape, wanted: int) -> list[Tile]:
    """The tile whole, and with K split so as to come near `wanted` programs."""
    most = min(steps(tile, shape) // 4, MOST_PARTIAL_ELEMENTS // shape.outputs)
    counts = {min(most, share // _count(tile, shape)) for share in (wanted // 2, wanted)}
    return [tile._replace(splits=count) for count in sorted(counts | {1}) if count]


class Pace(NamedTuple):
    """A program's times, and how many run `together` on a multiprocessor, overlapping them."""

    step_ns: float  # for which a step keeps the multiprocessor busy
    latency_ns: float  # from one step to the next
    store_ns: float
    wait_ns: float
    together: int


def pace(tile: Tile, shape: Shape, chip: Chip) -> Pace:
    is_short = tile.kernel != "reduce" and shape.m < tile.rows  # absent rows are not loaded
    step_bytes = _step_bytes(tile._replace(rows=max(16, shape.m)) if is_short else tile, shape)
    step = step_bytes / (_TMA_BYTES_PER_NS if tile.uses_tma else _LOADED_BYTES_PER_NS)
    if tile.kernel == "reduce":
        accumulators, shared, latency = tile.rows * tile.depth, step_bytes, step + _LOAD_NS
    else:
        accumulators, shared = tile.rows * tile.cols, _shared_bytes(tile, shape, chip)
        step = max(step * (1 if shape.loads_vectors else _SCALAR_LOADS), _multiply_ns(tile, shape))
        latency = step + (_TMA_STEP_NS if tile.uses_tma else _STEP_NS)
        latency = max(latency, _LOAD_NS / (tile.stages - 1))
    registers = accumulators + 32 * tile.warps * _OTHER_REGISTERS
    together = min(_REGISTERS // registers, chip.shared_bytes // shared)
    store = tile.rows * tile.cols * shape.itemsize / _STORED_BYTES_PER_NS
    if not (shape.stores_vectors or tile.kernel == "gemm-skewed"):
        store *= _SCALAR_STORES
    wait = _PERSISTENT_TILE_NS if tile.kernel == "gemm-persistent" else _TILE_NS
    return Pace(step, latency, store, wait, max(1, together))


def _multiply_ns(tile: Tile, shape: Shape) -> float:
    rate = _FLOPS_PER_NS[shape.mode] * (1.0 if tile.rows >= 64 else _SHORT_TILES)
    if shape.mode == "ieee":  # reading shared memory takes turns with the multiply-adds
        rate /= 1 + 7 / tile.rows + 7 / tile.cols
    return tile.rows * tile.depth * (2 * tile.cols / rate + shape.quantized / _DEQUANTIZED_PER_NS)


def _estimate_ns(tile: Tile, shape: Shape, chip: Chip) -> float:
    """A multiprocessor is either busy throughout, or waits for the programs that it holds."""
    step_ns, latency_ns, store_ns, wait_ns, together = pace(tile, shape, chip)
    queue, count = ceil_div(_count(tile, shape), chip.multiprocessors), steps(tile, shape)
    count = ceil_div(count, shape.batch) if shape.ragged == "k" else count
    busy = queue * max(count * step_ns, store_ns)
    waiting = ceil_div(queue, together) * (count * latency_ns + store_ns + wait_ns)
    extra = _DESCRIPTORS_NS if tile.uses_tma else 0.0
    if tile.splits > 1:
        extra += _SECOND_LAUNCH_NS + 8 * tile.splits * shape.outputs / _PARTIAL_BYTES_PER_NS
    return max(busy, waiting) + extra
