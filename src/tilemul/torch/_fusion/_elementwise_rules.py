"""The rules of elementwise operators."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from tilemul.torch._fusion._builtins import stands_for
from tilemul.torch._fusion._formulas import (
    elementwise,
    fitting,
    float_type,
    number,
)
from tilemul.torch._fusion._graph import (
    Term,
    constant,
    term,
)
from tilemul.torch._fusion._operators import call, rule
from tilemul.torch._fusion._tensors import TracedTensor, view_of
from tilemul.torch._fusion._views import (
    View,
    need,
)


def _unary(names: str, formula: Callable[[Term], Term]) -> None:
    rule(names)(lambda input: elementwise(formula, input))


_INSTRUCTIONS = "abs exp log sqrt rsqrt tanh sigmoid erf sin cos relu silu"
for _name in _INSTRUCTIONS.split():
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


@rule("mul multiply __mul__ __rmul__")
def _multiply(input: Any, other: Any) -> View:
    return elementwise(operator.mul, input, other)


@rule("div divide true_divide __truediv__ __div__")
def _divide(input: Any, other: Any) -> View:
    return elementwise(operator.truediv, input, other)


def _with_alpha(combine: Callable[[Term, Term], Term], input: Any, other: Any, alpha: Any) -> View:
    need(type(alpha) not in (bool, TracedTensor))
    if alpha == 1:
        return elementwise(combine, input, other)
    return elementwise(lambda a, b, k: combine(a, b * k), input, other, alpha)


@rule("add __add__ __radd__")
def _add(input: Any, other: Any, *, alpha: Any = 1) -> View:
    return _with_alpha(operator.add, input, other, alpha)


@rule("sub subtract __sub__")
def _subtract(input: Any, other: Any, *, alpha: Any = 1) -> View:
    for x in input, other:
        need(x.view.dtype is not torch.bool if type(x) is TracedTensor else type(x) is not bool)
    return _with_alpha(operator.sub, input, other, alpha)


@rule("rsub")
def _reflected_subtract(input: Any, other: Any, *, alpha: Any = 1) -> View:
    return _subtract(other, input, alpha=alpha)


@rule("maximum")
def _maximum(input: Any, other: Any) -> View:
    return elementwise(functools.partial(term, "maximum"), input, other)


@rule("minimum")
def _minimum(input: Any, other: Any) -> View:
    return elementwise(functools.partial(term, "minimum"), input, other)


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
    # For a half type PyTorch takes no square root, and so has other results for -inf and -0.
    need(abs(exponent) != 0.5 or float_type(input) is torch.float32)
    return elementwise(_POWERS[exponent], input)


@rule("clamp clip")
def _clamp(input: Any, min: Any = None, max: Any = None) -> View:
    need(min is not None or max is not None)
    dtype = float_type(input)

    def formula(x: Term) -> Term:
        x = x if min is None else term("maximum", x, fitting(min, dtype))
        return x if max is None else term("minimum", x, fitting(max, dtype))

    return elementwise(formula, input)


rule("clamp_min")(lambda input, min: _clamp(input, min))
rule("clamp_max")(lambda input, max: _clamp(input, None, max))


@rule("hardtanh")
def _hardtanh(input: Any, min_val: Any = -1.0, max_val: Any = 1.0) -> View:
    need(number(min_val) <= number(max_val))
    return _clamp(input, min_val, max_val)


rule("relu6")(lambda input: _clamp(input, 0, 6))


def _hard_gate(x: Term) -> Term:
    return term("minimum", term("maximum", x + 3, 0), 6)


_unary("hardsigmoid", lambda x: _hard_gate(x) / 6)
_unary("hardswish", lambda x: x * _hard_gate(x) / 6)


def _comparison(names: str, instruction: str, is_reflected: bool = False) -> None:
    @rule(names)
    def compare(input: Any, other: Any) -> View:
        dtype = float_type(input, other)

        def formula(a: Term, b: Term) -> Term:
            a, b = (b, a) if is_reflected else (a, b)
            return term(instruction, a.rounded(dtype), b.rounded(dtype))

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
    filling = fitting(value, float_type(input))
    return elementwise(
        lambda m, x: term("where", m, filling, x), input, condition=mask, is_contiguous=True
    )


@rule("where")
def _where(condition: Any, input: Any, other: Any) -> View:
    return elementwise(functools.partial(term, "where"), input, other, condition=condition)


stands_for(torch.Tensor.where)(
    lambda x, condition, other: call(torch.where, (condition, x, other), {})
)


@rule("dropout dropout_")
def _dropout(input: Any, p: Any, train: Any) -> Any:
    need(view_of(input) and 0 <= number(p) <= 1 and (train is False or p == 0))
    return input
