"""The GPU side of `tilemul bench`: tilemul beside cuBLAS, `torch.einsum` and PyTorch's BSR.

Calls are timed as replays of a CUDA graph, so the figures are the kernels' and not Python's.
"""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

import tilemul.torch as tt
from tilemul._bench import _suites
from tilemul._bench._cases import Call, Case, Einsum, Matmul, Sparse
from tilemul._sparse._matrix import BlockSparse

_DEVICE = "cuda"
_DTYPE = "bfloat16"


def _in_half(suite: str, every: int = 1) -> list[Case]:
    return [dataclasses.replace(case, dtype=_DTYPE) for case in _suites.SUITES[suite]()[::every]]


def _large() -> list[Case]:
    return [Matmul("large", (n, n), (n, n), _DTYPE) for n in (2048, 4096, 8192)]


def _sparse() -> list[Case]:
    return [
        Sparse(f"block{block}", product, 4096, 4096, block, 0.2, dtype=_DTYPE)
        for block in (32, 128)
        for product in ("W@x", "x@W.T", "x.T@dy")
    ]


SUITES: dict[str, Callable[[], list[Case]]] = {
    # Compilation takes a few seconds a case, so the default is a sample of each kind.
    "quick": lambda: _large() + _in_half("deepbench", 3) + _in_half("tccg", 2) + _sparse(),
    "large": _large,
    "deepbench": functools.partial(_in_half, "deepbench"),
    "tccg": functools.partial(_in_half, "tccg"),
    "sparse": _sparse,
    "all": lambda: _large() + _in_half("deepbench") + _in_half("tccg") + _sparse(),
}
DEFAULT_SUITE = "quick"


def describe() -> str:
    if not torch.cuda.is_available():
        raise RuntimeError(f"PyTorch {torch.__version__} finds no CUDA device")
    return f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}"


def contestants(case: Case) -> list[str]:
    if not isinstance(case, Sparse):
        return ["torch", "tilemul"]
    peers = ["torch-gather", "torch"] if case.product == "x.T@dy" else ["torch", "torch-bsr"]
    return [*peers, "tilemul-dense", "tilemul"]


def _tensor(array: NDArray[Any], case: Case) -> Tensor:
    return torch.from_numpy(array).to(_DEVICE).to(getattr(torch, case.dtype))


def _operands(case: Case) -> list[NDArray[Any]]:
    """In a type that NumPy has by itself; the device rounds them."""
    return (dataclasses.replace(case, dtype="float32") if case.dtype == _DTYPE else case).operands()


def _gradient_call(case: Sparse, contestant: str, library: Any) -> Call:
    layout, (x, dy) = case.layout(), (_tensor(array, case) for array in _operands(case))
    if contestant == "tilemul":
        return lambda: tt.sampled_matmul(x.T, dy, layout)
    if contestant == "torch-gather":
        rows, cols = (torch.tensor(places, device=_DEVICE) for places in (layout.rows, layout.cols))
        left, right = (t.view(len(t), -1, case.block).transpose(0, 1) for t in (x, dy))
        return lambda: left[rows].mT @ right[cols]
    return lambda: library.matmul(x.T, dy)


def _sparse_call(case: Sparse, contestant: str, library: Any) -> Call:
    layout, arrays = case.layout(), _operands(case)
    values, x = (_tensor(array, case) for array in arrays)
    axis, transpose = 0 if case.product == "W@x" else 1, case.product != "x@W"
    if contestant == "tilemul":
        return lambda: tt.sparse_matmul(x, values, layout, axis=axis, transpose=transpose)
    w = _tensor(BlockSparse(layout, arrays[0]).to_dense(), case)
    w = w if transpose else w.T
    if contestant == "torch-bsr":
        bsr = w.contiguous().to_sparse_bsr(layout.block)
        return (lambda: bsr @ x) if axis == 0 else (lambda: torch.nn.functional.linear(x, bsr))
    return (lambda: library.matmul(w, x)) if axis == 0 else (lambda: library.matmul(x, w.T))


def prepare(case: Case, contestant: str) -> Call:
    """Put the operands on the device, and return a call that allocates and computes the result."""
    library: Any = tt if contestant.startswith("tilemul") else torch
    if isinstance(case, Sparse):
        build = _gradient_call if case.product == "x.T@dy" else _sparse_call
        return build(case, contestant, library)
    operands = [_tensor(array, case) for array in _operands(case)]
    if not isinstance(case, Einsum):
        return lambda: library.matmul(*operands)
    if case.order == "C":
        return lambda: library.einsum(case.subscripts, *operands).contiguous()
    return lambda: library.einsum(case.subscripts, *operands)


_timers: weakref.WeakKeyDictionary[Call, Callable[[int], float]] = weakref.WeakKeyDictionary()


def _refuse_synchronising(call: Call) -> None:
    """Such a call would break the capture, and with it all later ones in this process."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def seconds(call: Call, repeats: int) -> float:
    """The device's time for `repeats` calls together."""
    from tilemul.torch._triton._einsum import graph_timer

    if call not in _timers:
        _refuse_synchronising(call)
        _timers[call] = graph_timer(call, torch.device(_DEVICE))
    return _timers[call](repeats) * repeats


def to_numpy(result: Tensor) -> NDArray[Any]:
    return (result.float() if result.element_size() == 2 else result).cpu().numpy()


def _best_seconds(call: Call) -> float:
    return min(seconds(call, 1) for _ in range(3))


def peak_flops(dtype: str) -> float:
    """The rate of cuBLAS on a large square of zeros, which draw too little power to throttle."""
    x = torch.zeros(8192, 8192, dtype=getattr(torch, dtype), device=_DEVICE)
    return 2.0 * x.numel() * len(x) / _best_seconds(lambda: x @ x)


def bandwidth(nbytes: int) -> float:
    """Bytes a second when reading and writing this much, over and over."""
    source, target = torch.zeros(2, max(nbytes, 2**24) // 8, device=_DEVICE)
    return 2 * int(source.nbytes) / _best_seconds(lambda: torch.neg(source, out=target))
