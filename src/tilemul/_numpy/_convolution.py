"""`convolve` and `correlate`."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilemul import _native
from tilemul._ops._calls import CACHE
from tilemul._ops._filter import Filter
from tilemul._rules import _types
from tilemul._rules._geometry import Shape
from tilemul._rules._operands import plain_array

Array = NDArray[Any]

MODES = "valid", "same", "full"


def _operands(name: str, a: ArrayLike, v: ArrayLike, mode: Any) -> tuple[Array, Array]:
    if not isinstance(mode, str) or mode not in MODES:
        raise ValueError(f"{name}: mode must be one of {MODES}, not {mode!r}")
    a, v = (x if x.ndim else x[None] for x in map(plain_array, (a, v)))
    if a.ndim != v.ndim:
        raise ValueError(f"{name}: a has shape {a.shape}, and v needs as many axes, not {v.shape}")
    if not (a.size and v.size):
        raise ValueError(f"{name}: {'v' if a.size else 'a'} cannot be empty")
    excess = [n - k for n, k in zip(a.shape, v.shape, strict=True)]
    if mode == "valid" and min(excess) < 0 < max(excess):
        raise ValueError(
            f"{name}: with mode='valid', a or v must be at least as large as the other along every "
            f"axis, but their shapes are {a.shape} and {v.shape}"
        )
    return a, v


def _part_of_full(a: Shape, v: Shape, mode: str, correlates: bool) -> tuple[Shape, Shape]:
    """Where the result starts in the full one, and its shape."""
    if mode == "full":
        return (0,) * len(a), tuple([n + k - 1 for n, k in zip(a, v, strict=True)])
    if mode == "valid":
        pairs = [*zip(a, v, strict=True)]
        return tuple([min(x) - 1 for x in pairs]), tuple([abs(n - k) + 1 for n, k in pairs])
    if len(a) == 1 and a < v:  # NumPy keeps the longer length, and SciPy the first
        return ((a[0] - 1 + correlates) // 2,), v
    return tuple([(k - 1) // 2 for k in v]), a


def _tap_by_tap(out: Array, x: Array, w: Array, before: Shape) -> Array:
    """For the types that have no kernel, and for a tap that must not meet the padding's zeros."""
    sums = np.zeros(out.shape, _types.without_half(out.dtype))
    x, w = x.astype(sums.dtype, copy=False), w.astype(sums.dtype, copy=False)
    with np.errstate(all="ignore"):
        for tap in np.ndindex(w.shape):
            shifts = [t - padding for t, padding in zip(tap, before, strict=True)]
            spans = [
                (max(-shift, 0), max(min(size, n - shift), -shift, 0), shift)
                for size, n, shift in zip(out.shape, x.shape, shifts, strict=True)
            ]
            terms = x[tuple([slice(i + shift, j + shift) for i, j, shift in spans])]
            sums[tuple([slice(i, j) for i, j, _ in spans])] += terms * w[(*tap, None)]
        out[...] = sums
    return out


def filtered(a: Array, v: Array, mode: str, correlates: bool, conjugates: bool) -> Array:
    """Of operands that have been checked. The window slides over the larger of them."""
    dtype = _types.result_type((a.dtype, v.dtype), None, None, "same_kind")
    starts, shape = _part_of_full(a.shape, v.shape, mode, correlates)
    a, v = (x if x.dtype.isnative else x.astype(x.dtype.newbyteorder()) for x in (a, v))
    conjugates = conjugates and v.dtype.kind in "cO"
    x, w, flips = a, v, not correlates
    if v.size > a.size:
        x = np.flip(v) if correlates else v
        x, w, flips, conjugates = x.conj() if conjugates else x, a, True, False
    before = tuple([k - 1 - start for k, start in zip(w.shape, starts, strict=True)])
    out = np.empty(shape, dtype)
    if _types.needs_numpy(dtype, (a.dtype, v.dtype), None) or not (
        mode == "valid" or _native.are_finite(w)
    ):
        w = np.flip(w) if flips else w
        return _tap_by_tap(out, x, w.conj() if conjugates else w, before)
    CACHE.arrays(out, 1, 0, Filter(before, dtype, "constant", 0, flips, conjugates), x, w)
    return out


def convolve(a: ArrayLike, v: ArrayLike, mode: str = "full") -> Array:
    """Convolve two arrays, as `numpy.convolve` does for one axis and `scipy.signal` for more.

    The sums are direct, without an FFT. The result has the type that `matmul` would give.

    Args:
        a: The signal or image.
        v: The filter, with as many axes as `a`. It can slide along at most six of them.
        mode: Which part of the result to return.

            - `"full"`: every position at which the two overlap at all.
            - `"valid"`: the positions at which one lies wholly inside the other.
            - `"same"`: the middle of the full result. With one axis it is as long as the longer
              operand, as in NumPy. With more it has the shape of `a`, as in SciPy.

    Returns:
        A new array.

    Examples:
        >>> tm.convolve([1, 2, 3], [1, 10]).tolist()
        [1, 12, 23, 30]
        >>> tm.convolve(np.ones((8, 8)), np.ones((3, 3)), "same").shape
        (8, 8)
    """
    return filtered(*_operands("convolve", a, v, mode), mode, correlates=False, conjugates=False)


def correlate(a: ArrayLike, v: ArrayLike, mode: str = "valid") -> Array:
    """Correlate two arrays, as `numpy.correlate` does for one axis and `scipy.signal` for more.

    It is `convolve` with `v` reversed and conjugated.

    Args:
        a: The signal or image.
        v: The template, with as many axes as `a`.
        mode: `"valid"`, `"same"` or `"full"`, as in `convolve`. The default is NumPy's; that of
            `scipy.signal.correlate` is `"full"`.

    Returns:
        A new array.

    Examples:
        >>> tm.correlate([1, 2, 3], [1, 10]).tolist()
        [21, 32]
    """
    return filtered(*_operands("correlate", a, v, mode), mode, correlates=True, conjugates=True)
