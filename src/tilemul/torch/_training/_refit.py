"""Which blocks a layer misses least, and the best weights without them.

A change D of the weights costs the trace of D C D', where C is the inputs' covariance. That is a
problem of least squares for each block row. Its blocks go a few at a time, by what each would cost
once the others have made up for it: the optimal brain surgeon of Hassibi and Stork, which Frantar
and Alistarh's SparseGPT brought to such layers.
"""

from __future__ import annotations

import itertools

import torch
from torch import Tensor, nn

from tilemul.torch._dense import einsum, matmul
from tilemul.torch._training._moments import cholesky, scale_of

_ROUNDS = 12
_ELEMENTS_AT_ONCE = 1 << 23


def _drop_blocks(weights: Tensor, inverse: Tensor, width: int, count: int) -> Tensor:
    """Drops `count` blocks of each block row, and refits the rest in place. Returns which went.

    `weights` is (block rows, height, inputs). Without the dropped inputs, the covariance's
    inverse is `inverse - factor' factor`.
    """
    rows, _, inputs = weights.shape
    columns, lanes = inputs // width, torch.arange(width)
    factor = weights.new_empty(rows, count * width, inputs)
    diagonal = inverse.view(columns, width, columns, width).diagonal(0, 0, 2).permute(2, 0, 1)
    diagonal = diagonal.repeat(rows, 1, 1, 1)
    is_gone = torch.zeros(rows, columns, dtype=torch.bool)
    ends = sorted({count * done // _ROUNDS for done in range(_ROUNDS + 1)})
    for start, end in itertools.pairwise(ends):
        blocks = weights.unflatten(2, (columns, width)).permute(0, 2, 3, 1)
        diagonal[is_gone] = torch.eye(width, dtype=weights.dtype)
        whitened = torch.linalg.solve_triangular(cholesky(diagonal), blocks, upper=False)
        costs = whitened.square_().sum((2, 3))
        going = costs.masked_fill_(is_gone, torch.inf).topk(end - start, largest=False).indices
        is_gone.scatter_(1, going, True)

        at = (going[..., None] * width + lanes).flatten(1)
        known, new = factor[:, : start * width], factor[:, start * width : end * width]
        theirs = matmul(_columns(known, at).mT, known, inverse[at], alpha=-1, beta=1)
        lower = cholesky(_columns(theirs, at))
        identity = torch.eye(at.shape[1], dtype=weights.dtype)
        solver = torch.linalg.solve_triangular(lower, identity, upper=False)
        matmul(solver, theirs, new)
        matmul(matmul(_columns(weights, at), solver.mT), new, weights, alpha=-1, beta=1)
        by_block = new.unflatten(2, (columns, width))
        einsum("rkci,rkcj->rcij", by_block, by_block, out=diagonal, alpha=-1, beta=1)
    return is_gone


def _columns(matrices: Tensor, at: Tensor) -> Tensor:
    return matrices.gather(2, at[:, None].expand(-1, matrices.shape[1], -1))


def prune(
    weight: Tensor, covariance: Tensor, block: tuple[int, int], count: int
) -> tuple[Tensor, Tensor]:
    """The mask of `count` blocks, and the weight that is best on them, in float64.

    All block rows keep as many blocks, to within one. If they competed, rows with small outputs
    would lose nearly all of theirs, however much the model needs them.
    """
    (outputs, inputs), (height, width) = weight.shape, block
    # Padded to whole blocks, with inputs that stand alone and have no weights.
    padding = torch.eye(-inputs % width, dtype=weight.dtype)
    inverse = torch.block_diag(torch.cholesky_inverse(cholesky(covariance)), padding)
    weights = nn.functional.pad(weight, (0, len(padding), 0, -outputs % height))
    weights = weights.unflatten(0, (-1, height))
    scales = scale_of(weights, (1, 2))
    weights = (weights / scales).to(weight.dtype, memory_format=torch.contiguous_format)
    kept = torch.empty(len(weights), len(inverse) // width, dtype=torch.bool)
    each, spare = divmod(count, len(weights))
    strongest = einsum("rhi,rhi,i->r", *[weights[..., :inputs]] * 2, covariance.diagonal())
    order = (strongest.log2() + 2 * scales.flatten().log2()).argsort(descending=True, stable=True)
    for rows, stay in ((order[:spare], each + 1), (order[spare:], each)):
        go = kept.shape[1] - stay
        step = _ELEMENTS_AT_ONCE // ((max(go, 0) * width + height) * len(inverse)) + 1
        for some in rows.split(step) if len(rows) else ():
            part = weights[some]
            kept[some] = ~_drop_blocks(part, inverse, width, go)
            weights[some] = part * kept[some].repeat_interleave(width, 1)[:, None]
    return kept, (weights * scales).flatten(0, 1)[:outputs, :inputs]
