"""How each library computes each kind of case on a GPU."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention

import tilemul.torch as tt
from tilemul._bench import _structured
from tilemul._bench._cases import Attention, Case, Einsum, Grouped, Sparse
from tilemul._sparse._matrix import BlockSparse

Function = Callable[..., Any]
Product = tuple[Function, list[Tensor]]  # with its operands


def _gradient(case: Sparse, contestant: str, library: Any) -> Function:
    layout = case.layout()
    if contestant == "tilemul":
        return lambda x, dy: tt.sampled_matmul(x.T, dy, layout)
    if contestant != "torch-gather":
        return lambda x, dy: library.matmul(x.T, dy)
    rows, cols = torch.tensor(layout.rows), torch.tensor(layout.cols)

    def strips(tensor: Tensor) -> Tensor:
        return tensor.view(len(tensor), -1, case.block).transpose(0, 1)

    return lambda x, dy: strips(x)[rows].mT @ strips(dy)[cols]


def _sparse(case: Sparse, contestant: str, library: Any, values: Tensor, x: Tensor) -> Product:
    layout = case.layout()
    axis, transpose = 0 if case.product == "W@x" else 1, case.product != "x@W"
    if contestant == "tilemul":
        apply = functools.partial(tt.sparse_matmul, layout=layout, axis=axis, transpose=transpose)
        return apply, [x, values]
    w = torch.tensor(BlockSparse(layout, values.float().cpu().numpy()).to_dense()).to(x.dtype)
    w = w if transpose else w.T
    if contestant == "torch-bsr":
        bsr = w.contiguous().to_sparse_bsr(layout.block)
        return (torch.matmul, [bsr, x]) if axis == 0 else (torch.nn.functional.linear, [x, bsr])
    return library.matmul, [w, x] if axis == 0 else [x, w.T]


def _flex(case: Attention, device: torch.device) -> Function:
    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (query >= key) & (query - key < case.window) if case.window else query >= key

    mask = flex_attention.create_block_mask(sees, None, None, case.tokens, case.tokens, device)
    torch.compiler.reset()  # past a few shapes it would run uncompiled
    compiled = torch.compile(flex_attention.flex_attention, dynamic=False)
    return functools.partial(compiled, block_mask=mask)


def _trained(function: Function, operands: list[Tensor]) -> Product:
    def gradients(upstream: Tensor, *tensors: Tensor) -> list[Tensor]:
        leaves = [x.detach().requires_grad_() for x in tensors]
        return list(torch.autograd.grad(function(*leaves), leaves, upstream))

    upstream = function(*[x.detach().requires_grad_() for x in operands]).detach()
    return gradients, [upstream, *operands]


def _function_on(case: Case, contestant: str, operands: list[Tensor]) -> Product:
    library: Any = tt if contestant.startswith("tilemul") else torch
    if isinstance(case, Grouped):
        return _structured.grouped(case, contestant, "", tt), operands
    if isinstance(case, Attention) and contestant == "flex":
        return _flex(case, operands[0].device), operands
    if isinstance(case, Attention):
        return _structured.attention(case, contestant, "", tt), operands
    if isinstance(case, Sparse) and case.product == "x.T@dy":
        return _gradient(case, contestant, library), operands
    if isinstance(case, Sparse):
        return _sparse(case, contestant, library, *operands)
    if not isinstance(case, Einsum):
        return library.matmul, operands
    contract = functools.partial(library.einsum, case.subscripts)
    return (lambda *each: contract(*each).contiguous()) if case.order == "C" else contract, operands


def product(case: Case, contestant: str, device: str) -> Product:
    # NumPy has no bfloat16 by itself, so the device rounds the operands.
    drawn = dataclasses.replace(case, dtype="float32") if case.dtype == "bfloat16" else case
    dtype = getattr(torch, case.dtype)
    operands = [torch.from_numpy(array).to(device).to(dtype) for array in drawn.operands()]
    with torch.device(device):  # for masks, offsets and indices
        forward = _function_on(case, contestant, operands)
    is_trained = isinstance(case, Attention | Grouped) and case.backward
    return _trained(*forward) if is_trained else forward
