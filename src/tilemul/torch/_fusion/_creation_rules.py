"""The rules of operators that cast a tensor, fill a new one, or overwrite one."""

from __future__ import annotations

import functools
from typing import Any

import torch

from tilemul.torch._fusion._builtins import query
from tilemul.torch._fusion._formulas import (
    elementwise,
    emit,
    fitting,
)
from tilemul.torch._fusion._graph import (
    Term,
    graph,
    row_axis,
    term,
)
from tilemul.torch._fusion._operators import overwrite, rule
from tilemul.torch._fusion._tensors import TracedTensor, view_of
from tilemul.torch._fusion._view_rules import sizes_in
from tilemul.torch._fusion._views import (
    Extents,
    View,
    memory_order,
    need,
)


def _cast(x: Any, dtype: torch.dtype, copy: bool = False) -> Any:
    if view_of(x).dtype is dtype and not copy:
        return x

    def formula(each: Term) -> Term:
        return term("not_equal", each, 0) if dtype is torch.bool else each

    return elementwise(formula, x, dtype=dtype, computed_in=torch.float32)


for _name in "float", "half", "bfloat16", "bool", "long":
    rule(_name)(functools.partial(_cast, dtype=getattr(torch, _name)))


@rule("type_as")
def _type_as(x: Any, other: Any) -> Any:
    return _cast(x, view_of(other).dtype)


@rule("type")
def _type(x: Any, dtype: Any) -> Any:
    need(type(dtype) is torch.dtype)
    return _cast(x, dtype)


@rule("cpu")
def _cpu(x: Any) -> Any:
    return _cast(x, view_of(x).dtype)


def _is_cpu(device: Any) -> bool:
    return device is None or (type(device) in (str, torch.device) and str(device) == "cpu")


@rule("to")
def _to(
    x: Any,
    *args: Any,
    dtype: Any = None,
    device: Any = None,
    non_blocking: Any = False,
    copy: Any = False,
) -> Any:
    need(_is_cpu(device))
    for each in args:
        if type(each) is TracedTensor:
            dtype = each.view.dtype
        elif type(each) is torch.dtype:
            dtype = each
        else:
            need(_is_cpu(each))
    return _cast(x, dtype or view_of(x).dtype, copy)


def _filled(shape: Extents, value: Any, dtype: Any, device: Any, order: Any = None) -> View:
    need(_is_cpu(device))
    out = graph().new(shape, dtype or query(torch.get_default_dtype), order)
    return emit(out, row_axis(out), fitting(value, out.dtype))


def _full_like(input: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> View:
    view = view_of(input)
    return _filled(
        view.shape, fill_value, dtype or view.dtype, device, memory_order(view.shape, [view])
    )


def _factories(name: str, value: float) -> None:
    def new(*size: Any, dtype: Any = None, device: Any = None) -> View:
        need(size)
        return _filled(sizes_in(size), value, dtype, device)

    def new_of(x: Any, *size: Any, dtype: Any = None, device: Any = None) -> View:
        view = view_of(x)  # which checks its device
        return new(*size, dtype=dtype or view.dtype, device=device)

    rule(name)(new)
    rule(f"new_{name}")(new_of)
    rule(f"{name}_like")(functools.partial(_full_like, fill_value=value))


_factories("zeros", 0.0)
_factories("ones", 1.0)
rule("full_like")(_full_like)


@rule("full")
def _full(size: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> View:
    need(dtype or type(fill_value) is float)
    return _filled(sizes_in([size]), fill_value, dtype, device)


@rule("copy_")
def _copy(x: Any, other: Any) -> Any:
    need(view_of(x).dtype is view_of(other).dtype)
    return overwrite(x, other.alias(other.view.expanded(x.view.shape)))
