"""Block-sparse matrices as dense tensors, for references."""

import torch


def tiles_of(matrix, layout):
    (height, width), (rows, cols) = layout.block, layout.shape
    padded = torch.nn.functional.pad(matrix, (0, -cols % width, 0, -rows % height))
    return padded.unflatten(1, (-1, width)).unflatten(0, (-1, height)).transpose(1, 2)


def blocks_of(matrix, layout):
    return tiles_of(matrix, layout)[layout.rows.tolist(), layout.cols.tolist()]


def masked(matrix, layout, gate=None):
    """The dense matrix that the blocks of `matrix` make."""
    factors = matrix.new_zeros(layout.mask.shape)
    factors[layout.rows.tolist(), layout.cols.tolist()] = 1 if gate is None else gate
    factors = factors.repeat_interleave(layout.block[0], 0).repeat_interleave(layout.block[1], 1)
    return matrix * factors[: len(matrix), : matrix.shape[1]]
