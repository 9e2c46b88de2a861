"""A GPU as a `Device`.

Calls are timed as replays of a CUDA graph, so the figures are the kernels' and not Python's. The
contestants that end in "-eager" are timed as a program calls them.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch

from tilemul._bench import _libraries, _suites
from tilemul._bench._cases import Attention, Case, Grouped, Matmul, Sparse
from tilemul._bench._race import EAGER
from tilemul._system._timing import Timer, wall_timer

_DEVICE = "cuda"
_LEAST_CALLS = 8  # that are timed together
_MOST_COPIES = 256  # a case that these leave in the cache takes less time than a launch

_DTYPES = {"float32": "float32"}  # of the kinds that are not in bfloat16
_KINDS: dict[str, list[Any]] = {
    "large": [Matmul((n, n), (n, n)) for n in (2048, 4096, 8192)],
    "deepbench": list(_suites.SUITES["deepbench"]),
    "tccg": list(_suites.SUITES["tccg"]),
    "sparse": [
        Sparse(product, 4096, 4096, block, 0.2)
        for block in (32, 64, 128)
        for product in ("W@x", "x@W.T", "x.T@dy")
    ],
    "experts": [  # torch._grouped_mm asserts, on the device, that groups are aligned
        Grouped(2048, 32, 1024, 512, multiple=16),
        *(Grouped(16384, 8, 2048, 2048, backward, multiple=16) for backward in (False, True)),
    ],
    "attention": [
        Attention(*sizes, backward)
        for sizes in [(32, 4096, 128, None), (16, 8192, 64, 1024)]
        for backward in (False, True)
    ],
    "float32": [Matmul((m, 4096), (4096, 4096), transposed="b") for m in (32, 4096)],
}
SUITES: dict[str, _suites.Suite] = {
    kind: {dataclasses.replace(case, dtype=_DTYPES.get(kind, "bfloat16")): kind for case in cases}
    for kind, cases in _KINDS.items()
}
SUITES["all"] = _suites.joined(SUITES, *_KINDS)
# Compiling takes a few seconds a case, so the default has only some of the two long kinds.
SUITES["quick"] = {
    case: kind
    for kind in _KINDS
    for case in list(SUITES[kind])[:: {"deepbench": 3, "tccg": 2}.get(kind, 1)]
}


def describe() -> str:
    if not torch.cuda.is_available():
        raise RuntimeError(f"PyTorch {torch.__version__} finds no CUDA device")
    return f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}"


def contestants(case: Case) -> list[str]:
    others = ["torch", "flex"] if isinstance(case, Attention) else ["torch"]
    if isinstance(case, Sparse):
        peers = ["torch-gather", "torch"] if case.product == "x.T@dy" else ["torch", "torch-bsr"]
        others = [*peers, "tilemul-dense"]
    return [*others, "tilemul", f"torch{EAGER}", f"tilemul{EAGER}"]


def _cache_bytes() -> int:
    return int(torch.cuda.get_device_properties(_DEVICE).L2_cache_size)


class _Rotation:
    """A product on copies of its operands in turn, so that none finds its memory in the cache."""

    def __init__(self, case: Case, contestant: str) -> None:
        self._function, operands = _libraries.product(case, contestant.removesuffix(EAGER), _DEVICE)
        # Between two turns of one copy, the others move twice the cache.
        copies = min(1 + math.ceil(2 * _cache_bytes() / max(case.nbytes, 1)), _MOST_COPIES)
        self.is_eager, self._turn = contestant.endswith(EAGER), -1
        self.calls = copies * math.ceil(_LEAST_CALLS / copies)
        self._operands = [operands, *([x.clone() for x in operands] for _ in range(copies - 1))]
        self._results: list[Any] = [None] * copies  # kept, or the next would take the same memory

    def __call__(self) -> Any:
        self._turn = turn = (self._turn + 1) % len(self._results)
        self._results[turn] = result = self._function(*self._operands[turn])
        return result


prepare = _Rotation


def _graph_timer(call: Callable[[], Any], captured: int = _LEAST_CALLS) -> Timer:
    from tilemul.torch._backends.triton._timing import graph_timer

    # A call that synchronizes would break the capture, and with it all later ones in this process.
    torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return graph_timer(call, torch.device(_DEVICE), captured)


def timer(call: _Rotation) -> Timer:
    def eager_seconds(calls: int) -> float:
        calls = max(calls, call.calls)
        torch.cuda.synchronize()
        return wall_timer(call)(calls) + wall_timer(torch.cuda.synchronize)(1) / calls

    return eager_seconds if call.is_eager else _graph_timer(call, call.calls)


def _best_seconds(call: Callable[[], Any]) -> float:
    return min(map(_graph_timer(call), [1, 1, 1]))


def peak_flops(dtype: str) -> float:
    """The rate of cuBLAS on a large square of zeros, which draw too little power to throttle."""
    x = torch.zeros(8192, 8192, dtype=getattr(torch, dtype), device=_DEVICE)
    return 2.0 * x.numel() * len(x) / _best_seconds(lambda: x @ x)


def bandwidth(nbytes: int) -> float:
    """To and from memory, where a case of any size finds its operands."""
    source, target = torch.zeros(2, max(nbytes, 8 * _cache_bytes()) // 8, device=_DEVICE)
    return 2 * int(source.nbytes) / _best_seconds(lambda: torch.neg(source, out=target))
