"""The tile that the rule chooses fits each chip, by Triton's compiler, for every pair of types."""

import itertools
import json
import os
from unittest import mock

import pytest
import torch
import triton
from isolated import isolated
from triton._C.libtriton import ir, nvidia, passes
from triton.backends.nvidia.compiler import CUDABackend

import tilemul as tm
import tilemul.torch as tt
from tilemul import _native
from tilemul.torch._backends.triton import _chips, _device, _offline

SIDE = 4096
TENSOR_MEMORY_COLUMNS = 512
MULTIPLYING = {"gemm", "spmm", "sddmm", "forward", "backward"}
# Each generation takes half a minute to compile for.
CHIPS = {key: x for key, x in _chips.CHIPS.items() if key < 100 or os.environ.get("ALL_CHIPS")}


class Allocated(Exception):
    """Holds a kernel's bytes of shared memory and columns of tensor memory."""


def stop_when_allocated(backend, module, metadata, options, capability):
    """The first passes of `make_llir`. What follows them would take ten times as long."""
    manager = ir.pass_manager(module.context)
    passes.ttgpuir.add_combine_tensor_select_and_if(manager)
    passes.convert.add_scf_to_cf(manager)
    nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, capability, 88)
    nvidia.passes.ttnvgpuir.add_allocate_tensor_memory(manager)
    manager.run(module, "allocate")
    raise Allocated(*map(module.get_int_attr, ("ttg.shared", "ttg.tensor_memory_size")))


def with_gradients(function, *tensors):
    result = function(*[x.detach().requires_grad_() for x in tensors])
    result.backward(torch.empty_like(result))


def dense_products():
    for dtypes in itertools.product(_device.DTYPES, repeat=3):
        a, b, out = (torch.empty(SIDE, SIDE, dtype=dtype) for dtype in dtypes)
        dtype = a.dtype if a.dtype == b.dtype else torch.float32
        tt.matmul(a, b, out, beta=1, dtype=dtype)
        if dtype != torch.float32:
            tt.matmul(a, b, out)


def other_products(dtype):
    """Each with its largest tiles."""
    x = torch.empty(SIDE, SIDE, dtype=dtype)
    tt.matmul(*[x.view(16, 1024, 1024)] * 2)
    tt.einsum("ij,jk,kl", x, x, x)
    tt.linear(x, x.new_empty(50_257, SIDE), x.new_empty(50_257), activation="gelu")
    values = torch.empty_like(x, dtype=torch.int8)
    scales = torch.empty(SIDE, SIDE // 32, dtype=torch.bfloat16)
    torch.ops.tilemul.int8_linear(x, values, scales, None, False)
    tt.grouped_matmul(x, x.view(16, SIDE, 256), torch.arange(1, 17) * 256)
    layout = tm.layouts.random(SIDE, 0.5, block=128, seed=0)
    with_gradients(lambda w: tt.sparse_matmul(x, w, layout), x.new_empty(layout.nblocks, 128, 128))
    for features in (256,) if dtype == torch.float32 else (128, 256):
        with_gradients(tt.attention, *[x.view(1, -1, SIDE, features)] * 3)


def print_needs():
    """Of each launch that the products plan. Nothing runs, and no kernel is compiled twice."""
    known, keys = {}, []

    def is_known(key, **_):
        # The two half types take the same room, as do the chips of one generation.
        keys.append((chip.capability // 10, key.replace("bf16", "fp16")))
        return keys[-1] in known

    def measure(launch, *leading):
        if launch.kernel.__name__ in MULTIPLYING:
            try:
                launch.kernel.warmup(*leading, grid=launch.grid, **launch.fixed)
            except Allocated as allocated:
                known[keys[-1]] = allocated.args
            tile = {name: x for name, x in launch.fixed.items() if isinstance(x, (int, str))}
            print(json.dumps([chip.capability, launch.kernel.__name__, tile, *known[keys[-1]]]))

    triton.knobs.runtime.jit_cache_hook = is_known
    with (
        mock.patch.object(CUDABackend, "make_llir", stop_when_allocated),
        mock.patch.object(_device.Launch, "__call__", measure),
        mock.patch.multiple(_device, chip_of=lambda _: chip, check=lambda *_: None),
    ):
        for chip, precision in itertools.product(CHIPS.values(), ("highest", "high")):
            _offline.aim_at(chip.capability)
            _native.forget_calls()
            torch.set_float32_matmul_precision(precision)
            dense_products()
            for dtype in _device.DTYPES:
                other_products(dtype)


@pytest.mark.slow
def test_the_rule_s_choice_fits_each_chip(tmp_path):
    printed = isolated(print_needs, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
    needs = [json.loads(line) for line in printed.splitlines()]
    assert {tuple(x[:2]) for x in needs} == set(itertools.product(CHIPS, MULTIPLYING))
    for capability, kernel, tile, shared, columns in needs:
        assert 0 < shared <= _chips.CHIPS[capability].shared_bytes, (capability, kernel, tile)
        assert columns <= TENSOR_MEMORY_COLUMNS, (capability, kernel, tile)
