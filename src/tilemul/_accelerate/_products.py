"""Plans a call of one of NumPy's products that the binding has found worth taking over."""

from __future__ import annotations

import string
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from functools import lru_cache
from types import TracebackType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilemul import _native, _patches
from tilemul._accelerate import _paths, _reordered
from tilemul._einsum import _path, _steps
from tilemul._native import Decision
from tilemul._ops._calls import CACHE, Runner
from tilemul._ops._einsum import CheckedEinsum, Einsum
from tilemul._ops._gemm import Gemm
from tilemul._rules import _labels, _types
from tilemul._rules._options import checked_order, result_order

# In the order of the binding's `Function`.
NAMES = "matmul", "matvec", "vecmat", "vecdot", "dot", "inner", "vdot", "tensordot", "einsum"
_KEYWORDS = {"tensordot": "axes", "vecdot": "axis"}
_DEFAULT_AXES = {"tensordot": 2, "vecdot": -1}
_DEPRECATES_STACKED_DOT = np.lib.NumpyVersion(np.__version__) >= "2.6.0"
_PACKAGES_OF_RULES = {"tilemul", "numpy", "opt_einsum", *sys.stdlib_module_names}

Array = NDArray[Any]
Kind = tuple[int, _types.DType, str]  # an array's rank and type, whose code tells `long long` apart

_numpys: dict[str, Callable[..., Any]] = {}


class NumpyCall(NamedTuple):
    """The spec that the binding makes of a call. None stands for an absent argument."""

    function: int  # its place in NAMES
    argument: Any  # the subscripts, the axes or the axis
    dtype: Any
    casting: Any
    order: Any
    optimize: Any
    stride_ranks: bytes | None  # calls that agree in these have results of one layout

    def plan(self, out: Array | None, *operands: Array) -> Runner:
        if self.casting not in (None, "safe", "same_kind"):
            return _declining(Decision.arguments)  # NumPy may warn, or refuse by the sizes
        is_dot = NAMES[self.function] == "dot"
        if _DEPRECATES_STACKED_DOT and is_dot and operands[0].ndim > 1 and operands[1].ndim > 2:
            return _declining(Decision.arguments)  # so that NumPy warns
        kinds, of_any_layout = tuple(map(_kind, operands)), self._replace(stride_ranks=None)
        sample = _sample(of_any_layout, None, kinds)
        dtypes = tuple([x.dtype for x in operands])
        is_object = not isinstance(sample, (np.ndarray, np.generic))
        if is_object or _types.needs_numpy(sample.dtype, dtypes, None):
            return _declining(Decision.type)
        if out is not None:
            if out.dtype != sample.dtype:
                return _declining(Decision.type)
            _sample(self, _kind(out), kinds)  # for what it raises
        if NAMES[self.function] == "einsum":
            return _einsum(self, out, operands, sample)
        return _pairwise(self, out, operands[0], operands[1], sample)


def _declining(decision: Decision) -> Runner:
    """A decision in place of a result makes the binding pass the call to NumPy."""
    return lambda *_: decision


def _kind(array: Array) -> Kind:
    return array.ndim, array.dtype, array.dtype.char


def _ask_numpy(call: NumpyCall, out: Array | None, operands: list[Array]) -> Any:
    """NumPy's rules differ from version to version, so its own result on a sample tells them."""
    name = NAMES[call.function]
    arguments: list[Any] = operands
    options = {"dtype": call.dtype, "casting": call.casting, "order": call.order, "out": out}
    if name == "einsum":
        arguments = [call.argument, *operands]
        options["optimize"] = _paths.as_given(call.optimize)
    elif name in _KEYWORDS:
        options[_KEYWORDS[name]] = call.argument
    return _numpys[name](*arguments, **{k: v for k, v in options.items() if v is not None})


@lru_cache(maxsize=1024)
def _sample(call: NumpyCall, out: Kind | None, kinds: tuple[Kind, ...]) -> Any:
    """NumPy's result for arrays of one element, which has the type of any other."""
    operands = [np.zeros((1,) * rank, dtype) for rank, dtype, _ in kinds]
    return _ask_numpy(call, out and np.zeros((1,) * out[0], out[1]), operands)


