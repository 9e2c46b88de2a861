"""Compiles the package's Triton GEMM for the C library: python compile_kernels.py FOLDER

It writes the kernels there, and kernels.cpp, which embeds them. It needs Triton, but neither
PyTorch nor a built tilemul.
"""

from __future__ import annotations

import concurrent.futures
import functools
import itertools
import os
import pickle
import re
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

os.environ["TRITON_DISABLE_LINE_INFO"] = "1"  # half of a kernel's bytes
for package in ("tilemul", "tilemul.torch"):  # whose own code would load the rest
    stub = sys.modules[package] = types.ModuleType(package)
    stub.__path__ = [str(Path(__file__).parents[1].joinpath("src", *package.split(".")))]

import triton.language as tl  # noqa: E402
from triton import knobs  # noqa: E402

from tilemul.torch._backends.triton import _chips, _dense_kernels, _indexing, _offline, _tiles  # noqa: E402

# A driver refuses what a later major version of CUDA assembled. Triton has one ptxas for old chips
# and one of CUDA 13 for new ones, among which it counts sm_90 from version 3.9.
if not (ptxas := knobs.nvidia.ptxas).version.startswith("12."):
    sys.exit(f"set TRITON_PTXAS_PATH to a ptxas of CUDA 12: {ptxas.path} is {ptxas.version}")
os.environ["TRITON_PTXAS_BLACKWELL_PATH"] = ptxas.path

TYPES = {"FLOAT16": tl.float16, "BFLOAT16": tl.bfloat16, "FLOAT32": tl.float32}
HALF_TILES = (16, 64), (64, 64), (128, 128), (128, 256)
SINGLE_TILES = (16, 64), (64, 64), (64, 128)
LEAST_SHARED_BYTES = {80: _chips.CHIPS[89].shared_bytes, 90: _chips.H100.shared_bytes}
# Placeholders: Triton compiles them as any 64-bit number, and we know each parameter by its value.
SIZES = {role: 2**40 + 16 * i + 8 for i, role in enumerate(("m", "n", "k", "lda", "ldb", "ldc"))}
FACTORS = {"alpha": 2.0, "beta": 3.0}


class Pointer:
    """Stands for a tensor, of which Triton reads only the type and the alignment."""

    def __init__(self, dtype: tl.dtype, address: int) -> None:
        self.dtype, self.data_ptr = dtype, lambda: address


class Variant(NamedTuple):
    capability: int
    dtype: str
    transposes_a: bool
    transposes_b: bool
    moves_vectors: bool
    tile: _tiles.Tile

    @property
    def chip(self) -> _chips.Chip:
        least = LEAST_SHARED_BYTES[self.capability]
        return _chips.CHIPS[self.capability]._replace(shared_bytes=least)

    @property
    def shape(self) -> _tiles.Shape:
        size, vectors = TYPES[self.dtype].itemsize, self.moves_vectors
        mode = "half" if size == 2 else "ieee"
        m = _tiles.MOST_ROWS  # so that each tile is full
        return _tiles.Shape(1, m, 1, 1, size, mode, loads_vectors=vectors, stores_vectors=vectors)


