"""Compile the GPU kernels without a GPU, and report registers, spills and shared memory.

    python benchmarks/gpu_tiles.py [--arch 80 90] [--dtype bfloat16] [--quick] [--json]

The real launchers run on stand-in tensors, so each kernel is specialised as it is on a GPU.
"""

from __future__ import annotations

import argparse
import json
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from tilemul import layouts
from tilemul.torch._triton import _dense, _device, _sparse, _tiles
from tilemul.torch._triton._dense import product_of
from tilemul.torch._triton._tables import Tables

CHIPS = {
    80: _device.Chip("A100", 80, 108, 163 * 1024),
    89: _device.Chip("L40", 89, 142, 99 * 1024),
    90: _device.H100,
}
SIDE = 4096
Case = tuple[str, Callable[[], None]]


def dense_cases(dtype: torch.dtype, chip: _device.Chip, quick: bool) -> Iterator[Case]:
    x = torch.empty(SIDE, SIDE, dtype=dtype)
    axes = [("m", SIDE, SIDE, 0, SIDE), ("n", SIDE, 0, 1, 1), ("k", SIDE, 1, SIDE, 0)]
    square = product_of(axes, x, x, x)
    tiles = _tiles.family(chip, x.element_size(), square.shape.mode)
    for tile in tiles[-1:] if quick else tiles:
        yield "square", partial(square.run, x, x, x, tile)

    # Four-index tensors whose unit strides all lie on different axes, no extent a multiple of 16.
    n = 40
    axes = [
        *(("m", n, 1, 0, n**2), ("m", n, n**2, 0, 1)),
        *(("n", n, 0, 1, n**3), ("n", n, 0, n**2, n)),
        *(("k", n, n, n**3, 0), ("k", n, n**3, n, 0)),
    ]
    t = torch.empty(n**4, dtype=dtype)
    contraction = product_of(axes, t, t, t)
    yield "contraction", partial(contraction.run, t, t, t, tiles[4] if quick else None)
    if not quick:
        axes = [("m", n * n, n * n, 0, n * n), ("n", n * n, 0, n * n, 1)]
        axes += [("k", n, 1, n, 0), ("k", n, n, 1, 0)]
        yield "crossed K", partial(product_of(axes, t, t, t).run, t, t, t)

    for name, row_stride, k_stride in (("W @ v", SIDE, 1), ("v @ W", 1, SIDE))[: 1 if quick else 2]:
        axes = [("m", SIDE, row_stride, 0, 1), ("k", SIDE, k_stride, 1, 0)]
        yield name, partial(product_of(axes, x, x[0], x[0]).run, x, x[0], x[0])


def sparse_cases(dtype: torch.dtype, quick: bool) -> Iterator[Case]:
    x = torch.empty(SIDE, SIDE, dtype=dtype)
    for block in (32,) if quick else (16, 32, 64, 128):
        layout = layouts.barabasi_albert((SIDE, SIDE), 2, block=block, seed=0)
        tables = Tables(layout, x.device)
        values = torch.empty(layout.nblocks, block, block, dtype=dtype)
        gate = torch.empty(layout.nblocks)
        name = f"block {block}"
        yield f"{name} forward", partial(_sparse.apply, x, values, tables, 1, True, None, x)
        yield f"{name} gradient", partial(_sparse.sampled, [(x.T, x)], tables, None, values, 1, 0)
        if not quick:
            yield f"{name} axis 0", partial(_sparse.apply, x, values, tables, 0, False, None, x)
            yield f"{name} gated", partial(_sparse.apply, x, values, tables, 1, True, gate, x)
    yield "scores", partial(_sparse.block_norms, x.T, 32, "l2")


def describe(compiled: Any, options: dict[str, Any]) -> dict[str, Any]:
    ptx = compiled.asm["ptx"]
    sides = options["ROWS"], options.get("COLS", 0) * options.get("RUN", 1), options.get("DEPTH")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    resources = dict(re.findall(r"(REG|STACK):(\d+)", usage))
    loads = {
        "tma": r"cp\.async\.bulk\.tensor",
        "async16": r"cp\.async\.cg\.shared\.global.*(0x10|16)",
        "vector16": r"ld\.global\S*\.(v4\.b32|v2\.b64)",
        "scalar2": r"ld\.global\S*(?<!v\d)\.b16",
    }
    return {
        "kernel": compiled.name,
        "tile": "x".join(str(side) for side in sides if side),
        "registers": int(resources["REG"]),
        "spilled": int(resources["STACK"]),
        "shared": compiled.metadata.shared,
        "multiply": next((name for name in ("wgmma", "mma.sync") if name in ptx), "fma"),
        "loads": [name for name, pattern in loads.items() if re.search(pattern, ptx)],
        "stores16": bool(re.search(r"st\.global\S*\.(v4\.b32|v2\.b64)", ptx)),
    }


def compile_all(arch: int, dtype: str, quick: bool) -> Iterator[dict[str, Any]]:
    chip = CHIPS[arch]
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
        get_current_device=lambda: arch,  # Triton keeps its kernels per device
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    reports = []
    for plans in (_dense.cached_product, _sparse._plan_apply):
        plans.cache_clear()  # they were made for another chip

    def compile_only(launch: _device.Launch, *leading: Any) -> None:
        compiled = launch.kernel.warmup(*leading, grid=launch.grid, **launch.fixed)
        reports.append(describe(compiled, launch.fixed))

    torch.set_float32_matmul_precision("high" if dtype == "tf32" else "highest")
    element = torch.float32 if dtype == "tf32" else getattr(torch, dtype)
    with (
        mock.patch.object(_device.Launch, "__call__", compile_only),
        mock.patch.object(_device, "chip_of", lambda _: chip),
    ):
        for name, run in (*dense_cases(element, chip, quick), *sparse_cases(element, quick)):
            run()
            for report in reports:
                fits = report["shared"] <= chip.shared_bytes
                yield {"arch": arch, "dtype": dtype, "case": name, **report, "fits": fits}
            reports.clear()


def main() -> None:
    dtypes = ["bfloat16", "float16", "float32", "tf32"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--arch", type=int, nargs="+", choices=CHIPS, default=[80, 90])
    parser.add_argument("--dtype", nargs="+", choices=dtypes, default=dtypes)
    parser.add_argument("--quick", action="store_true", help="one or two tiles of each kernel")
    parser.add_argument("--json", action="store_true", help="print one JSON object a line")
    args = parser.parse_args()
    if _device.INTERPRETED:
        parser.error("unset TRITON_INTERPRET: the interpreter compiles nothing")
    line = (
        "{arch:<5}{dtype:<9}{case:<19}{kernel:<8}{tile:<12}{registers:>9}{spilled:>8}{shared:>8}  "
        "{multiply:<9}{stores16!s:<9}{fits!s:<6}{loads}"
    )
    if not args.json:
        print(line.format_map({name: name for name in re.findall(r"{(\w+)", line)}))
    for arch in args.arch:
        for dtype in args.dtype:
            for report in compile_all(arch, dtype, args.quick):
                print(json.dumps(report) if args.json else line.format_map(report), flush=True)


if __name__ == "__main__":
    main()
