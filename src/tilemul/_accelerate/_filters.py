"""Stand-ins for the C functions in which NumPy's and SciPy's filters end.

Each takes that function's arguments, of which the binding has seen that the first two are plain
arrays and not empty. It returns the result, or else the decision that leaves the call to its
library. The functions are private, so each stand-in is first tried on a small sample.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilemul import _native
from tilemul._accelerate._products import NAMES, is_refusal
from tilemul._native import Decision, FilterLibrary
from tilemul._numpy._convolution import MODES, filtered
from tilemul._ops._calls import CACHE
from tilemul._ops._filter import Filter
from tilemul._rules._geometry import Shape

Array = NDArray[Any]

_SIGNAL_TYPES, _IMAGE_TYPES = "bBhHiIlLqQfdFD", "?bBhHiIlLqQfd"
# SciPy's numbers for the borders. Those for the modes are their places in `MODES`.
_SIGNAL_BORDERS = {0: "constant", 4: "reflect", 8: "wrap"}
_IMAGE_BORDERS = "nearest", "wrap", "reflect", "mirror", "constant"
_EPSILON, _LARGEST_FLOAT32 = float(np.finfo("d").eps), float(np.finfo("f").max)
# SciPy skips the zeros of an image's filter, and takes as long for a tap as we do for so many.
_TAPS_PER_NONZERO = 8

remarks: dict[str, str] = {}  # by function, if the latest patch left it alone


def _common_type(a: Array, b: Array, codes: str) -> np.dtype[Any] | None:
    are_known = all(x.dtype.char in codes + "?" and x.dtype.isnative for x in (a, b))
    dtype = np.promote_types(a.dtype, b.dtype) if are_known else None
    return dtype if dtype is not None and dtype.char in codes else None


def _is_real(fill: Any) -> bool:
    """Whether it is a number that each floating-point type holds, or a NaN or an infinity."""
    is_number = isinstance(fill, (int, float, np.integer, np.floating))
    return is_number and not _LARGEST_FLOAT32 < abs(np.asarray(fill).item()) < math.inf


def _as_key(fill: Any) -> float:
    """A NaN finds its plan again only if it is the same object."""
    return math.nan if math.isnan(fill) else float(fill)


def _numpys(a: Array, v: Array, mode: Any, conjugates: bool) -> Any:
    mode = MODES[mode] if type(mode) is int and 0 <= mode < len(MODES) else mode
    is_usual = a.ndim == v.ndim == 1 and (conjugates or a.size >= v.size)
    if not (is_usual and type(mode) is str and mode in MODES):
        return Decision.arguments
    if (dtype := _common_type(a, v, _SIGNAL_TYPES + "e")) is None:
        return Decision.type
    if not _native.are_finite(v if v.size <= a.size else a):
        return Decision.range
    result = filtered(a, v, mode, correlates=True, conjugates=conjugates)
    # Equal types may have different codes, as C's int and long do on Windows.
    return _finite_if_mixed(result if result.dtype.char == dtype.char else result.astype(dtype))


def _finite_if_mixed(result: Array) -> Any:
    """Libraries differ in which parts of a complex product an infinity turns into NaNs."""
    return Decision.range if result.dtype.kind == "c" and not _native.are_finite(result) else result


def _run(spec: Filter, out: Array, x: Array, w: Array) -> Any:
    return _finite_if_mixed(CACHE.arrays(out, 1, 0, spec, x, w))


def _correlate_nd(x: Array, w: Array, out: Any, mode: Any) -> Any:
    """Unless the mode is "valid", x already has the zeros that follow it."""
    if not (x.ndim == w.ndim > 0 and mode in (0, 1, 2) and type(out) is np.ndarray):
        return Decision.arguments
    shape = (
        x.shape
        if MODES[mode] == "full"
        else tuple([n - k + 1 for n, k in zip(x.shape, w.shape, strict=True)])
    )
    if out.shape != shape or out.dtype != x.dtype or not out.flags.writeable:
        return Decision.arguments
    if (dtype := _common_type(x, w, _SIGNAL_TYPES)) is None:
        return Decision.type
    before = tuple([(0, k // 2, k - 1)[mode] for k in w.shape])
    out = out if out.dtype == dtype else np.empty(shape, dtype)
    return _run(Filter(before, dtype, "constant", 0, False, True), out, x, w)


def _convolve_2d(x: Array, w: Array, flips: Any, mode: Any, border: Any, fill: Any) -> Any:
    if not (x.ndim == w.ndim == 2 and mode in (0, 1, 2) and border in _SIGNAL_BORDERS):
        return Decision.arguments
    if (dtype := _common_type(x, w, _SIGNAL_TYPES)) is None:
        return Decision.type
    shape = tuple([n + (mode - 1) * (k - 1) for n, k in zip(x.shape, w.shape, strict=True)])
    if min(shape) < 1 or not _is_real(fill) or (fill != 0 and dtype.kind not in "fc"):
        return Decision.arguments
    before = tuple([(0, (k - 1 + bool(flips)) // 2, k - 1)[mode] for k in w.shape])
    spec = Filter(before, dtype, _SIGNAL_BORDERS[border], _as_key(fill), bool(flips), False)
    return _run(spec, np.empty(shape, dtype), x, w)


def _objection(x: Array, w: Array, out: Any, mode: Any, fill: Any, origins: Shape) -> Any:
    """To one of scipy.ndimage's filters."""
    if type(out) is not np.ndarray:
        return Decision.foreign
    is_usual = out.shape == x.shape and out.flags.writeable and x.ndim == w.ndim == len(origins)
    if not (is_usual and _is_real(fill) and mode in range(len(_IMAGE_BORDERS))):
        return Decision.arguments
    # A filter that is longer than the array meets borders that differ between SciPy's versions.
    if not all(isinstance(n, (int, np.integer)) for n in origins) or any(
        np.greater(w.shape, x.shape)
    ):
        return Decision.arguments
    # An integer result is truncated, which would turn a difference in rounding into one of 1.
    are_known = x.dtype.char in _IMAGE_TYPES and out.dtype.char in "fd" and w.dtype.char == "d"
    if not (are_known and x.dtype.isnative and out.dtype.isnative and w.dtype.isnative):
        return Decision.type
    return None if _native.are_finite(w) else Decision.range


