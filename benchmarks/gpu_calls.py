"""The host's time for an eager call to the GPU back end, without Triton's own launches.

It needs no GPU: the calls are planned for an H100 on small CPU tensors, and nothing is launched.
"""

import os
from typing import Any
from unittest import mock

import torch

import tilemul.torch as tt
from benchmarks.harness import Call, Rows, best_times, span
from tilemul import layouts
from tilemul.torch._backends.triton import _device
from tilemul.torch._backends.triton._chips import H100


def calls() -> dict[str, list[Call]]:
    x, large = torch.empty(256, 256).bfloat16(), torch.empty(4096, 4096, dtype=torch.bfloat16)
    single, out, bias, q = x.float(), torch.empty_like(large), x[0], x.view(1, 4, 256, 64)
    layout, ends = layouts.random(256, 0.25, block=32, seed=0), torch.tensor([100, 256])
    values, weights = x.new_empty(layout.nblocks, 32, 32), x.new_empty(2, 256, 256)
    sparse = tt.BlockSparseLinear(256, 256, layout=layout, dtype=x.dtype)
    int8 = tt.accelerate(torch.nn.Linear(256, 256, dtype=x.dtype), weights="int8")
    frozen = tt.BlockSparseLinear(256, 256, layout=layout, dtype=x.dtype).requires_grad_(False)
    int8.requires_grad_(False)
    # In the order that a GPU stores. The CPU's packed one would be unpacked in each call.
    int8.weight.stored_values, int8.weight.stored_scales = int8.weight.plain()
    trained, queries = x.clone().requires_grad_(), q.clone().requires_grad_()
    return {
        "`matmul`, `linear`, `einsum` of two": [
            lambda: tt.matmul(x, x),
            lambda: tt.matmul(single, single),
            lambda: tt.matmul(large, large, out),
            lambda: tt.einsum("ij,kj->ki", x, x),
            lambda: tt.linear(x, x, bias, activation="gelu"),
        ],
        "`matmul`, for a gradient": [lambda: tt.matmul(x, trained)],
        "`einsum` of three": [lambda: tt.einsum("ij,jk,kl->il", x, x, x)],
        "`sparse_matmul`, `sampled_matmul`": [
            lambda: tt.sparse_matmul(x, values, layout),
            lambda: tt.sampled_matmul(x, x, layout),
        ],
        "`BlockSparseLinear`": [lambda: frozen(x)],
        "`BlockSparseLinear`, for a gradient": [lambda: sparse(x)],
        "An int8 layer": [lambda: int8(x)],
        "`grouped_matmul`": [lambda: tt.grouped_matmul(x, weights, ends)],
        "`attention`": [lambda: tt.attention(q, q, q, causal=True)],
        "`attention`, for a gradient": [lambda: tt.attention(queries, q, q, causal=True)],
        "`attention` with a layout": [lambda: tt.attention(q, q, q, layout)],
        "`attention` with a layout for each of four heads": [
            lambda: tt.attention(q, q, q, [layout] * 4)
        ],
    }


def gpu_calls() -> Rows:
    """On CPU tensors and without launches, in the best of five turns."""
    prepare = _device.Launch.__init__

    def prepare_to_skip(launch: _device.Launch, *arguments: Any, **fixed: Any) -> None:
        prepare(launch, *arguments, **fixed)
        launch._compiled = mock.NonCallableMock(get=lambda _: lambda *_: None)

    with (
        mock.patch.dict(os.environ, TILEMUL_TORCH_BACKEND="triton"),
        mock.patch.object(_device.Launch, "__init__", prepare_to_skip),
        mock.patch.object(_device, "chip_of", lambda _: H100),
        mock.patch.object(_device, "check", lambda *_: None),
        # A GPU's offsets are not read by the host.
        mock.patch("tilemul.torch._backends.triton._lowering._check_ends", lambda *_: None),
    ):
        for name, each in calls().items():
            yield {"Call": name, "Microseconds": span([1e6 * x for x in best_times(*each)])}
