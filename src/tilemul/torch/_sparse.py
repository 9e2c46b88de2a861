"""The block-sparse functions on tensors: argument rules in front of the operators."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tilemul._sparse._layout import Layout, PairLike, as_block, block_grid
from tilemul._sparse._matrix import _check_layout
from tilemul.torch import _checks, _sparse_ops
from tilemul.torch._index import index_of

Matrices = Tensor | Sequence[Tensor]


def sparse_matmul(
    x: Tensor,
    values: Tensor,
    layout: Layout,
    *,
    axis: int = -1,
    transpose: bool = False,
    gate: Tensor | None = None,
) -> Tensor:
    """Multiply `axis` of x by a block-sparse (C, K) matrix: size C becomes size K.

    With `transpose`, size K becomes size C. `gate` scales each block, and a zero skips it.
    Differentiable in `x`, `values` and `gate`.
    """
    _check_layout(layout)
    _checks.check_tensors({"values": values})
    if values.shape[1:] != layout.block:
        raise ValueError(
            f"the layout has blocks of {layout.block} but values has shape {tuple(values.shape)}"
        )
    index = index_of(layout, values.device)
    return apply(x, values, index, layout.shape, axis, transpose, gate, None)


def apply(
    x: Tensor,
    values: Tensor,
    index: Tensor,
    shape: Sequence[int],
    axis: int,
    transpose: bool,
    gate: Tensor | None,
    probe: Tensor | None,
) -> Tensor:
    _checks.check_tensors({"x": x, "values": values, "gate": gate})
    x, values = _checks.autocast(x), _checks.autocast(values)
    _checks.common_dtype({"x": x, "values": values})
    nblocks = index.shape[1]
    if values.shape[0] != nblocks:
        raise ValueError(f"the layout has {nblocks} blocks but values has {len(values)}")
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"axis {axis} is out of range for x of shape {tuple(x.shape)}")
    features = shape[1] if transpose else shape[0]
    if x.shape[axis] != features:
        raise ValueError(
            f"x has {x.shape[axis]} features along axis {axis} but the weight takes {features}"
        )
    gate = _checked_gate(gate, nblocks, values.dtype)
    out: Tensor = _sparse_ops.apply(
        x, values, index, list(shape), axis % x.ndim, bool(transpose), gate, probe
    )
    return out


def sampled_matmul(
    a: Matrices,
    b: Matrices,
    layout: Layout,
    out: Tensor | None = None,
    *,
    alpha: complex = 1,
    beta: complex = 0,
    gate: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """The blocks of `a @ b` that `layout` stores, as values of shape (nblocks, rows, columns).

    `a` and `b` may be equally long lists, whose products are summed. Differentiable in `a`, `b`
    and `gate`, unless `out` is given.
    """
    _check_layout(layout)
    named = _matrices(a, b, out=out, gate=gate)
    if out is None and dtype is None:
        named = {name: _checks.autocast(tensor) for name, tensor in named.items()}
    operands = list(named.values())
    lefts, rights = operands[::2], operands[1::2]
    shape = (lefts[0].shape[0], rights[0].shape[1])
    if shape != layout.shape:
        raise ValueError(f"a @ b has shape {shape} but the layout has {layout.shape}")
    dtype = _checks.result_dtype(named, dtype, out, "same_kind")
    gate = _checked_gate(gate, layout.nblocks, dtype)
    index = index_of(layout, lefts[0].device)
    alpha, beta = _checks.check_update(out, alpha, beta, (*operands, gate))
    if out is None and (alpha == 1 or _checks.needs_gradient((*operands, gate))):
        values: Tensor = _sparse_ops.sampled(lefts, rights, index, gate, list(layout.block), dtype)
        return values if alpha == 1 else values * alpha
    if out is None:
        out = lefts[0].new_empty((layout.nblocks, *layout.block), dtype=dtype)
    _checks.check_out(out, (layout.nblocks, *layout.block), alpha, beta)
    _sparse_ops.sampled_out(lefts, rights, index, gate, target := _checks.plain(out), alpha, beta)
    return out if target is out else out.copy_(target)


def block_scores(
    a: Matrices,
    b: Matrices,
    block: PairLike = (32, 32),
    norm: str = "max",
    out: Tensor | None = None,
    alpha: float = 1,
    beta: float = 0,
) -> Tensor:
    """A cheap score for every block of `a @ b`, as `tilemul.block_scores`. It has no gradient."""
    operands = [tensor.detach() for tensor in _matrices(a, b, out=out).values()]
    lefts, rights = operands[::2], operands[1::2]
    if norm not in ("max", "l2"):
        raise ValueError(f"norm must be 'max' or 'l2', not {norm!r}")
    sides = (block, block) if isinstance(block, int) else block
    # The compiler cannot follow the check, which the operator then makes.
    block = (sides[0], sides[1]) if torch.compiler.is_compiling() else as_block(block)
    grid = block_grid((lefts[0].shape[0], rights[0].shape[1]), block)
    alpha, beta = _checks.check_update(out, alpha, beta, ())
    dtype = torch.float32
    for tensor in operands:
        dtype = torch.promote_types(dtype, _checks.real_dtype(tensor.dtype))
    if out is None:
        out = lefts[0].new_empty(grid, dtype=dtype)
    elif not out.is_floating_point():
        raise TypeError(f"the scores are {dtype} but out is {out.dtype}")
    _checks.check_out(out, grid, alpha, beta)
    _sparse_ops.scores_out(lefts, rights, list(block), norm, out, alpha, beta)
    return out


def _matrices(a: Matrices, b: Matrices, **others: Tensor | None) -> dict[str, Tensor]:
    """The factors by name, those of a and of b in turn, checked against each other."""
    if isinstance(a, (list, tuple)) and isinstance(b, (list, tuple)):
        if len(a) != len(b) or not a:
            raise ValueError(
                f"a has {len(a)} matrices and b has {len(b)}; both need the same, 1 or more"
            )
        named = {f"{name}[{i}]": x[i] for i in range(len(a)) for name, x in (("a", a), ("b", b))}
    else:
        named = {"a": a, "b": b}
    _checks.check_tensors({**named, **others})
    names, shapes = list(named), [tuple(tensor.shape) for tensor in named.values()]
    for i, shape in enumerate(shapes):
        if len(shape) != 2:
            raise ValueError(f"{names[i]} must be a matrix, not of shape {shape}")
        side = i % 2
        if shape[side] != shapes[side][side]:
            raise ValueError(f"{names[side]} has shape {shapes[side]} but {names[i]} has {shape}")
        if side and shape[0] != shapes[i - 1][1]:
            raise ValueError(
                f"{names[i - 1]} has {shapes[i - 1][1]} columns but {names[i]} has {shape[0]} rows"
            )
    return named


def _checked_gate(gate: Tensor | None, nblocks: int, dtype: torch.dtype) -> Tensor | None:
    if gate is None:
        return None
    if gate.shape != (nblocks,):
        raise ValueError(f"the layout has {nblocks} blocks but gate has shape {tuple(gate.shape)}")
    if gate.is_complex():
        raise TypeError(f"gate must be real, not {gate.dtype}")
    return gate.to(_checks.real_dtype(dtype))
