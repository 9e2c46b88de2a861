"""The rules of elementwise and row-wise operators, each as a formula over rows."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tilemul.torch._fusion._builtins import query, stands_for
from tilemul.torch._fusion._graph import (
    FLOATS,
    LOADED,
    Rows,
    Term,
    constant,
    graph,
    load,
    row_axis,
    term,
)
from tilemul.torch._fusion._operators import call, overwrite, rule
from tilemul.torch._fusion._sizes import Size, same
from tilemul.torch._fusion._tensors import TracedTensor, view_of
from tilemul.torch._fusion._view_rules import sizes_in
from tilemul.torch._fusion._views import Extents, View, broadcast_shape, memory_order, need

_LARGEST_FLOAT32 = torch.finfo(torch.float32).max


def _number(x: Any) -> Any:
    if type(x) is Size:
        return x
    need(isinstance(x, (int, float, np.integer, np.floating)))
    need(not _LARGEST_FLOAT32 < abs(x := float(x)) < math.inf)
    return x


def _fitting(value: Any, dtype: torch.dtype) -> Term:
    """PyTorch refuses to fill a tensor with a number that overflows its type."""
    number = _number(int(value) if type(value) is Size else value)
    need(dtype is torch.bool or not torch.finfo(dtype).max < abs(number) < math.inf)
    return constant(float(number != 0) if dtype is torch.bool else number).rounded(dtype)


@functools.cache
def _promoted(*kinds: tuple[torch.dtype, bool]) -> torch.dtype:
    """Tensors of no axes count only if no other is of a floating-point type."""
    floats = [kind for kind in kinds if kind[0].is_floating_point]
    need(floats and all(dtype in LOADED for dtype, _ in kinds))
    with_axes = [kind for kind in floats if kind[1]]
    return functools.reduce(torch.promote_types, [dtype for dtype, _ in with_axes or floats])


def float_type(*operands: Any) -> torch.dtype:
    return _promoted(
        *[(x.view.dtype, x.view.rank > 0) for x in operands if type(x) is TracedTensor]
    )


def _emit(out: View, axis: int, formula: Term) -> View:
    graph().add(
        Rows(out.with_last(axis) if out.rank else out.unsqueezed(0), formula.rounded(out.dtype))
    )
    return out


def _rows_of(view: View, shape: Extents, axis: int) -> Term:
    """Broadcast to this shape, but for a row of one element."""
    padded = view.like(
        (1,) * (len(shape) - view.rank) + view.shape, (0,) * (len(shape) - view.rank) + view.strides
    )
    if not shape:
        return load(view.unsqueezed(0))
    length = 1 if same(padded.shape[axis], 1) else shape[axis]
    return load(padded.expanded((*shape[:axis], length, *shape[axis + 1 :])).with_last(axis))


def elementwise(
    formula: Callable[..., Term],
    *operands: Any,
    dtype: torch.dtype | None = None,
    computed_in: torch.dtype | None = None,
    is_contiguous: bool = False,
) -> View:
    computed_in = computed_in or dtype or float_type(*operands)
    views = [x.view for x in operands if type(x) is TracedTensor]
    shape = broadcast_shape(*[view.shape for view in views])
    order = None if is_contiguous else memory_order(shape, views)
    out = graph().new(shape, dtype or computed_in, order)
    axis = row_axis(out)
    terms = [
        _rows_of(x.view, shape, axis).rounded(computed_in)
        if type(x) is TracedTensor
        else constant(_number(x))
        for x in operands
    ]
    return _emit(out, axis, formula(*terms))


def _unary(names: str, formula: Callable[[Term], Term]) -> None:
    rule(names)(lambda input: elementwise(formula, input))


for _name in [
    "abs",
    "exp",
    "log",
    "sqrt",
    "rsqrt",
    "tanh",
    "sigmoid",
    "erf",
    "sin",
    "cos",
    "relu",
    "silu",
]:
    _unary(_name, functools.partial(term, _name))
_unary("neg negative __neg__", functools.partial(term, "negate"))
_unary("square", lambda x: x * x)
_unary("reciprocal", lambda x: constant(1.0) / x)


@rule("gelu")
def _gelu(input: Any, approximate: str = "none") -> View:
    need(approximate in ("none", "tanh"))
    return elementwise(lambda x: term("gelu_tanh" if approximate == "tanh" else "gelu", x), input)


@rule("leaky_relu")
def _leaky_relu(input: Any, negative_slope: Any = 0.01) -> View:
    need(type(negative_slope) is not TracedTensor)
    return elementwise(
        lambda x, k: term("where", term("less", 0, x), x, x * k), input, negative_slope
    )


def _binary(names: str, instruction: str, is_reflected: bool = False) -> None:
    def formula(a: Term, b: Term) -> Term:
        return term(instruction, *((b, a) if is_reflected else (a, b)))

    rule(names)(lambda input, other: elementwise(formula, input, other))


_binary("mul multiply __mul__ __rmul__", "multiply")
_binary("div divide true_divide __truediv__ __div__", "divide")


def _sum_or_difference(names: str, instruction: str, is_reflected: bool = False) -> None:
    @rule(names)
    def apply(input: Any, other: Any, *, alpha: Any = 1) -> View:
        def formula(a: Term, b: Term) -> Term:
            a, b = (b, a) if is_reflected else (a, b)
            return term(instruction, a, b if alpha == 1 else b * _number(alpha))

        kinds = [x.view.dtype if type(x) is TracedTensor else type(x) for x in (input, other)]
        need(instruction == "add" or not {bool, torch.bool} & set(kinds))
        return elementwise(formula, input, other)


_sum_or_difference("add __add__ __radd__", "add")
_sum_or_difference("sub subtract __sub__", "subtract")
_sum_or_difference("rsub", "subtract", is_reflected=True)


for _name in "maximum", "minimum":
    rule(_name)(
        lambda input, other, name=_name: (
            view_of(other) and elementwise(functools.partial(term, name), input, other)
        )
    )

_POWERS: dict[float, Callable[[Term], Term]] = {
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: term("sqrt", x),
    -0.5: lambda x: term("rsqrt", x),
    -1: lambda x: constant(1.0) / x,
}


@rule("pow")
def _pow(input: Any, exponent: Any) -> View:
    need(type(exponent) is not TracedTensor and exponent in _POWERS)
    return elementwise(_POWERS[exponent], input)


@rule("clamp clip")
def _clamp(input: Any, min: Any = None, max: Any = None) -> View:
    need(min is not None or max is not None)
    dtype = float_type(input)

    def formula(x: Term) -> Term:
        x = x if min is None else term("maximum", x, _fitting(min, dtype))
        return x if max is None else term("minimum", x, _fitting(max, dtype))

    return elementwise(formula, input)


rule("clamp_min")(lambda input, min: _clamp(input, min))
rule("clamp_max")(lambda input, max: _clamp(input, None, max))


@rule("hardtanh")
def _hardtanh(input: Any, min_val: Any = -1.0, max_val: Any = 1.0) -> View:
    need(_number(min_val) <= _number(max_val))
    return _clamp(input, min_val, max_val)


def _comparison(names: str, instruction: str, is_reflected: bool = False) -> None:
    @rule(names)
    def compare(input: Any, other: Any) -> View:
        dtype = float_type(input, other)

        def formula(*sides: Term) -> Term:
            return term(
                instruction, *[x.rounded(dtype) for x in sides[:: -1 if is_reflected else 1]]
            )

        return elementwise(formula, input, other, dtype=torch.bool, computed_in=dtype)


_comparison("eq __eq__", "equal")
_comparison("ne __ne__", "not_equal")
_comparison("lt __lt__", "less")
_comparison("le __le__", "less_equal")
_comparison("gt __gt__", "less", is_reflected=True)
_comparison("ge __ge__", "less_equal", is_reflected=True)


@rule("logical_not __invert__")
def _not(input: Any) -> View:
    need(view_of(input).dtype is torch.bool)
    return elementwise(lambda x: term("equal", x, 0), input, dtype=torch.bool)


@rule("masked_fill")
def _masked_fill(input: Any, mask: Any, value: Any) -> View:
    need(view_of(mask).dtype is torch.bool)
    filling = _fitting(value, float_type(input))
    return elementwise(lambda x, m: term("where", m, filling, x), input, mask, is_contiguous=True)


@rule("where")
def _where(condition: Any, input: Any, other: Any) -> View:
    need(view_of(condition).dtype is torch.bool)
    dtype = float_type(input, other)
    for x in input, other:
        need(type(x) is TracedTensor or _fitting(x, dtype))
    return elementwise(functools.partial(term, "where"), condition, input, other, dtype=dtype)


stands_for(torch.Tensor.where)(
    lambda x, condition, other: call(torch.where, (condition, x, other), {})
)


@rule("dropout dropout_")
def _dropout(input: Any, p: Any, train: Any) -> Any:
    need(view_of(input) and 0 <= _number(p) <= 1 and (train is False or p == 0))
    return input


def _cast(x: Any, dtype: torch.dtype, copy: bool = False) -> Any:
    if view_of(x).dtype is dtype and not copy:
        return x
    if dtype is torch.bool:
        return elementwise(
            lambda each: term("not_equal", each, 0), x, dtype=dtype, computed_in=torch.float32
        )
    return elementwise(lambda each: each, x, dtype=dtype, computed_in=torch.float32)


for _name in "float", "half", "bfloat16", "bool", "long":
    rule(_name)(lambda x, dtype=getattr(torch, _name): _cast(x, dtype))
rule("type_as")(lambda x, other: _cast(x, view_of(other).dtype))
rule("type")(lambda x, dtype: need(type(dtype) is torch.dtype) or _cast(x, dtype))
rule("cpu")(lambda x: view_of(x) and x)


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
    need(len(args) <= 2 and type(copy) is bool and _is_cpu(device))
    for each in args:
        each = each.view.dtype if type(each) is TracedTensor else each
        need((type(each) is torch.dtype and dtype is None) or (_is_cpu(each) and dtype is None))
        dtype = each if type(each) is torch.dtype else None
    return _cast(x, dtype or view_of(x).dtype, copy)


def _filled(shape: Extents, value: Any, dtype: Any, device: Any, order: Any = None) -> View:
    need(_is_cpu(device))
    out = graph().new(shape, dtype or query(torch.get_default_dtype), order)
    return _emit(out, row_axis(out), _fitting(value, out.dtype))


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
        return new(*size, dtype=dtype or view_of(x).dtype, device=device)

    rule(name)(new)
    rule(f"new_{name}")(new_of)
    rule(f"{name}_like")(functools.partial(_full_like, fill_value=value))


_factories("zeros", 0.0)
_factories("ones", 1.0)
rule("full_like")(_full_like)


@rule("full")
def _full(size: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> View:
    need(type(size) is not int and (dtype or type(fill_value) is float))
    return _filled(sizes_in([size]), fill_value, dtype, device)


@rule("copy_")
def _copy(x: Any, other: Any) -> Any:
    need(view_of(x).dtype is view_of(other).dtype)
    return overwrite(x, other.alias(other.view.expanded(x.view.shape)))


def _row_axis_of(view: View, dim: Any) -> int:
    """A reduction along any other axis would gather its rows one element at a time."""
    (dim,) = sizes_in([dim]) if len(sizes_in([dim])) == 1 else need(False)
    axis = view.axis(dim)
    need(view.dtype in FLOATS and (axis == view.rank - 1 or view.strides[axis] == 1))
    return axis


def _reduce(
    input: Any, dim: Any, keepdim: Any, formula: Callable[[Term], Term], dtype: Any = None
) -> View:
    view = view_of(input)
    axis = _row_axis_of(view, dim)
    need(type(keepdim) is bool and dtype in (None, *FLOATS))
    out = graph().new((*view.shape[:axis], 1, *view.shape[axis + 1 :]), dtype or view.dtype)
    _emit(out, axis, formula(load(view.with_last(axis)).rounded(out.dtype)))
    return out if keepdim else out.selected(axis, 0)


def _centred(x: Term) -> Term:
    return x - x.mean()


def _variance(x: Term, correction: Any) -> Term:
    need(x.length > correction)
    centred = _centred(x)
    return (centred * centred).reduced("sum") / (x.length - correction)


@rule("sum")
def _sum(input: Any, dim: Any, keepdim: Any = False, *, dtype: Any = None) -> View:
    return _reduce(input, dim, keepdim, lambda x: x.reduced("sum"), dtype)


@rule("mean")
def _mean(input: Any, dim: Any, keepdim: Any = False, *, dtype: Any = None) -> View:
    return _reduce(input, dim, keepdim, Term.mean, dtype)


@rule("amax")
def _amax(input: Any, dim: Any, keepdim: Any = False) -> View:
    return _reduce(input, dim, keepdim, lambda x: x.reduced("max"))


def _spread(name: str, finish: Callable[[Term], Term]) -> None:
    @rule(name)
    def apply(
        input: Any, dim: Any, unbiased: Any = None, keepdim: Any = False, *, correction: Any = None
    ) -> View:
        need(unbiased is None or (correction is None and type(unbiased) is bool))
        less = int(unbiased is not False) if correction is None else sizes_in([correction])[0]
        return _reduce(input, dim, keepdim, lambda x: finish(_variance(x, less)))


_spread("var", lambda x: x)
_spread("std", lambda x: term("sqrt", x))


@rule("linalg_vector_norm")
def _vector_norm(
    x: Any, ord: Any = 2, dim: Any = None, keepdim: Any = False, *, dtype: Any = None
) -> View:
    need(type(ord) is not TracedTensor and ord == 2 and dtype is None)
    return _reduce(x, dim, keepdim, lambda each: term("sqrt", (each * each).reduced("sum")))


def _over_rows(name: str, finish: Callable[[Term, Term], Term]) -> None:
    @rule(name)
    def apply(input: Any, dim: Any, dtype: Any = None) -> View:
        view = view_of(input)
        need(type(dim) in (int, Size) and dtype in (None, *FLOATS))
        axis, out = _row_axis_of(view, dim), graph().new(view.shape, dtype or view.dtype)
        x = load(view.with_last(axis)).rounded(out.dtype)
        shifted = x - x.reduced("max")
        return _emit(out, axis, finish(shifted, term("exp", shifted)))


_over_rows("softmax", lambda _, e: e * (constant(1.0) / e.reduced("sum")))
_over_rows("log_softmax", lambda x, e: x - term("log", e.reduced("sum")))


def _normalized(
    input: Any, shape: Any, weight: Any, bias: Any, formula: Callable[[Term], Term]
) -> View:
    view, sizes = view_of(input), sizes_in([shape])
    need(view.dtype in FLOATS and view.rank and len(sizes) == 1 and view.shape[-1] == sizes[0])
    y = formula(load(view))
    for name, factor in ("multiply", weight), ("add", bias):
        if factor is not None:
            need(
                view_of(factor).rank == 1
                and factor.view.shape[0] == sizes[0]
                and factor.view.dtype is view.dtype
            )
            y = term(name, y, _rows_of(factor.view, view.shape, view.rank - 1))
    return _emit(graph().new(view.shape, view.dtype), view.rank - 1, y)


@rule("layer_norm")
def _layer_norm(
    input: Any,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
    cudnn_enable: Any = True,
) -> View:
    def formula(x: Term) -> Term:
        centred = _centred(x)
        return centred * term("rsqrt", (centred * centred).mean() + _number(eps))

    return _normalized(input, normalized_shape, weight, bias, formula)


@rule("rms_norm")
def _rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> View:
    need(eps is not None or view_of(input).dtype is torch.float32)  # the default varies by version
    eps = torch.finfo(torch.float32).eps if eps is None else _number(eps)
    return _normalized(
        input, normalized_shape, weight, None, lambda x: x * term("rsqrt", (x * x).mean() + eps)
    )


@rule("embedding")
def _embedding(
    weight: Any,
    indices: Any,
    padding_idx: Any = -1,
    scale_grad_by_freq: Any = False,
    sparse: Any = False,
) -> View:
    table, index = view_of(weight), view_of(indices)
    need(table.rank == 2 and table.dtype in FLOATS and index.dtype in (torch.int64, torch.int32))
    need(table.shape[0] < 2**24)  # the instruction holds it as a float
    out = graph().new((*index.shape, table.shape[1]), table.dtype)
    rows = Term(
        "gather", table.shape[1], views=(table, index.unsqueezed(index.rank)), value=table.shape[0]
    )
    graph().add(Rows(out, rows))
    return out
