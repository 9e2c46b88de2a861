"""int8 weights: a value from -127 to 127, and a bfloat16 scale for each quantization block."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from tilemul.torch._ops._index import has_data
from tilemul.torch._ops._packing import QUANTIZATION_BLOCK, dequantize, scales_shape
from tilemul.torch._ops._quantized import TYPES
from tilemul.torch._weights._quantized import QuantizedWeight, Role

_ELEMENTS_AT_ONCE = 1 << 19  # bounds the float32 temporaries


class Int8Weight(QuantizedWeight):
    format = "int8"

    @classmethod
    def rounded(cls, floats: Tensor, role: Role) -> QuantizedWeight:
        """To the nearest values."""
        return cls.of(*_quantize(as_matrix(floats, role)), role, floats.dtype)

    @classmethod
    def rewritten(cls, old: QuantizedWeight, floats: Tensor) -> QuantizedWeight:
        if floats.ndim != old.ndim or not floats.is_floating_point():
            raise TypeError(f"a quantized weight cannot become a {floats.ndim}-D {floats.dtype}")
        matrix = as_matrix(floats, old.role)
        if problem := problem_with_range(matrix):
            raise ValueError(f"the new weight {problem}")
        role = old.role._replace(shape=tuple(matrix.shape))
        values, scales = _quantize(matrix)
        if role.shape[1:] == old.role.shape[1:] and has_data(matrix) and not old.is_meta:
            before = [x.to(matrix.device) for x in old.plain()]
            kept = [
                x[: min(len(matrix), len(before[0]))] for x in (matrix, values, scales, *before)
            ]
            is_same = _keep_what_stays(*[x.flatten(0, -2) for x in kept], dtype=old.dtype)
            if is_same and role == old.role and floats.device == old.device:
                return old.of(old.stored_values, old.stored_scales, role, floats.dtype)
        return cls.of(values, scales, role, floats.dtype)


def as_matrix(weight: Tensor, role: Role) -> Tensor:
    """With the inputs along its last axis."""
    return weight.detach().mT if role.is_transposed else weight.detach()


def problem_with_range(weight: Tensor) -> str | None:
    """What keeps a quantized weight from representing it."""
    if not has_data(weight):
        return None
    largest = torch.stack(weight.detach().aminmax()).abs().max().item()
    if not math.isfinite(largest):
        return "has a NaN or an infinity, which integers have not"
    least_scale = torch.finfo(torch.bfloat16).smallest_normal
    if largest and not least_scale <= largest <= torch.finfo(torch.float32).max:
        return f"reaches {largest:.3g}, which is beyond the range of the scales"
    return None


def in_blocks(rows: Tensor) -> Tensor:
    """In float32, with an axis along each quantization block."""
    padded = nn.functional.pad(rows.float(), (0, -rows.shape[-1] % QUANTIZATION_BLOCK))
    return padded.reshape(*scales_shape(rows.shape), QUANTIZATION_BLOCK)


def _in_parts(*matrices: Tensor) -> Iterator[tuple[Tensor, ...]]:
    step = _ELEMENTS_AT_ONCE // max(matrices[0].shape[1], 1) + 1
    return zip(*[x.split(step) for x in matrices], strict=True)


def _quantize(matrix: Tensor) -> tuple[Tensor, Tensor]:
    if matrix.ndim > 2:
        values, scales = map(torch.stack, zip(*map(_quantize, matrix), strict=True))
        return values, scales
    values = matrix.new_empty(matrix.shape, dtype=torch.int8)
    scales = matrix.new_empty(scales_shape(matrix.shape), dtype=torch.bfloat16)
    for rows, their_values, their_scales in _in_parts(matrix, values, scales):
        blocks = in_blocks(rows)
        their_scales.copy_(scale := _scales_for(blocks.abs().amax(2)))
        steps = blocks.div_(scale.where(scale > 0, 1)[..., None])
        their_values.copy_(steps.round_().flatten(1)[:, : matrix.shape[1]])
    return values, scales


def _keep_what_stays(*matrices: Tensor, dtype: torch.dtype) -> bool:
    """Corrects the new values and scales by the old ones. Returns whether all are as before.

    A block that has not changed keeps its bits. One that has changed by under half a step, as by
    merging an adapter, would lose that change if it were rounded to the nearest values. It is
    rounded up or down by chance instead, which is right on average.
    """
    is_same = True
    for new, values, scales, old_values, old_scales in _in_parts(*matrices):
        blocks, scale = in_blocks(new), scales.float()
        change = (blocks - in_blocks(dequantize(old_values, old_scales, dtype))).abs_().mean(2)
        chance = torch.Generator(new.device).manual_seed(int(values.sum()))
        noise = torch.rand(blocks.shape, generator=chance, device=new.device).sub_(0.5)
        steps = blocks / scale.where(scale > 0, 1)[..., None]
        steps += noise.mul_((2 * change < scale)[..., None] & (blocks != 0))
        steps = steps.round_().clamp_(-127, 127).where(change[..., None] > 0, in_blocks(old_values))
        values.copy_(steps.flatten(1)[:, : new.shape[1]])
        scales.copy_(scales.where(change > 0, old_scales))
        is_same = is_same and not change.any()
    return is_same


def _scales_for(largest: Tensor) -> Tensor:
    """From each block's largest magnitude. Rounded up to bfloat16, so that no value exceeds 127."""
    ulp = 0x10000  # bfloat16's last place, in the bits of a float32
    bits = ((largest / 127).view(torch.int32) + ulp - 1) & -ulp
    # A weight near the largest of a type must not be rounded to what that type takes for infinite.
    while has_data(bits):
        scales = bits.view(torch.float32)
        rounded = (largest / scales).round() * scales
        overflows = [rounded.to(x).isinf() & largest.to(x).isfinite() for x in TYPES]
        if not (is_too_large := torch.stack(overflows).any(0)).any():
            break
        bits = bits + is_too_large.int() * ulp
    return bits.view(torch.float32)
