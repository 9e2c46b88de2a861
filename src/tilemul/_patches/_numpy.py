"""The patches of NumPy. Its functions stay the same objects: binding/numpy_hooks replaces the
address at which Python calls each."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from tilemul import _native
from tilemul._system._warnings import warn


def replace_products(
    undoing: ExitStack,
    names: Sequence[str],
    replaced: dict[str, Callable[..., Any]],
    set_callbacks: Callable[[], None],
) -> None:
    """`names` are in the binding's order. `replaced` is filled with NumPy's functions, by name."""
    undoing.callback(_native.unhook_products)
    for index, name in enumerate(names):
        function = getattr(np, name, None)  # an older NumPy lacks some
        while hasattr(function, "__wrapped__") and not hasattr(function, "_implementation"):
            function = function.__wrapped__  # type: ignore[union-attr]
        if function is None:
            continue
        is_numpys = type(function) in (np.ufunc, type(np.concatenate)) and function.__name__ == name
        if is_numpys and _native.hook_product(index, function):
            replaced[name] = function
        else:
            warn(f"tilemul leaves numpy.{name} alone: something else has replaced it")
    _native.hook_dot_method()
    set_callbacks()
    _native.follow_blas_threads(sys.modules["numpy.linalg._umath_linalg"].__file__ or "")


def reuse_result_memory(undoing: ExitStack) -> None:
    """Large results of elementwise ufuncs get the memory of earlier ones, and no fresh pages."""
    undoing.callback(_native.stop_reusing_array_memory)
    _native.reuse_array_memory([x for x in vars(np).values() if type(x) is np.ufunc])
