"""Symbolic integers, so that one trace serves every length and batch.

A `Size` is a polynomial in the variables of the replay. It computes like an `int`. Whatever needs
its value, such as a comparison, takes that of the traced call and leaves a guard in the script.
"""

from __future__ import annotations

import dataclasses
import math
import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from tilemul.torch._fusion._script import Script, script


@dataclasses.dataclass(eq=False)
class Symbol:
    name: str
    hint: int  # its value in the traced call
    level: int  # of the script, from which on it is defined
    is_positive: bool
    order: int
    is_attribute: bool = False
    replacement: Extent | None = None  # what a guard has shown it to equal


Terms = dict[tuple[Symbol, ...], int]  # the coefficient of each product of symbols

_COMPARISONS = {"==": operator.eq, ">=": operator.ge}
_order_of = operator.attrgetter("order")


def _by_value(function: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The method and its reflection, for an operator whose result is no polynomial."""

    def method(self: Size, other: Any) -> Any:
        return _on_values(function, self, other)

    def reflected(self: Size, other: Any) -> Any:
        return _on_values(function, other, self)

    return method, reflected


class Size:
    __slots__ = ("terms",)
    __array_ufunc__ = None  # so that NumPy's scalars leave an operator to it

    def __init__(self, terms: Terms) -> None:
        self.terms = terms

    def __add__(self, other: Any) -> Any:
        if not _is_whole(other):
            return _on_values(operator.add, self, other)
        terms = dict(_terms(self))
        for product, coefficient in _terms(other).items():
            terms[product] = terms.get(product, 0) + coefficient
        return _from_terms(terms)

    def __mul__(self, other: Any) -> Any:
        if not _is_whole(other):
            return _on_values(operator.mul, self, other)
        terms: Terms = {}
        for left, a in _terms(self).items():
            for right, b in _terms(other).items():
                product = tuple(sorted(left + right, key=_order_of)) if right else left
                terms[product] = terms.get(product, 0) + a * b
        return _from_terms(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __pos__(self) -> Size:
        return self

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __sub__(self, other: Any) -> Any:
        return self + -other if _is_whole(other) else _on_values(operator.sub, self, other)

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, other: Any) -> Any:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return _floor_divide(other, self)

    def __mod__(self, other: Any) -> Any:
        if not _is_whole(other):
            return _on_values(operator.mod, self, other)
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return _on_values(operator.mod, other, self)

    def __invert__(self) -> Any:
        return -self - 1

    def __round__(self, digits: int = 0) -> int:
        return round(int(self), digits)

    __truediv__, __rtruediv__ = _by_value(operator.truediv)
    __pow__, __rpow__ = _by_value(operator.pow)
    __lshift__, __rlshift__ = _by_value(operator.lshift)
    __rshift__, __rrshift__ = _by_value(operator.rshift)
    __and__, __rand__ = _by_value(operator.and_)
    __or__, __ror__ = _by_value(operator.or_)
    __xor__, __rxor__ = _by_value(operator.xor)
    __divmod__, __rdivmod__ = _by_value(divmod)

    def __eq__(self, other: Any) -> Any:
        if not _is_whole(other):
            return _on_values(operator.eq, self, other)
        return _decide(self - other, "==")

    def __ge__(self, other: Any) -> Any:
        if not _is_whole(other):
            return _on_values(operator.ge, self, other)
        return _decide(self - other, ">=")

    def __le__(self, other: Any) -> Any:
        if not _is_whole(other):
            return _on_values(operator.le, self, other)
        return _decide(other - self, ">=")

    def __gt__(self, other: Any) -> Any:
        return not self <= other if _is_whole(other) else _on_values(operator.gt, self, other)

    def __lt__(self, other: Any) -> Any:
        return not self >= other if _is_whole(other) else _on_values(operator.lt, self, other)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        _decide(self - (value := hint(self)), "==")
        return value

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        return repr(int(self))

    def __format__(self, specification: str) -> str:
        return format(int(self), specification)

    def __getattr__(self, name: str) -> Any:
        if not hasattr(int, name):
            raise AttributeError(f"'int' object has no attribute '{name}'")
        return getattr(int(self), name)


Extent: TypeAlias = int | Size


# Each has one symbol in its script, so that `same` recognizes it when the code divides again.
_QUOTIENTS: weakref.WeakKeyDictionary[Script, dict[str, Size]] = weakref.WeakKeyDictionary()


def _is_whole(x: Any) -> bool:
    return type(x) in (Size, int, bool)


def _on_values(function: Callable[..., Any], *operands: Any) -> Any:
    """A tensor or a sequence gets its own turn, with the size still symbolic."""
    are_numbers = all(_is_whole(x) or issubclass(type(x), (float, complex)) for x in operands)
    are_numpys = all(type(x) is Size or type(x).__module__ == "numpy" for x in operands)
    if not (are_numbers or are_numpys):
        return NotImplemented
    return function(*[int(x) if type(x) is Size else x for x in operands])


def new_size(expression: str, value: int, level: int = 0, is_positive: bool = False) -> Size:
    name = script().read(expression, level)
    return Size({(Symbol(name, value, level, is_positive, next(script().numbers)),): 1})


def new_attribute(expression: str, value: int) -> Size:
    size = new_size(expression, value)
    symbols_in([size])[0].is_attribute = True
    return size


def _from_terms(terms: Terms) -> Extent:
    terms = {product: coefficient for product, coefficient in terms.items() if coefficient}
    return Size(terms) if any(terms) else terms.get((), 0)


def _terms(x: Extent) -> Terms:
    """With each symbol replaced by what it has turned out to equal."""
    if not isinstance(x, Size):
        return {(): int(x)} if x else {}
    for product in x.terms:
        for symbol in product:
            if symbol.replacement is not None:
                x.terms = _terms(sum(_replaced(*term) for term in x.terms.items()))
                return x.terms
    return x.terms


def _replaced(product: tuple[Symbol, ...], coefficient: int) -> Any:
    factors: Any = [Size({(x,): 1}) if x.replacement is None else x.replacement for x in product]
    return math.prod(factors, start=coefficient)


def simplified(x: Extent) -> Extent:
    return _from_terms(_terms(x)) if isinstance(x, Size) else x


def hint(x: Extent) -> int:
    if not isinstance(x, Size):
        return x
    return sum(math.prod([s.hint for s in product], start=c) for product, c in x.terms.items())


def same(a: Extent, b: Extent) -> bool:
    """Whether they are known to be equal in every call. It leaves no guard."""
    return a is b or _terms(a) == _terms(b)


def all_same(a: Sequence[Extent], b: Sequence[Extent]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def symbols_in(extents: Iterable[Extent]) -> list[Symbol]:
    found = {symbol for x in extents for product in _terms(x) for symbol in product}
    return sorted(found, key=_order_of)


def is_attribute(x: Extent) -> bool:
    """Whether it is one of the program's own numbers, and does not come from a tensor's sizes."""
    symbols = symbols_in([x])
    return bool(symbols) and all(symbol.is_attribute for symbol in symbols)


def level_of(*extents: Extent) -> int:
    return max((symbol.level for symbol in symbols_in(extents)), default=0)


def source(x: Extent) -> str:
    if not isinstance(x := simplified(x), Size):
        return str(x)
    products = []
    for product, coefficient in x.terms.items():
        names = [symbol.name for symbol in product]
        products.append(
            "*".join(names if names and coefficient == 1 else [str(coefficient), *names])
        )
    return products[0] if len(products) == 1 else f"({' + '.join(sorted(products))})"


def tuple_source(extents: Iterable[Extent]) -> str:
    return "(" + "".join(f"{source(x)}, " for x in extents) + ")"


def _least(terms: Terms) -> float:
    """A lower bound."""
    for product, coefficient in terms.items():
        if product and (coefficient < 0 or not all(symbol.is_positive for symbol in product)):
            return -math.inf
    return sum(terms.values())


def _decide(x: Extent, comparison: str) -> bool:
    """Compares it with 0."""
    holds: bool = _COMPARISONS[comparison](hint(x), 0)
    if not isinstance(x, Size):
        return holds
    least_to_be_sure = 1 if comparison == "==" else 0
    if _least(x.terms) >= least_to_be_sure or _least(_terms(-x)) > 0:
        return holds
    left = _from_terms({product: c for product, c in x.terms.items() if c > 0})
    condition = f"{source(left)} {comparison} {source(left - x)}"
    script().require(condition if holds else f"not {condition}", level_of(x))
    if holds and comparison == "==":
        _solve(x)
    return holds


def any_nonnegative(*extents: Extent) -> bool:
    """It leaves one guard, which holds whichever of them is."""
    if any(_least(_terms(x)) >= 0 for x in extents):
        return True
    holds = any(hint(x) >= 0 for x in extents)
    if symbols_in(extents):
        condition = " or ".join(f"{source(x)} >= 0" for x in extents)
        script().require(condition if holds else f"not ({condition})", level_of(*extents))
    return holds


def _solve(zero: Size) -> None:
    """Replaces one symbol by others that are defined no later, where the equation allows."""
    symbols, level = symbols_in([zero]), level_of(zero)
    for symbol in reversed(symbols):
        factor = zero.terms.get((symbol,))
        if factor and symbol.level == level and sum(symbol in each for each in zero.terms) == 1:
            solution = exact_quotient(Size({(symbol,): factor}) - zero, factor)
            if solution is not None:
                symbol.replacement = solution
                return


def _divided(terms: Terms, product: tuple[Symbol, ...], coefficient: int) -> Extent | None:
    quotient = {}
    for symbols, each in terms.items():
        rest = list(symbols)
        for symbol in product:
            if symbol not in rest:
                return None
            rest.remove(symbol)
        if each % coefficient:
            return None
        quotient[tuple(rest)] = each // coefficient
    return _from_terms(quotient)


def exact_quotient(a: Extent, b: Extent) -> Extent | None:
    """None unless b divides a in every call."""
    dividend, (first, *others) = _terms(a), _terms(b).items()
    if not others:
        return _divided(dividend, *first)
    for product, coefficient in dividend.items():
        quotient = _divided({product: coefficient}, *first)
        if quotient is not None and same(quotient * b, a):
            return quotient
    return None


def _floor_divide(a: Any, b: Any) -> Any:
    if not (_is_whole(a) and _is_whole(b)):
        return _on_values(operator.floordiv, a, b)
    a, b = simplified(a), simplified(b)
    if type(a) is not Size and type(b) is not Size:
        return a // b
    if b == 0:
        raise ZeroDivisionError("integer division or modulo by zero")
    if (quotient := exact_quotient(a, b)) is not None:
        return quotient
    known, expression = _QUOTIENTS.setdefault(script(), {}), f"({source(a)}) // ({source(b)})"
    if expression not in known:
        known[expression] = new_size(expression, hint(a) // hint(b), level_of(a, b))
    return simplified(known[expression])
