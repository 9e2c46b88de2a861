"""The steps that all kernels share: addressing, loading, multiplying and storing a tile."""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl


@triton.jit
def multiple(value: tl.tensor, factor: tl.constexpr) -> tl.tensor:
    """`value`, which `factor` divides, in a form from which the compiler can prove that it does.

    Triton by itself notes only multiples of 16, and would load a row of 24 halves one by one.
    """
    return value // factor * factor


@triton.jit
def tiles_along(size: tl.tensor, SIDE: tl.constexpr, INDEX: tl.constexpr) -> tl.tensor:
    """Triton passes a size below 2**31 in 32 bits whatever INDEX is, so rounding up could wrap."""
    return (tl.cast(size, INDEX) + (SIDE - 1)) // SIDE


@triton.jit
def banded(
    tile: tl.tensor, rows: tl.tensor, cols: tl.tensor, BAND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's row and column, where tiles are numbered down the columns of bands of BAND rows."""
    band_start = tile // cols // BAND * BAND
    band_rows = tl.minimum(rows - band_start, BAND)
    in_band = tile - band_start * cols
    return band_start + in_band % band_rows, in_band // band_rows


@triton.jit
def offsets(indexer: tl.tuple, index: tl.tensor) -> tl.tensor:
    offset = tl.zeros_like(index)
    for axis in tl.static_range(len(indexer.strides)):
        position = index
        if axis < len(indexer.extents):
            extent = multiple(
                indexer.extents[axis], indexer.vector if indexer.unit_stride and axis == 0 else 1
            )
            position = index % extent
            index = index // extent
        if indexer.unit_stride and axis == 0:
            offset += position
        else:
            offset += position * multiple(indexer.strides[axis], indexer.vector)
    return offset


@triton.jit
def inside(indexer: tl.tuple, index: tl.tensor) -> tl.tensor:
    return index < multiple(indexer.size, indexer.vector if indexer.unit_stride else 1)


@triton.jit
def locate(
    base: tl.tensor, rows: tl.tuple, row: tl.tensor, cols: tl.tuple, col: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The pointers of a tile, and which of them lie inside the tensor."""
    pointers = base + offsets(rows, row)[:, None] + offsets(cols, col)[None, :]
    return pointers, inside(rows, row)[:, None] & inside(cols, col)[None, :]


@triton.jit
def _nearest_tf32(tile: tl.tensor) -> tl.tensor:
    """The tensor cores would cut the last 13 bits off, which makes every product too small."""
    if tile.dtype == tl.float32:
        bits = (tile.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
        tile = tl.where(tile == tile, bits.to(tl.float32, bitcast=True), float("nan"))
    return tile.to(tl.float32)


@triton.jit
def multiply_add(total: tl.tensor, a: tl.tensor, b: tl.tensor, mode: tl.constexpr) -> tl.tensor:
    if mode == "half":
        total = tl.dot(a, b, total)
    elif mode == "tf32":
        total = tl.dot(_nearest_tf32(a), _nearest_tf32(b), total, input_precision="tf32")
    else:
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    return total


@triton.jit
def has_nan(tile: tl.tensor) -> tl.tensor:
    return tl.max(tl.max((tile != tile).to(tl.int32), 1), 0) != 0


@triton.jit
def store(
    pointers: tl.tensor, mask: tl.tensor, total: tl.tensor, alpha: tl.tensor, beta: tl.tensor
) -> None:
    """Write alpha * total + beta * out, rounded once. Out is not read if `beta` is None or 0."""
    total *= alpha
    if beta is not None:
        total += beta * tl.load(pointers, mask & (beta != 0), other=0.0).to(tl.float32)
    tl.store(pointers, total.to(pointers.dtype.element_ty), mask)
