"""The CPU side of `tilemul bench`: how each library runs a case, and the machine's limits."""

from __future__ import annotations

import importlib
import importlib.util
import itertools
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tilemul as tm
from tilemul import _native
from tilemul._bench import _specialists, _structured, _suites
from tilemul._bench._cases import (
    HALF_TYPES,
    Call,
    Case,
    Einsum,
    Matmul,
    Quantised,
    Sparse,
    as_dtype,
)

SUITES = _suites.SUITES
DEFAULT_SUITE = "quick"

# Beyond these sizes a way is far too slow, or too large, ever to be its library's best.
_LONGEST_PLAIN_LOOP = 3e7
_MOST_CSR_ENTRIES = 1e7

_peaks: dict[str, float] = {}


def describe() -> str:
    return "{cpu}, {isa}".format(**tm.config())


def contestants(case: Case) -> list[str]:
    """Every installed way to run a case, as library or library-variant; the reference first."""
    half, integer = case.dtype in HALF_TYPES, "int" in case.dtype
    if isinstance(case, _structured.Structured):
        ways = _structured.ways(case)
    elif isinstance(case, Sparse):
        sampled = case.product == "x.T@dy"
        ways = {
            "numpy-gather": sampled,
            "numpy": True,
            "scipy-bsr": not sampled,
            "torch-bsr": not sampled,
            "torch-csr": case.width**2 * case.density <= _MOST_CSR_ENTRIES,
            "tilemul-dense": True,
        }
    else:
        einsum, quantised = case if isinstance(case, Einsum) else None, isinstance(case, Quantised)
        ways = {
            "numpy-upcast": half or quantised,
            "numpy": not half and not quantised,
            "numpy-loop": bool(einsum and not half and einsum.loop_length <= _LONGEST_PLAIN_LOOP),
            "torch": not quantised,
            "torch-upcast": half,
            "pytblis": bool(einsum and len(einsum.shapes) == 2 and not half and not integer),
            **(_specialists.applicable(case) if isinstance(case, Matmul) else {}),
        }
    return [
        name
        for name, applies in {**ways, "tilemul": True}.items()
        if applies and _is_installed(name.partition("-")[0])
    ]


def _is_installed(library: str) -> bool:
    return all(map(importlib.util.find_spec, ["onnx", library] if "onnx" in library else [library]))


def _tensor(array: NDArray[Any]) -> Any:
    torch = importlib.import_module("torch")
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _dense_function(case: Matmul | Einsum, library: str, variant: str) -> Any:
    module = importlib.import_module(library)
    if isinstance(case, Matmul):
        return module.matmul
    subscripts, order = case.subscripts, case.order
    if library == "torch" and order == "C":
        return lambda *xs: module.einsum(subscripts, *xs).contiguous()
    if library == "torch":
        return lambda *xs: module.einsum(subscripts, *xs)
    if library == "pytblis":
        return lambda *xs: module.contract(subscripts, *xs)
    if library == "numpy" and variant != "loop":
        return lambda *xs: np.asarray(np.einsum(subscripts, *xs, optimize=True), order=order)
    return lambda *xs: module.einsum(subscripts, *xs, order=order)


def _dense_call(case: Matmul | Einsum, library: str, variant: str) -> Call:
    if library in ("onnxruntime", "numba"):
        specialist = (
            _specialists.numba_call if library == "numba" else _specialists.onnxruntime_call
        )
        return specialist(*case.operands())
    if isinstance(case, Quantised):
        a, b = case.operands()
        if library == "tilemul":
            return lambda: tm.matmul(a, b, dtype=np.int32)
        return lambda: np.matmul(a, b, dtype=np.float64).astype(np.int32)
    function = _dense_function(case, library, variant)
    xs = [_tensor(x) if library == "torch" else x for x in case.operands()]
    if variant == "upcast" and library == "torch":
        tensors: list[Any] = xs
        return lambda: function(*[x.float() for x in tensors]).to(tensors[0].dtype)
    if variant == "upcast":
        return lambda: function(*[x.astype(np.float32) for x in xs]).astype(xs[0].dtype)
    return lambda: function(*xs)


