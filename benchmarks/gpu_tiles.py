"""Compile the GPU kernels without a GPU, and report registers, spills and shared memory.

    python benchmarks/gpu_tiles.py [--arch 80 90] [--dtype bfloat16] [--quick] [--json] [WORD ...]

The public functions run on empty tensors, so each kernel is specialised as it is on a GPU. With
words, only the cases whose names have one are compiled.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton

import tilemul.torch as tt
from tilemul import _native, layouts
from tilemul.torch._backends.triton import _device, _offline
from tilemul.torch._backends.triton._chips import CHIPS

SIDE = 4096
VOCABULARY = 50_257
New = Callable[..., torch.Tensor]
Case = tuple[str, Callable[[], Any], bool]  # and whether --quick has it


def with_gradients(function: Callable[..., Any], *tensors: torch.Tensor) -> None:
    result = function(*[x.detach().requires_grad_() for x in tensors])
    result.backward(torch.empty_like(result))


def dense_cases(new: New) -> Iterator[Case]:
    x = new(SIDE, SIDE)
    for i, name in enumerate(tt.plan("ij,jk", x, x).candidates):
        if name.startswith("gemm") and name.endswith("K in 1"):
            yield "square", partial(tt.plan("ij,jk", x, x, candidate=i), x, x), i == 0
    yield "x @ W.T", partial(tt.matmul, x, x.T), True
    yield "x.T @ dy", partial(tt.matmul, x.T, x), False
    yield "cube of 1460", partial(tt.matmul, new(1460, 1460), new(1460, 1460)), True
    yield "batched", partial(tt.matmul, new(64, 1024, 1024), new(64, 1024, 1024)), True
    yield "16 rows", partial(tt.matmul, x[:16], x.T), True
    yield "W @ v", partial(tt.matmul, x, x[0]), True
    yield "v @ W", partial(tt.matmul, x[0], x), False
    # Four-index tensors whose unit strides all lie on different axes, no extent a multiple of 16.
    t = new(40, 40, 40, 40)
    yield "contraction", partial(tt.einsum, "fbea,ecfd->dcba", t, t), False
    yield "crossed K", partial(tt.einsum, "abef,cdfe->abcd", t, t), False
    yield "chain", partial(tt.einsum, "ij,jk,kl->il", x, x, x), False


def layer_cases(new: New) -> Iterator[Case]:
    x, words = new(SIDE, SIDE), new(VOCABULARY, 768)
    yield "vocabulary", partial(tt.linear, new(SIDE, 768), words, new(VOCABULARY)), True
    yield "vocabulary trained", partial(with_gradients, tt.linear, new(SIDE, 768), words), False
    yield "vocabulary, 256 rows", partial(tt.linear, new(256, 768), words), False
    for activation in ("relu", "gelu", "gelu_tanh", "silu"):
        linear = partial(tt.linear, activation=activation)
        yield activation, partial(linear, x, x, x[0]), activation == "gelu"
    yield "silu trained", partial(with_gradients, linear, x, x, x[0]), False

    values, scales = new(SIDE, SIDE, dtype=torch.int8), new(SIDE, SIDE // 32, dtype=torch.bfloat16)
    int8 = torch.ops.tilemul.int8_linear
    for rows in (1, 32, 128, SIDE):
        product = partial(int8, x[:rows], values, scales)
        yield f"int8, {rows} rows", partial(product, x[0], False), rows in (1, SIDE)
        yield f"int8 gradient, {rows} rows", partial(product, None, True), rows == SIDE

    for rows in (256, 4 * SIDE):
        grouped = partial(tt.grouped_matmul, offsets=torch.arange(1, 17) * (rows // 16))
        operands = new(rows, 1024), new(16, SIDE, 1024).mT
        yield f"groups, {rows} rows", partial(with_gradients, grouped, *operands), rows > SIDE


def sparse_cases(new: New) -> Iterator[Case]:
    x = new(SIDE, SIDE)
    for block in (16, 32, 64, 128):
        name, is_quick = f"block {block}", block == 32
        hubs = layouts.barabasi_albert(SIDE, 2, block=block, seed=0)
        values = new(hubs.nblocks, block, block)
        apply = partial(tt.sparse_matmul, x, values, hubs)
        yield f"{name} forward", partial(apply, transpose=True), is_quick
        yield f"{name} gradient", partial(tt.sampled_matmul, x.T, x, hubs), is_quick
        yield f"{name} axis 0", partial(apply, axis=0), False
        yield f"{name} gated", partial(apply, transpose=True, gate=torch.empty(len(values))), False
        crowded = layouts.random(SIDE, 0.7, block=block, seed=0)
        apply = partial(tt.sparse_matmul, x, new(crowded.nblocks, block, block), crowded)
        yield f"{name} crowded", partial(apply, transpose=True), is_quick
        yield f"{name} crowded, axis 0", partial(apply, axis=0), False
    yield "scores", partial(tt.block_scores, x.T, x, 32, "l2"), True


def attention_cases(new: New) -> Iterator[Case]:
    layout = layouts.bigbird((SIDE, SIDE), block=32, seed=0)
    key_mask = torch.empty(2, SIDE, dtype=torch.bool)
    for features in (64, 128, 256):
        q, k = new(2, 8, SIDE, features), new(2, 2, SIDE, features)
        for name, options in (
            ("whole", {}),
            ("causal", {"causal": True}),
            ("layout", {"layout": layout, "key_mask": key_mask}),
        ):
            trained = partial(with_gradients, partial(tt.attention, **options), q, k, k)
            yield f"attention {features} {name}", trained, (features, name) == (64, "layout")
        yield f"attention {features} decoding", partial(tt.attention, q[:, :, :1], k, k), False


def describe(compiled: Any, options: dict[str, Any]) -> dict[str, Any]:
    ptx = compiled.asm["ptx"]
    across = options.get("COLS", 0) * options.get("RUN", 1) * options.get("LINES", 1)
    sides = options.get("ROWS"), across + options.get("MORE_COLS", 0), options.get("DEPTH")
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", "-sass", cubin]
        nvdisasm = os.path.dirname(triton.knobs.nvidia.nvdisasm.path)
        paths = {"NVDISASM_PATH": nvdisasm}
        code = subprocess.check_output(command, text=True, env=paths, stderr=subprocess.PIPE)
    resources = dict(re.findall(r"(REG|STACK):(\d+)", code))
    loads = {
        "tma": r"cp\.async\.bulk\.tensor",
        "async16": r"cp\.async\.cg\.shared\.global.*(0x10|16)",
        "async8": r"cp\.async\.ca\.shared\.global.*0x8,",
        "vector16": r"ld\.global\S*\.(v4\.b32|v2\.b64)",
        "scalar2": r"ld\.global\S*(?<!v\d)\.b16",
    }
    stores = [int(bits or 32) // 8 for bits in re.findall(r"STG\.E(?:\.U?(\d+))?", code)]
    # ptxas waits for each instruction of the tensor cores when it cannot prove them independent.
    steps = re.findall(r"HGMMA|DEPBAR\.LE gsb0, 0x0", code)
    is_chained = ("HGMMA", "HGMMA") in itertools.pairwise(steps)
    return {
        "kernel": compiled.name,
        "tile": "x".join(str(side) for side in sides if side),
        "registers": int(resources["REG"]),
        "spilled": int(resources["STACK"]),
        "shared": compiled.metadata.shared,
        "multiply": next((name for name in ("wgmma", "mma.sync") if name in ptx), "fma"),
        "serialised": steps.count("HGMMA") > 1 and not is_chained,
        "loads": [name for name, pattern in loads.items() if re.search(pattern, ptx)],
        "stores": max(stores, default=0),
        "asserts": "__assertfail" in ptx,
    }


def compile_all(arch: int, dtype: str, quick: bool, words: list[str]) -> Iterator[dict[str, Any]]:
    chip, reports, seen = CHIPS[arch], [], set()
    _offline.aim_at(arch)
    _native.forget_calls()  # they were planned for another chip

    def compile_only(launch: _device.Launch, *leading: Any) -> None:
        compiled = launch.kernel.warmup(*leading, grid=launch.grid, **launch.fixed)
        if compiled.hash not in seen:
            seen.add(compiled.hash)
            reports.append(describe(compiled, launch.fixed) | {"programs": launch.grid[0]})

    torch.set_float32_matmul_precision("high" if dtype == "tf32" else "highest")
    new = partial(torch.empty, dtype=torch.float32 if dtype == "tf32" else getattr(torch, dtype))
    with (
        mock.patch.dict(os.environ, TILEMUL_TORCH_BACKEND="triton"),
        mock.patch.object(_device.Launch, "__call__", compile_only),
        mock.patch.object(_device, "chip_of", lambda _: chip),
        mock.patch.object(_device, "check", lambda *_: None),
    ):
        for cases in (dense_cases, layer_cases, sparse_cases, attention_cases):
            for name, run, is_quick in cases(new):
                if (is_quick or not quick) and any(word in name for word in words or [""]):
                    run()
                for report in reports:
                    fits = report["shared"] <= chip.shared_bytes
                    yield {"arch": arch, "dtype": dtype, "case": name, **report, "fits": fits}
                reports.clear()


def main() -> None:
    dtypes = ["bfloat16", "float16", "float32", "tf32"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*")
    parser.add_argument("--arch", type=int, nargs="+", choices=CHIPS, default=[80, 90])
    parser.add_argument("--dtype", nargs="+", choices=dtypes, default=dtypes)
    parser.add_argument("--quick", action="store_true", help="one or two cases of each kernel")
    parser.add_argument("--json", action="store_true", help="print one JSON object a line")
    args = parser.parse_args()
    if _device.INTERPRETED:
        parser.error("unset TRITON_INTERPRET: the interpreter compiles nothing")
    line = (
        "{arch:<5}{dtype:<9}{case:<26}{kernel:<11}{tile:<12}{programs:>8}{registers:>10}"
        "{spilled:>8}{shared:>8}  {fits!s:<6}{multiply:<9}{serialised!s:<11}{stores:<7}{loads}"
    )
    if not args.json:
        print(line.format_map({name: name for name in re.findall(r"{(\w+)", line)}))
    for arch in args.arch:
        for dtype in args.dtype:
            for report in compile_all(arch, dtype, args.quick, args.words):
                print(json.dumps(report) if args.json else line.format_map(report), flush=True)


if __name__ == "__main__":
    main()
