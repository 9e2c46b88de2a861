"""The rules of operators on whole rows: reductions, softmax, norms and embeddings."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tilemul.torch._fusion._formulas import (
    broadcast_rows,
    check_rows_pay,
    emit,
    number,
)
from tilemul.torch._fusion._graph import (
    FLOATS,
    Rows,
    Term,
    constant,
    graph,
    load,
    term,
)
from tilemul.torch._fusion._operators import rule
from tilemul.torch._fusion._sizes import Extent, Size
from tilemul.torch._fusion._tensors import TracedTensor, view_of
from tilemul.torch._fusion._view_rules import sizes_in
from tilemul.torch._fusion._views import (
    View,
    need,
)


def _row_axis_of(view: View, dim: Any) -> int:
    """A reduction along any other axis would gather its rows one element at a time."""
    dims = sizes_in([dim])
    need(len(dims) == 1)
    axis = view.axis(dims[0])
    need(view.dtype in FLOATS and (axis == view.rank - 1 or view.strides[axis] == 1))
    return axis


def _reduce(
    input: Any, dim: Any, keepdim: Any, formula: Callable[[Term], Term], dtype: Any = None
) -> View:
    view = view_of(input)
    axis = _row_axis_of(view, dim)
    need(dtype in (None, *FLOATS))
    check_rows_pay(view.shape, axis)
    out = graph().new((*view.shape[:axis], 1, *view.shape[axis + 1 :]), dtype or view.dtype)
    emit(out, axis, formula(load(view.with_last(axis)).rounded(out.dtype)))
    return out if keepdim else out.selected(axis, 0)


def _centred(x: Term) -> Term:
    return x - x.mean()


def _variance(x: Term, correction: Extent) -> Term:
    need(x.length > correction)
    centred = _centred(x)
    return term("divide", (centred * centred).reduced("sum"), x.length - correction)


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
        return emit(out, axis, finish(shifted, term("exp", shifted)))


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
            need(view_of(factor).dtype is view.dtype and factor.view.shape == sizes)
            y = term(name, y, broadcast_rows(factor.view, view.shape, view.rank - 1))
    return emit(graph().new(view.shape, view.dtype), view.rank - 1, y)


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
        return centred * term("rsqrt", (centred * centred).mean() + number(eps))

    return _normalized(input, normalized_shape, weight, bias, formula)


@rule("rms_norm")
def _rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> View:
    need(eps is not None or view_of(input).dtype is torch.float32)  # the default varies by version
    eps = torch.finfo(torch.float32).eps if eps is None else number(eps)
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