def _corner(call: NumpyCall, operands: tuple[Array, ...]) -> Any:
    """NumPy's result for two elements along each axis, which has the layout of the whole."""
    corners = [x[(slice(2),) * x.ndim] for x in operands]
    if NAMES[call.function] == "einsum" and (call.optimize is False or len(operands) == 1):
        # A sum over an empty axis spares its loops, which many labels would make long.
        unused = min(set(string.ascii_letters).difference(call.argument))
        call = call._replace(argument=f"{unused * 2},{call.argument}", optimize=False)
        corners.insert(0, np.empty((0, 0), bool))
    with np.errstate(all="ignore"):
        return _ask_numpy(call, None, corners)


def _axes_of(corner: Any) -> list[int]:
    """Its axes, outermost first. One of size 1 has the stride of the next one out."""
    strides, shape = corner.strides, corner.shape
    return sorted(range(corner.ndim), key=lambda axis: (-strides[axis], shape[axis] == 1))


def _einsum(call: NumpyCall, out: Array | None, operands: tuple[Array, ...], sample: Any) -> Runner:
    is_promoted = any(x.dtype.kind in "biu" and x.dtype != sample.dtype for x in operands)
    is_cast = call.dtype is not None and any(x.dtype != sample.dtype for x in operands)
    if call.optimize is not False and (is_promoted or is_cast):
        return _declining(Decision.type)  # each of NumPy's steps may then have a type of its own
    spec = Einsum(call.argument, sample.dtype.type, "unsafe", call.order, None, None)
    einsum = CheckedEinsum(spec, out, operands)
    inputs, output = einsum.equation.inputs, einsum.equation.output
    if len(inputs) == 1 and set(inputs[0]) == set(output):
        return _declining(Decision.view)
    if out is not None and out.shape != tuple(einsum.sizes[label] for label in output):
        return _declining(Decision.arguments)
    has_diagonal = any(len(set(labels)) < len(labels) for labels in inputs)
    if has_diagonal and checked_order(call.order) == "A":
        return _declining(Decision.arguments)  # NumPy may go by the order of the diagonal
    if out is None and checked_order(call.order) == "K" and len(output) > 1:
        einsum.axes = _axes_of(_corner(call, operands))
    elif out is None and not output and call.optimize is not False:
        example = sample if len(operands) == 1 else _corner(call, operands)
        einsum.unwraps_scalar = not isinstance(example, np.ndarray)
    if _steps.is_one_step(einsum.equation, _path.DEFAULT):
        return einsum.for_any_size(stretches_out=False)
    return _reordered.runner(einsum) if call.optimize is False else _declining(Decision.no_gain)


def _pairwise(call: NumpyCall, out: Array | None, a: Array, b: Array, sample: Any) -> Runner:
    name, argument = NAMES[call.function], call.argument
    if argument is None:
        argument = _DEFAULT_AXES.get(name)
    labels = getattr(_labels, name)(a.shape, b.shape, None if out is None else out.shape, argument)
    if call.stride_ranks is not None and checked_order(call.order) == "K":
        order: Any = _axes_of(_corner(call, (a, b)))
    else:
        order = result_order(call.order, (a, b))
    dtype, unwraps = np.dtype(sample.dtype.type), name != "tensordot"
    return Gemm(labels, dtype, order, unwraps_scalar=unwraps, stretches_out=True).plan(out, a, b)


def _reports_error(kind: str) -> bool:
    """Whether NumPy is set to report this kind of floating-point error."""
    return dict(np.geterr())[kind] != "ignore"


def is_refusal(kind: type[BaseException], trace: TracebackType | None) -> bool:
    """Whether the rules raised it, and not a signal handler that Python ran in their midst."""
    frames = (frame for frame, _ in traceback.walk_tb(trace))
    packages = {frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames}
    return issubclass(kind, (ValueError, TypeError, MemoryError)) and packages <= _PACKAGES_OF_RULES


def hook_products() -> ExitStack:
    """Until the result is closed."""

    def set_callbacks() -> None:
        _native.set_product_callbacks(
            CACHE.arrays, NumpyCall, _paths.follow, _reports_error, is_refusal
        )

    return _patches.NUMPY_PRODUCTS.apply(NAMES, _numpys, set_callbacks)
