"""The CPU as a `Device`: who runs each case there, and the machine's limits."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import tilemul as tm
from tilemul import _native
from tilemul._bench import _cases, _libraries, _suites
from tilemul._system._timing import wall_timer

SUITES = _suites.SUITES
timer = wall_timer

# Beyond these sizes a contestant is far too slow, or too large, ever to be its library's best.
_LONGEST_PLAIN_LOOP = 3e7
_MOST_CSR_ENTRIES = 1e7
_MOST_MASKED_TOKENS = 8192
_LARGEST_LOOPED_SIDE = 8

_peaks: dict[str, float] = {}


def describe() -> str:
    return "{cpu}, {isa}".format(**tm.config())


def _peers(case: _cases.Case) -> dict[str, bool]:
    """Those that can run this kind of case, and whether each applies to this one."""
    if isinstance(case, _cases.Listed):
        return {"numpy": True}
    if isinstance(case, _cases.Conv):
        return {"torch": True, "torch-channels-last": len(case.x) > 3}
    if isinstance(case, _cases.Grouped):
        return {"numpy-loop": not case.backward, "torch-loop": True, "torch": True}
    if isinstance(case, _cases.Attention):
        return {
            "torch-chunks": case.window is not None,
            "torch": case.window is None or case.tokens <= _MOST_MASKED_TOKENS,
            "numpy-chunks": not case.backward,
        }
    if isinstance(case, _cases.Sparse):
        is_sddmm = case.product == "x.T@dy"
        return {
            "numpy-gather": is_sddmm,
            "numpy": True,
            "scipy-bsr": not is_sddmm,
            "torch-bsr": not is_sddmm,
            "torch-csr": case.width**2 * case.density <= _MOST_CSR_ENTRIES,
            "tilemul-dense": True,
        }
    is_half, is_quantized = "float16" in case.dtype, isinstance(case, _cases.Quantized)
    peers = {"numpy-upcast": is_half, "numpy": not is_half}
    peers |= {"torch": not is_quantized, "torch-upcast": is_half}
    if isinstance(case, _cases.Einsum) and not is_half:
        peers["numpy-loop"] = math.prod(case.path_info().size_dict.values()) <= _LONGEST_PLAIN_LOOP
        peers["pytblis"] = len(case.shapes) == 2 and "int" not in case.dtype
    if isinstance(case, _cases.Matmul) and len(case.a) == len(case.b) == 2:
        is_layer = is_quantized or (case.dtype == "float32" and not isinstance(case, _cases.Gram))
        peers["onnxruntime"] = is_layer and find_spec("onnx") is not None
    if isinstance(case, _cases.Matmul) and len(case.a) == len(case.b) == 3:
        is_tiny = max(case.a[1:] + case.b[1:]) <= _LARGEST_LOOPED_SIDE
        peers["numba"] = is_tiny and case.a[0] == case.b[0] and case.dtype in ("float32", "float64")
    return peers


def contestants(case: _cases.Case) -> list[str]:
    peers = [name for name, applies in _peers(case).items() if applies]
    return [*(name for name in peers if find_spec(name.partition("-")[0])), "tilemul"]


def prepare(case: _cases.Case, contestant: str) -> Callable[[], Any]:
    function, operands = _libraries.product(case, contestant)
    return partial(function, *operands)


def peak_flops(dtype: str) -> float:
    """Integers are held to the rate of the float nearest in width, times the steps that a
    dot-product instruction takes at once."""
    width = _cases.as_dtype(dtype).itemsize // (2 if "complex" in dtype else 1)
    steps = max(4 // width, 1) if "int" in dtype else 1
    probe = "float64" if width == 8 else "float32"
    # Noise only ever lowers a sample, so the best so far stands.
    _peaks[probe] = max(_peaks.get(probe, 0), _native.peak_flops(probe))
    return steps * _peaks[probe]


def bandwidth(nbytes: int) -> float:
    """It reads this much over and over, from whichever cache holds it."""
    return float(_native.read_bandwidth(nbytes))
