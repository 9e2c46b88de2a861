"""How each library runs attention and grouped products."""

from __future__ import annotations

import functools
import importlib
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

import tilemul as tm
from tilemul._bench._cases import Attention, Call, Grouped, Listed

Structured = Attention | Grouped | Listed

_CHUNK = 128  # queries at a time, for the peers that skip what a window hides
_MOST_MASKED_TOKENS = 8192  # beyond which a whole mask is far too slow


def ways(case: Structured) -> dict[str, bool]:
    """The peers, and whether each applies. The first that does is the reference."""
    if isinstance(case, Listed):
        return {"numpy": True}
    if isinstance(case, Grouped):
        return {"numpy-loop": not case.backward, "torch-loop": True, "torch": True}
    return {
        "torch-chunks": case.window is not None,
        "torch": case.window is None or case.tokens <= _MOST_MASKED_TOKENS,
        "numpy-chunks": not case.backward,
    }


def _sees(queries: slice, keys: slice, case: Attention) -> Any:
    distance = np.r_[queries][:, None] - np.r_[keys]
    return (distance >= 0) & (distance < (case.window or case.tokens))


def _numpy_attention(q: Any, k: Any, v: Any, mask: Any) -> Any:
    scores = np.where(mask, q @ k.swapaxes(2, 3) * q.shape[3] ** -0.5, -np.inf)
    weights = np.exp(scores - scores.max(3, keepdims=True))
    return weights @ v / weights.sum(3, keepdims=True)


def attention(case: Attention, library: str, variant: str, ours: Any) -> Callable[..., Any]:
    if library == "tilemul":
        return functools.partial(ours.attention, causal=True, window=case.window)
    module = importlib.import_module(library)
    attend: Any = (
        module.nn.functional.scaled_dot_product_attention
        if library == "torch"
        else _numpy_attention
    )
    if variant != "chunks" and case.window is None:
        return functools.partial(attend, is_causal=True)
    chunks, step = [], _CHUNK if variant == "chunks" else case.tokens
    for first in range(0, case.tokens, step):
        end = min(first + step, case.tokens)
        rows, keys = slice(first, end), slice(max(first - (case.window or first), 0), end)
        chunks.append((rows, keys, module.asarray(_sees(rows, keys, case))))
    return lambda q, k, v: module.concatenate(
        [attend(q[:, :, r], k[:, :, c], v[:, :, c], mask) for r, c, mask in chunks], 2
    )


def grouped(case: Grouped, library: str, variant: str, ours: Any) -> Callable[..., Any]:
    module = importlib.import_module("numpy" if ours is tm and library != "torch" else "torch")
    routings = itertools.cycle(module.asarray(case.routings()))

    def loop(x: Any, w: Any, ends: Any) -> Any:
        split = np.split if module is np else module.tensor_split
        parts = zip(split(x, ends[:-1].tolist()), w, strict=True)
        return module.concatenate([rows @ weight for rows, weight in parts])

    product = (
        ours.grouped_matmul if library == "tilemul" else loop if variant else module._grouped_mm
    )
    return lambda x, w: product(x, w.swapaxes(1, 2), next(routings))


def prepare(case: Structured, library: str, variant: str) -> Call:
    operands = case.operands()
    if isinstance(case, Listed):
        a, b = operands[::2], operands[1::2]
        if library == "tilemul":
            return lambda: tm.grouped_matmul(a, b)
        return lambda: [left @ right for left, right in zip(a, b, strict=True)]

    on_tensors = case.backward or library == "torch"
    ours = importlib.import_module("tilemul.torch") if case.backward else tm
    if isinstance(case, Attention):
        function = attention(case, library, variant, ours)
    else:
        function = grouped(case, library, variant, ours)
    if not on_tensors:
        return lambda: function(*operands)
    torch = importlib.import_module("torch")
    tensors = [torch.from_numpy(x).requires_grad_(case.backward) for x in operands]
    if not case.backward:
        return lambda: function(*tensors)
    upstream = function(*tensors).detach()
    return lambda: list(torch.autograd.grad(function(*tensors), tensors, upstream))
