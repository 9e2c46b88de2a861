"""Rounds weights to four bits, such that a layer's outputs move least.

A change D of the weights costs the trace of D C D', where C is the inputs' covariance. The inputs
are rounded one after another, the strongest first, and each is first moved to make up for the
errors of those before it. That is Frantar and others' GPTQ, in the form that needs no inverse of C.
"""

from __future__ import annotations

import torch
from torch import Tensor

from tilemul.torch._dense import matmul
from tilemul.torch._ops._packing import QUANTIZATION_BLOCK
from tilemul.torch._training._moments import cholesky
from tilemul.torch._weights._int8 import in_blocks

_LEAST, _MOST = -8, 7
# The values to which a scale may bring its block's extreme. Beyond -8 it is clipped.
_EXTREMES = -7.0, -7.5, -8.0, -8.4, -8.8, -9.3, -10.0
_INPUTS_AT_ONCE = 16, 256  # whose errors one product passes on, within and between groups
_ELEMENTS_AT_ONCE = 1 << 17  # of the search for scales, which then stays in the cache


def _best_scales(matrix: Tensor, costs: Tensor, largest: float) -> Tensor:
    """`costs` weighs the squared error of each input."""
    blocks, costs = in_blocks(matrix), in_blocks(costs)
    extreme = blocks.gather(2, blocks.abs().argmax(2, keepdim=True))
    unit = extreme.where(extreme != 0, 1)
    blocks /= unit  # whose squares neither overflow nor vanish
    limit = largest / -_LEAST * (1 - 2**-7)
    candidates = (extreme / extreme.new_tensor(_EXTREMES)).clamp_(-limit, limit).bfloat16()
    errors = []
    for scale in (candidates / unit).split(1, 2):
        error = (blocks / scale).nan_to_num_().round_().clamp_(_LEAST, _MOST).mul_(scale)
        errors.append(error.sub_(blocks).square_().mul_(costs).sum(2))
    return candidates.gather(2, torch.stack(errors, 2).argmin(2, keepdim=True))[..., 0]


def _round_in_turn(targets: Tensor, weights: Tensor, steps: Tensor, shares: Tensor) -> None:
    """Each has a row for each input. The targets become the values, and the weights their errors.

    `shares[j, k]` is how much of the error of input j input k makes up for.
    """
    size = next((x for x in _INPUTS_AT_ONCE[::-1] if x < len(targets)), 0)
    if not size:
        rows = zip(targets, weights, steps, steps.where(steps != 0, 1), shares, strict=True)
        for target, weight, step, divisor, share in rows:
            target.div_(divisor).round_().clamp_(_LEAST, _MOST)
            targets.addr_(share, weight.addcmul_(target, step, value=-1))
        return
    for first in range(0, len(targets), size):
        now, later = slice(first, first + size), slice(first + size, None)
        _round_in_turn(targets[now], weights[now], steps[now], shares[now, now])
        matmul(shares[now, later].T, weights[now], targets[later], beta=1)


def round_to_int4(matrix: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
    """The values and the scales, in plain order, of a matrix of (outputs, inputs) on the CPU."""
    largest = min(torch.finfo(matrix.dtype).max, torch.finfo(torch.float32).max)
    order = covariance.diagonal().argsort(stable=True)
    factor = cholesky(covariance[order][:, order]).flip(0, 1).float()
    order = order.flip(0)
    costs = factor.diagonal()[order.argsort()].square()
    parts = matrix.split(_ELEMENTS_AT_ONCE // matrix.shape[1] + 1)
    scales = torch.cat([_best_scales(rows, costs / costs.max(), largest) for rows in parts])

    weights = matrix.T.contiguous()[order].float()
    values, steps = weights.clone(), scales.T.float().contiguous()[order // QUANTIZATION_BLOCK]
    _round_in_turn(values, weights, steps, (factor / factor.diagonal()).triu_(1))
    return values.to(torch.int8)[order.argsort()].T.contiguous(), scales
