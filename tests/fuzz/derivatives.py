"""Gradients, tangents and second derivatives of random products, against PyTorch's own."""

from fuzz.dense import labelled_shapes, spelled
from fuzz.sparse import random_layout


def _einsum(draw, torch, tt):
    terms, output, shapes = labelled_shapes(draw, draw.choice([1, 2, 2, 2, 3, 4]))
    subscripts, conj = spelled(terms, output), [draw.chance(0.3) for _ in terms]
    options = {"conj": conj, "alpha": draw.choice([1, 1, -2])}
    if len(terms) > 2:
        options["memory_limit"] = draw.choice([None, max(draw.budget // 20, 8)])
    draw.note(subscripts=subscripts, options=options)

    def theirs(*operands):
        operands = [x.conj() if flag else x for x, flag in zip(operands, conj, strict=True)]
        return options["alpha"] * torch.einsum(subscripts, *operands)

    return lambda *operands: tt.einsum(subscripts, *operands, **options), theirs, shapes


def _matmul(draw, torch, tt):
    *stack, m, k, n = draw.sizes(3 + draw.choice([0, 0, 1, 2]))
    shapes = [
        [k] if draw.chance(0.2) else [1 if draw.chance(0.3) else x for x in stack] + matrix
        for matrix in ([m, k], [k, n])
    ]
    return tt.matmul, torch.matmul, shapes


def _sparse(draw, torch, tt):
    rows, columns, depth = draw.sizes(3)
    layout = random_layout(draw, (rows, columns))
    (rows, columns), (height, width), grid = layout.shape, layout.block, layout.mask.shape
    places = torch.tensor(layout.rows), torch.tensor(layout.cols)
    values, gate = [layout.nblocks, height, width], [layout.nblocks]

    def dense(values, gate):
        tiles = values.new_zeros(*grid, height, width).index_put(
            places, values * gate[:, None, None]
        )
        return tiles.transpose(1, 2).reshape(grid[0] * height, grid[1] * width)[:rows, :columns]

    def blocks(a, b, gate):
        padded = torch.nn.functional.pad(a @ b, (0, -columns % width, 0, -rows % height))
        tiles = padded.reshape(grid[0], height, grid[1], width).transpose(1, 2)
        return tiles[places] * gate.real[:, None, None]

    if draw.chance(0.4):
        return (
            lambda a, b, gate: tt.sampled_matmul(a, b, layout, gate=gate.real),
            blocks,
            [[rows, depth], [depth, columns], gate],
        )
    flip = draw.chance(0.5)
    return (
        lambda x, w, gate: tt.sparse_matmul(x, w, layout, transpose=flip, gate=gate.real),
        lambda x, w, gate: x @ (dense(w, gate.real).T if flip else dense(w, gate.real)),
        [[depth, columns if flip else rows], values, gate],
    )


def against_pytorch(draw):
    import torch

    import tilemul.torch as tt

    draw.budget = min(draw.budget, 5_000)
    kind, dtype = draw.choice([_einsum, _einsum, _matmul, _sparse]), draw.choice("ddD")
    ours, theirs, shapes = kind(draw, torch, tt)
    how = draw.choice(["backward", "backward", "vjp", "jvp", "second"])
    wanted = draw.sample(range(len(shapes)), draw.randint(1, len(shapes)))
    draw.note(kind=kind.__name__, shapes=shapes, dtype=dtype, how=how, wanted=wanted)

    def whole_numbers(shape):
        return torch.tensor(draw.values(shape, dtype))

    inputs, tangents = ([whole_numbers(shape) for shape in shapes] for _ in range(2))
    upstream = whole_numbers(theirs(*inputs).shape)

    def derivatives(product):
        def of_wanted(*chosen):
            given = dict(zip(wanted, chosen, strict=True))
            return product(*(given.get(i, x) for i, x in enumerate(inputs)))

        chosen, along = (tuple(x[i].clone() for i in wanted) for x in (inputs, tangents))
        if how == "jvp":
            return torch.func.jvp(of_wanted, chosen, along)
        if how == "vjp":
            return torch.func.vjp(of_wanted, *chosen)[1](upstream)
        result = of_wanted(*(x.requires_grad_() for x in chosen))
        if how == "backward":
            return torch.autograd.grad(result, chosen, upstream)
        first = torch.autograd.grad(result * result, chosen, upstream, create_graph=True)
        return torch.autograd.grad(first, chosen, along, materialize_grads=True)

    torch.testing.assert_close(derivatives(ours), derivatives(theirs), rtol=1e-12, atol=0)
