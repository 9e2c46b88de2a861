"""The rules for a call of NumPy's that the binding has found worth taking."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilemul import _native
from tilemul._einsum import _path
from tilemul._native import Verdict
from tilemul._numpy import _dense
from tilemul._numpy._einsum import as_function
from tilemul._planning._calls import CACHE, Runner
from tilemul._planning._einsum import Einsum, Options
from tilemul._rules import _forms, _types
from tilemul._system._warnings import warn

# In the order of the binding's `Function`.
NAMES = "matmul", "matvec", "vecmat", "vecdot", "dot", "inner", "vdot", "tensordot", "einsum"
_KEYWORDS = {"tensordot": "axes", "vecdot": "axis"}

Array = NDArray[Any]
Kind = tuple[int, _types.DType, str]  # an array's rank and type, whose code tells `long long` apart

_numpys: dict[str, Callable[..., Any]] = {}


class Given(NamedTuple):
    """As the binding passes it. None stands for an absent argument."""

    describe: Any
    function: int
    argument: Any  # the subscripts, the axes or the axis
    dtype: Any
    casting: Any
    order: Any
    optimize: Any


def _declining(verdict: Verdict) -> Runner:
    return lambda *_: verdict


def _kind(array: Array) -> Kind:
    return array.ndim, array.dtype, array.dtype.char


def _optimize(optimize: Any, operands: int) -> Any:
    """For a sample, which needs no search. The binding has made a tuple of any path."""
    if optimize in (True, "greedy", "optimal"):
        return ["einsum_path", *[(0, 1)[:operands]] * max(operands - 1, 1)]
    is_path = isinstance(optimize, tuple) and optimize[:1] == ("einsum_path",)
    return list(optimize) if is_path else optimize


@lru_cache(maxsize=1024)
def _sample(given: Given, out: Kind | None, kinds: tuple[Kind, ...]) -> Any:
    """NumPy's result for arrays of one element: its rules differ from version to version."""
    name = NAMES[given.function]
    arguments: list[Any] = [np.zeros((1,) * rank, dtype) for rank, dtype, _ in kinds]
    options = {"dtype": given.dtype, "casting": given.casting, "order": given.order}
    if out is not None:
        options["out"] = np.zeros((1,) * out[0], out[1])
    if name == "einsum":
        arguments.insert(0, given.argument)
        options["optimize"] = _optimize(given.optimize, len(kinds))
    elif name in _KEYWORDS:
        options[_KEYWORDS[name]] = given.argument
    return _numpys[name](*arguments, **{k: v for k, v in options.items() if v is not None})


def _ends_in_array(einsum: Einsum) -> bool:
    """Along a path, NumPy's last step decides whether a number comes as an array of rank 0."""
    last, shapes = einsum.steps[-1], [*einsum.shapes, *(step.shape for step in einsum.steps)]
    labels = sorted(set().union(*last.equation.inputs))
    arguments: list[Any] = []
    for read, term in zip(last.reads, last.equation.inputs, strict=True):
        arguments += np.zeros([min(n, 2) for n in shapes[read]]), list(map(labels.index, term))
    return isinstance(_numpys["einsum"](*arguments, [], optimize=True), np.ndarray)


def _einsum(given: Given, out: Array | None, operands: tuple[Array, ...], sample: Any) -> Runner:
    is_promoted = any(x.dtype.kind in "biu" and x.dtype != sample.dtype for x in operands)
    is_cast = given.dtype is not None and any(x.dtype != sample.dtype for x in operands)
    if given.optimize is not False and (is_promoted or is_cast):
        return _declining(Verdict.type)  # each of NumPy's steps may then have a type of its own
    is_ours_to_order = given.optimize in (False, True, "greedy")
    strategy = None if is_ours_to_order else _path.strategy(given.optimize)
    options = Options(given.argument, sample.dtype.type, "unsafe", given.order, strategy, None)
    einsum = Einsum(options, out, operands)
    inputs, output = einsum.equation.inputs, einsum.equation.output
    if len(inputs) == 1 and set(inputs[0]) == set(output):
        return _declining(Verdict.view)
    if out is not None and out.shape != tuple(einsum.sizes[label] for label in output):
        return _declining(Verdict.arguments)
    if out is None and not output and given.optimize is not False and _ends_in_array(einsum):
        return lambda _, alpha, beta, *arrays: CACHE.arrays(
            np.empty_like(sample), alpha, beta, given, *arrays
        )
    return einsum.for_any_size(False) if einsum.is_native() else as_function(einsum)


def _pairwise(given: Given, out: Array | None, a: Array, b: Array, sample: Any) -> Runner:
    name, argument = NAMES[given.function], given.argument
    if name == "tensordot":
        argument = _forms.summed_axes(2 if argument is None else argument)
    elif name == "vecdot" and argument is None:
        argument = -1
    options = None, getattr(_forms, name), argument, sample.dtype.type, "unsafe", given.order
    return _dense.describe(options, out, a, b)


def _describe(fields: tuple[Any, ...], out: Array | None, *operands: Array) -> Runner:
    given = Given(*fields)
    if given.casting not in (None, "safe", "same_kind"):  # NumPy may warn, or refuse by the sizes
        return _declining(Verdict.arguments)
    kinds = tuple(map(_kind, operands))
    sample = _sample(given, None, kinds)
    dtypes = tuple([x.dtype for x in operands])
    if not isinstance(sample, (np.ndarray, np.generic)):  # an object
        return _declining(Verdict.type)
    if _types.needs_numpy(sample.dtype, dtypes, None):
        return _declining(Verdict.type)
    if out is not None:
        if out.dtype != sample.dtype:
            return _declining(Verdict.type)
        _sample(given, _kind(out), kinds)  # for what it raises
    if NAMES[given.function] == "einsum":
        return _einsum(given, out, operands, sample)
    return _pairwise(given, out, operands[0], operands[1], sample)


def _would_warn(result: Any, has_underflowed: bool, has_overflowed: bool) -> bool:
    """Flags also rise in lanes that are thrown away, so only NumPy's own run can tell for sure."""
    modes = np.geterr()
    if result.dtype.kind in "iu":
        return False
    if has_underflowed and modes["under"] != "ignore":
        return True
    is_heeded = has_overflowed and {modes["over"], modes["invalid"]} != {"ignore"}
    return is_heeded and not np.isfinite(result).all()


def take_over(note: Callable[[int, Verdict, Any, list[Any], int, float], None]) -> None:
    """`note` hears of the calls, or of a sample of them."""
    for index, name in enumerate(NAMES):
        function = getattr(np, name, None)  # an older NumPy lacks some
        while hasattr(function, "__wrapped__") and not hasattr(function, "_implementation"):
            function = function.__wrapped__  # type: ignore[union-attr]
        if function is None:
            continue
        is_numpys = type(function) in (np.ufunc, type(np.concatenate)) and function.__name__ == name
        if is_numpys and _native.take_over(index, function):
            _numpys[name] = function
        else:
            warn(f"tilemul leaves numpy.{name} alone: something else has replaced it")
    _native.take_over_dot_method(np.ndarray.dot)
    _native.serve_with(CACHE.arrays, _describe, _would_warn, note)