def _gradient_call(case: Sparse, contestant: str) -> Call:
    layout, (x, dy) = case.layout(), case.operands()
    if contestant == "tilemul":
        return lambda: tm.sampled_matmul(x.T, dy, layout).values
    if contestant == "numpy-gather":
        left, right = (a.reshape(case.batch, -1, case.block).transpose(1, 0, 2) for a in (x, dy))
        rows, cols = layout.rows, layout.cols
        return lambda: left[rows].swapaxes(1, 2) @ right[cols]
    if contestant == "torch-csr":
        sampled_addmm = importlib.import_module("torch").sparse.sampled_addmm
        ones = np.ones((layout.nblocks, *layout.block), x.dtype)
        pattern = _tensor(tm.BlockSparse(layout, ones).to_dense()).to_sparse_csr()
        a, b = _tensor(x).T, _tensor(dy).T
        return lambda: sampled_addmm(pattern, a.contiguous(), b.contiguous().T, beta=0)
    matmul = importlib.import_module(contestant.partition("-")[0]).matmul
    return lambda: matmul(x.T, dy)


def _sparse_peer_call(case: Sparse, w: tm.BlockSparse, x: Any, contestant: str) -> Call:
    """These peers keep the sparse operand on the left, so it is transposed for them, untimed."""
    left = w.T if case.product == "x@W" else w
    if contestant == "scipy-bsr":
        matrix = left.to_scipy()
    elif contestant == "torch-csr":
        matrix, x = _tensor(left.to_dense()).to_sparse_csr(), _tensor(x)
    else:
        layout = left.layout
        starts = np.searchsorted(layout.rows, np.arange(case.width // case.block + 1))
        parts = map(_tensor, (starts, layout.cols.copy(), left._resolved_values()))
        matrix, x = importlib.import_module("torch").sparse_bsr_tensor(*parts, w.shape), _tensor(x)
    return (lambda: matrix @ x) if case.product == "W@x" else (lambda: (matrix @ x.T).T)


def _sparse_call(case: Sparse, contestant: str) -> Call:
    values, x = case.operands()
    w: Any = tm.BlockSparse(case.layout(), values)
    if contestant.endswith(("-bsr", "-csr")):
        return _sparse_peer_call(case, w, x, contestant)
    w = w if contestant == "tilemul" else w.to_dense()
    a, b = {"W@x": (w, x), "x@W": (x, w), "x@W.T": (x, w.T)}[case.product]
    matmul = importlib.import_module(contestant.partition("-")[0]).matmul
    return lambda: matmul(a, b)


def prepare(case: Case, contestant: str) -> Call:
    """Build the operands, and return a call that allocates and computes the result."""
    library, _, variant = contestant.partition("-")
    if isinstance(case, _structured.Structured):
        return _structured.prepare(case, library, variant)
    if not isinstance(case, Sparse):
        return _dense_call(case, library, variant)
    return (_gradient_call if case.product == "x.T@dy" else _sparse_call)(case, contestant)


def seconds(call: Call, repeats: int) -> float:
    """The time of `repeats` calls together."""
    start = time.perf_counter()
    for _ in itertools.repeat(None, repeats):
        call()
    return time.perf_counter() - start


def to_numpy(result: Any) -> NDArray[Any]:
    return np.concatenate(result, None) if isinstance(result, list) else np.asarray(result)


def peak_flops(dtype: str) -> float:
    """The multiply-add rate. Integers are held to that of the float nearest in width, times the
    steps that a dot-product instruction takes at once."""
    width = as_dtype(dtype).itemsize // (2 if "complex" in dtype else 1)
    steps = max(4 // width, 1) if "int" in dtype else 1
    probe = "float64" if width == 8 else "float32"
    # Noise only ever lowers a sample, so the best so far stands.
    _peaks[probe] = max(_peaks.get(probe, 0), _native.peak_flops(probe))
    return steps * _peaks[probe]


def bandwidth(nbytes: int) -> float:
    """Bytes a second when reading this much over and over, from whichever cache holds it."""
    return float(_native.read_bandwidth(nbytes))
