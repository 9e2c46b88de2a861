"""The packed order of quantized weights, which core/microkernels/weight_format.h describes.

In plain order a matrix is int8 of shape (outputs, inputs), whatever its format, with a bfloat16
scale for each quantization block. Packed, the values are uint8 of shape (panels, blocks, bytes),
and the scales are (panels, blocks, 16). A stack of matrices has one more axis in front.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

QUANTIZATION_BLOCK = 32  # the inputs of one output that share a scale
PANEL_ROWS = 16
BITS = {"int8": 8, "int4": 4}  # by format


def scales_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """In plain order."""
    return *shape[:-1], -(-shape[-1] // QUANTIZATION_BLOCK)


def packed_shapes(format: str, shape: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of the values and of the scales."""
    *stack, outputs, blocks = scales_shape(shape)
    grid = *stack, -(-outputs // PANEL_ROWS), blocks
    return (*grid, PANEL_ROWS * QUANTIZATION_BLOCK * BITS[format] // 8), (*grid, PANEL_ROWS)


def is_packed(values: Tensor) -> bool:
    return values.dtype is torch.uint8


def pack(format: str, values: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    bits, (outputs, inputs) = BITS[format], values.shape[-2:]
    padding = 0, -inputs % QUANTIZATION_BLOCK, 0, -outputs % PANEL_ROWS
    shapes = packed_shapes(format, values.shape)
    stored = nn.functional.pad(values, padding).view(torch.uint8).add_(1 << bits - 1)
    quads = stored.unflatten(-1, (-1, 8 // bits, 4))
    words = quads[..., 0, :] if bits == 8 else quads[..., 0, :].add(quads[..., 1, :], alpha=16)
    words = words.contiguous().view(torch.int32).unflatten(-3, (-1, PANEL_ROWS)).transpose(-3, -2)
    scales = nn.functional.pad(scales, (0, 0, *padding[2:])).unflatten(-2, (-1, PANEL_ROWS))
    return words.flatten().view(torch.uint8).view(shapes[0]), scales.mT.contiguous()


def _words(values: Tensor) -> Tensor:
    """As (panels, rows, words, 4)."""
    lines = values.shape[-2] * values.shape[-1] // (4 * PANEL_ROWS)
    return values.reshape(*values.shape[:-2], lines, PANEL_ROWS, 4).transpose(-3, -2)


def _signed(format: str, words: Tensor, inputs: int) -> Tensor:
    """It keeps to operators that ONNX has."""
    if BITS[format] == 4:
        words = words.short()  # PyTorch's exporter takes a shifted byte for a signed one
        high = words >> 4
        words = torch.cat([words - 16 * high, high], -1)
    return (words.flatten(-2)[..., :inputs] - (1 << BITS[format] - 1)).to(torch.int8)


def unpack(
    format: str, values: Tensor, scales: Tensor, shape: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """To plain order, unless they have that. `shape` ends with the outputs and the inputs."""
    if not is_packed(values):
        return values, scales
    outputs, inputs = shape[-2:]
    words = _words(values).flatten(-4, -3)[..., :outputs, :, :]
    scales = scales.transpose(-2, -1).flatten(-3, -2)[..., :outputs, :]
    # A copy, since safetensors refuses a tensor that is only a part of its memory.
    scales = scales.clone(memory_format=torch.contiguous_format)
    return _signed(format, words, inputs).contiguous(), scales


def dequantize(values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """From plain order. Exact in float32."""
    inputs, length = values.shape[-1], scales.shape[-1] * QUANTIZATION_BLOCK
    whole = nn.functional.pad(values, (0, length - inputs)) if length > inputs else values
    blocks = whole.reshape(*scales.shape, QUANTIZATION_BLOCK).float() * scales.float()[..., None]
    return blocks.flatten(-2)[..., :inputs].to(dtype).contiguous()


def embedding(
    index: Tensor,
    format: str,
    values: Tensor,
    scales: Tensor,
    shape: Sequence[int],
    dtype: torch.dtype,
) -> Tensor:
    """`F.embedding` of the dequantized matrix."""
    if not is_packed(values):
        values, scales = (nn.functional.embedding(index, x) for x in (values, scales))
        return dequantize(values, scales, dtype)
    # Indexing alone would accept a negative number, or one of the last panel's padding.
    rows = nn.functional.embedding(index, torch.arange(shape[0], device=values.device)[:, None])
    panel, row = rows.flatten() // PANEL_ROWS, rows.flatten() % PANEL_ROWS
    found = _signed(format, _words(values)[panel, row], shape[1]), scales[panel, :, row]
    return dequantize(*found, dtype).reshape(*index.shape, shape[1])