def _filter_image(x: Array, w: Array, out: Array, mode: int, fill: Any, origins: Shape) -> Any:
    """SciPy sums in float64, whatever the types."""
    before = tuple([k // 2 + int(origin) for k, origin in zip(w.shape, origins, strict=True)])
    spec = Filter(before, w.dtype, _IMAGE_BORDERS[mode], _as_key(fill), False, False)
    if not np.may_share_memory(x, out):
        CACHE.arrays(out, 1, 0, spec, x, w)
    elif x.__array_interface__ == out.__array_interface__:  # as in each later pass of a Gaussian
        np.copyto(out, CACHE.arrays(np.empty_like(out), 1, 0, spec, x, w))
    else:
        return Decision.overlap
    return None


def _correlate_image(x: Array, w: Array, out: Any, mode: Any, fill: Any, origins: Any) -> Any:
    if objection := _objection(x, w, out, mode, fill, tuple(origins)):
        return objection
    # SciPy leaves out tiny weights, and so a NaN that lies under one.
    counts = np.abs(w) > _EPSILON
    if (nonzeros := np.count_nonzero(counts)) < w.size:
        if _TAPS_PER_NONZERO * nonzeros < w.size:
            return Decision.no_gain
        if not (math.isfinite(fill) and (x.dtype.kind != "f" or _native.are_finite(x))):
            return Decision.range
        w = w * counts
    return _filter_image(x, w, out, mode, fill, tuple(origins))


def _correlate_lines(
    x: Array, w: Array, axis: Any, out: Any, mode: Any, fill: Any, origin: Any
) -> Any:
    if w.ndim != 1 or type(axis) is not int or axis not in range(x.ndim):
        return Decision.arguments
    along = [i == axis for i in range(x.ndim)]
    shape, origins = [w.size if y else 1 for y in along], tuple([origin if y else 0 for y in along])
    if objection := _objection(x, w.reshape(shape), out, mode, fill, origins):
        return objection
    return _filter_image(x, _as_scipy_mirrors(w).reshape(shape), out, mode, fill, origins)


def _as_scipy_mirrors(w: Array) -> Array:
    """If an odd number of weights is nearly even or odd, SciPy takes their first half for both."""
    half = w.size // 2
    for sign in (1, -1) if w.size % 2 else ():
        mirrored = sign * w[:half][::-1]
        with np.errstate(all="ignore"):
            if np.abs(w[half + 1 :] - mirrored).max(initial=0) <= _EPSILON:
                return np.concatenate([w[: half + 1], mirrored])
    return w


class _Function(NamedTuple):
    shown: str  # in the report
    module: str
    name: str
    ours: Callable[..., Any]
    # From a matrix, a kernel of even sides, and an array like the first, to a sample's arguments.
    sample: Callable[[Array, Array, Array], tuple[Any, ...]]


_NUMPY = "numpy._core.multiarray" if np.__version__ >= "2" else "numpy.core.multiarray"
_SIGNAL, _IMAGE = "scipy.signal._sigtools", "scipy.ndimage._nd_image"
FUNCTIONS = (
    _Function(
        *("convolve", _NUMPY, "correlate", functools.partial(_numpys, conjugates=False)),
        lambda x, w, _: (x[0], w[0], "same"),
    ),
    _Function(
        *("correlate", _NUMPY, "correlate2", functools.partial(_numpys, conjugates=True)),
        lambda x, w, _: (w[0], x[0], "same"),
    ),
    _Function(
        *("signal.correlate", _SIGNAL, "_correlateND", _correlate_nd),
        lambda x, w, out: (x, w, out[1:, 3:].copy(), 1),
    ),
    _Function(
        *("signal.convolve2d", _SIGNAL, "_convolve2d", _convolve_2d),
        lambda x, w, _: (x, w, 1, 1, 4, 0),
    ),
    _Function(
        *("ndimage.correlate", _IMAGE, "correlate", _correlate_image),
        lambda x, w, out: (x, w, out, 3, 0.0, [0, -1]),
    ),
    _Function(
        *("ndimage.correlate1d", _IMAGE, "correlate1d", _correlate_lines),
        lambda x, w, out: (x, w[0], 1, out, 2, 0.0, 1),
    ),
)
LIBRARIES = {
    _NUMPY: FilterLibrary.numpy,
    _SIGNAL: FilterLibrary.signal,
    _IMAGE: FilterLibrary.ndimage,
}
FIRST_NUMBER = len(NAMES) + 1  # by which the report knows them, after the sparse product


def _or_decision(ours: Callable[..., Any], *arguments: Any) -> Any:
    """Nothing has been written when one of these is raised."""
    try:
        return ours(*arguments)
    except Exception as error:
        if not is_refusal(type(error), error.__traceback__):
            raise
        return Decision.memory if isinstance(error, MemoryError) else Decision.arguments


@functools.cache
def _gives_their_result(function: _Function, theirs: Callable[..., Any]) -> bool:
    x, w = np.arange(30.0).reshape(5, 6) ** 2, np.arange(1.0, 9).reshape(2, 4)
    results = []
    for run in theirs, function.ours:
        result = run(*function.sample(x, w, out := np.zeros_like(x)))
        results.append((out if result is None else result).tolist())
    return bool(results[0] == results[1])


def stand_ins_for(module: Any) -> dict[tuple[Any, str], Any]:
    stand_ins = {}
    for number, function in enumerate(FUNCTIONS, FIRST_NUMBER):
        if function.module != module.__name__:
            continue
        try:
            theirs = getattr(module, function.name)
            fits = type(theirs) is type(len) and _gives_their_result(function, theirs)
        except Exception:  # whatever another version may raise
            fits = False
        remarks.pop(function.shown, None)
        if fits:
            ours = functools.partial(_or_decision, function.ours)
            stand_in = _native.filter_stand_in(theirs, ours, number, LIBRARIES[function.module])
            stand_ins[module, function.name] = stand_in
        else:
            remarks[function.shown] = (
                f"{function.shown} is left alone, and unseen: it does not fit."
            )
    return stand_ins
