"""Every differentiable function and layer, beside the same in PyTorch's own operators."""

from typing import Any, NamedTuple

import torch
from torch.nn import functional

import tilemul as tm
import tilemul.torch as tt

# Ragged on both sides, with an empty block row and column.
LAYOUT = tm.Layout([[1, 0, 1], [0, 0, 0], [1, 0, 1]], (2, 3), (5, 7))
# The middle group is empty. Each row has a 1 for its group.
ENDS, MEMBERS = [3, 3, 4], torch.eye(3)[[0, 0, 0, 2]]
ACTIVATIONS = {
    None: lambda x: x,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": lambda x: x * torch.sigmoid(x),
}


class Case(NamedTuple):
    ours: Any
    theirs: Any
    shapes: list

    def arguments(self, *batch, dtype=torch.float64):
        return tuple(torch.randn((*batch, *shape), dtype=dtype) for shape in self.shapes)


def placement(layout):
    """(block, row in it, column in it, row, column) is 1 where that element of the values lies."""
    (height, width), ones = layout.block, torch.zeros(layout.nblocks, *layout.block, *layout.shape)
    for block, (row, col) in enumerate(zip(layout.rows, layout.cols, strict=True)):
        for i in range(min(height, layout.shape[0] - row * height)):
            for j in range(min(width, layout.shape[1] - col * width)):
                ones[block, i, j, row * height + i, col * width + j] = 1
    return ones


PLACEMENT = placement(LAYOUT)


def dense(values, gate):
    return torch.einsum("bij,bijrc->rc", values * gate[:, None, None], PLACEMENT.to(values.dtype))


def blocks_of(matrix, gate):
    return torch.einsum("rc,bijrc->bij", matrix, PLACEMENT.to(matrix.dtype)) * gate[:, None, None]


def einsum(subscripts, *shapes, **options):
    return Case(
        lambda *operands: tt.einsum(subscripts, *operands, **options),
        lambda *operands: options.get("alpha", 1) * torch.einsum(subscripts, *operands),
        shapes,
    )


def linear(activation, *shapes):
    return Case(
        lambda *tensors: tt.linear(*tensors, activation=activation),
        lambda x, weight, bias=0: ACTIVATIONS[activation](functional.linear(x, weight) + bias),
        shapes,
    )


def conv(activation, options, *shapes):
    return Case(
        lambda *tensors: tt.conv(*tensors, **options, activation=activation),
        lambda *tensors: ACTIVATIONS[activation](functional.conv1d(*tensors, **options)),
        shapes,
    )


def layer(normalised):
    module = tt.BlockSparseLinear(7, 5, layout=LAYOUT, gated=True)
    names = ["values", "gate", "bias", "gain"][: 3 + normalised]
    if normalised:
        module.weight_norm()

    def ours(x, *parameters):
        return torch.func.functional_call(module, dict(zip(names, parameters, strict=True)), x)

    def theirs(x, values, gate, bias, gain=None):
        weight = dense(values, gate)
        if normalised:
            squares = weight.square().sum(1)
            weight = weight * (gain / torch.where(squares == 0, 1, squares).sqrt())[:, None]
        return x @ weight.T + bias

    return Case(ours, theirs, [(2, 7), (4, 2, 3), (4,), (5,), (5,)][: 4 + normalised])


CASES = {
    "matmul": Case(tt.matmul, torch.matmul, [(2, 3), (3, 4)]),
    "matmul of vectors": Case(tt.matmul, torch.matmul, [(3,), (3,)]),
    "matmul of stacks": Case(tt.matmul, torch.matmul, [(2, 1, 1, 3), (2, 3, 2)]),
    "matmul with itself": Case(lambda a: tt.matmul(a, a), lambda a: a @ a, [(3, 3)]),
    "einsum": einsum("bij,jk,k->bi", (2, 2, 3), (3, 2), (2,), alpha=2),
    "einsum with a diagonal": einsum("iij,kl->ik", (2, 2, 3), (2, 1)),
    "einsum on a path": einsum("ij,jk,kl->li", (2, 3), (3, 2), (2, 3), optimize=[(0, 2), (0, 1)]),
    "einsum in slices": einsum("ij,jk,kl->il", (2, 3), (3, 2), (2, 2), memory_limit=2),
    "linear without bias": linear(None, (3,), (2, 3)),
    **{f"linear {name}": linear(name, (2, 2, 3), (4, 3), (4,)) for name in ACTIVATIONS},
    "conv": conv(None, {"stride": 2, "padding": 1, "groups": 2}, (1, 2, 4), (2, 1, 3)),
    "conv gelu": conv("gelu", {"padding": "same"}, (2, 1, 3), (2, 1, 3), (2,)),
    "sparse_matmul": Case(
        lambda x, values, gate: tt.sparse_matmul(x, values, LAYOUT, axis=0, gate=gate),
        lambda x, values, gate: dense(values, gate).T @ x,
        [(5, 2), (4, 2, 3), (4,)],
    ),
    "sampled_matmul": Case(
        lambda a, b, c, d, gate: tt.sampled_matmul([a, c], [b, d], LAYOUT, gate=gate, alpha=2),
        lambda a, b, c, d, gate: 2 * blocks_of(a @ b + c @ d, gate),
        [(5, 2), (2, 7), (5, 1), (1, 7), (4,)],
    ),
    "grouped rows": Case(
        lambda a, b: tt.grouped_matmul(a, b, torch.tensor(ENDS)),
        lambda a, b: torch.einsum("rk,gkn,rg->rn", a, b, MEMBERS.to(a.dtype)),
        [(4, 2), (3, 2, 3)],
    ),
    "grouped rows, transposed": Case(
        lambda a, b: tt.grouped_matmul(a, b.mT, torch.tensor(ENDS)),
        lambda a, b: torch.einsum("rk,gnk,rg->rn", a, b, MEMBERS.to(a.dtype)),
        [(4, 2), (3, 3, 2)],
    ),
    "grouped terms": Case(
        lambda a, b: tt.grouped_matmul(a, b, torch.tensor(ENDS)),
        lambda a, b: torch.einsum("mr,rn,rg->gmn", a, b, MEMBERS.to(a.dtype)),
        [(2, 4), (4, 3)],
    ),
    "layer": layer(False),
    "normalised layer": layer(True),
}