def candidates() -> Iterator[tuple[int, Variant]]:
    """Each variant, after its tile's place among the tiles of its type.

    Where a tile would spill registers without vector loads, the one before stands in for it.
    """
    flags = [(False, True)] * 3
    for key in itertools.product(LEAST_SHARED_BYTES, TYPES, *flags):
        variant = Variant(*key, _tiles.GEMM_TILES[0])  # type: ignore[call-arg]
        tiles = _tiles.suitable(variant.chip, variant.shape)
        if not variant.moves_vectors:  # each element then has an address of 64 bits
            tiles = [tile._replace(depth=max(16, tile.depth // 2)) for tile in tiles]
        by_sides = {(tile.rows, tile.cols): tile for tile in tiles if tile.kernel == "gemm"}
        for number, sides in enumerate(HALF_TILES if variant.shape.itemsize == 2 else SINGLE_TILES):
            variant = variant._replace(tile=by_sides.get(sides, variant.tile))
            yield number, variant


def _leaves(kinds: Any, arguments: Any) -> Iterator[Any]:
    """The arguments that are left to run time, in the order of the compiled parameters."""
    for kind, argument in zip(kinds, arguments, strict=False):
        if isinstance(kind, tuple):
            yield from _leaves(kind, argument)
        elif kind != "constexpr":
            yield argument


def build(folder: Path, number: int, variant: Variant) -> str:
    """Returns the last fields of its `Kernel`."""
    dtype, tile, chip = TYPES[variant.dtype], variant.tile, variant.chip
    sizes = {role: size + (not variant.moves_vectors) for role, size in SIZES.items()}
    roles: dict[Any, str] = {value: role for role, value in (sizes | FACTORS).items()} | {0: "zero"}

    def indexers(rows: str, cols: str, leading: str, is_transposed: bool) -> Any:
        strides = (1, sizes[leading]) if is_transposed else (sizes[leading], 1)
        axes = map(_indexing.Axis, (sizes[rows], sizes[cols]), zip(strides))
        return _indexing.indexers(dtype, 0, (), *zip(axes), scalar=1)

    pointers = [Pointer(dtype, 0 if variant.moves_vectors else dtype.itemsize) for _ in "abc"]
    roles |= dict(zip(pointers, "abc", strict=True))
    arguments = (
        *(*pointers, *FACTORS.values(), *[None] * 5),
        indexers("m", "k", "lda", variant.transposes_a),
        indexers("k", "n", "ldb", variant.transposes_b),
        indexers("m", "n", "ldc", False),
        *(sizes["k"], 0, tile.rows, tile.cols, tile.depth, variant.shape.mode, tl.int64),
    )
    _offline.aim_at(variant.capability)
    compiled = _dense_kernels.gemm.warmup(
        *arguments, grid=(1,), num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=True
    )
    source, needs = compiled.src, compiled.metadata
    if needs.shared > chip.shared_bytes or needs.global_scratch_size:
        raise RuntimeError(f"{variant} needs more memory than the library gives it")
    (folder / f"{number}.cubin").write_bytes(compiled.asm["cubin"])
    # For the tests, which decode a launch by it.
    assumed: tuple[Any, ...] = source.signature, source.constants, source.attrs
    assumed += needs.target.arch, needs.num_warps, needs.shared
    (folder / f"{number}.pickle").write_bytes(pickle.dumps(assumed))

    parameters = [roles[x] for x in _leaves(source.signature.values(), arguments)]
    count = len(set(re.findall(r"gemm_param_\d+", compiled.asm["ptx"])))
    parameters += ["zero"] * (count - len(parameters))  # Triton's own scratch memory
    pace = ", ".join(map(repr, _tiles.pace(tile, variant.shape, chip)))
    return (
        f"{tile.rows}, {tile.cols}, {tile.depth}, {32 * needs.num_warps}, {needs.shared}, "
        f"{{{pace}}}, tilemul_image{number}, {{{', '.join(f'Parameter::{x}' for x in parameters)}}}"
    )


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    variants = list(dict.fromkeys(variant for _, variant in candidates()))
    with concurrent.futures.ProcessPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        built = pool.map(functools.partial(build, folder), itertools.count(), variants)
        fields = dict(zip(variants, built, strict=True))

    lines = ['#include "cuda/kernels.h"']
    for number in range(len(variants)):
        name, path = f"tilemul_image{number}", folder.resolve() / f"{number}.cubin"
        lines += [
            f'extern "C" __attribute__((visibility("hidden"))) const char {name}[];',
            f'asm(R"(.pushsection .rodata; .balign 64; {name}: .incbin "{path}"; .popsection)");',
        ]
    lines += ["const std::vector<tilemul::cuda::Kernel>& tilemul::cuda::kernels() {"]
    lines += ["static const std::vector<Kernel> all = {"]
    for number, x in candidates():
        key = ", ".join(map(str, map(int, (*x[2:5], number))))
        lines += [f"{{{x.capability // 10}, TILEMUL_{x.dtype}, {key}, {fields[x]}}},"]
    (folder / "kernels.cpp").write_text("\n".join([*lines, "};", "return all;", "}", ""]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
