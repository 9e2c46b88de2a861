"""Each kind of product at a usual size and with ten times the work: its rate, and its memory.

    python benchmarks/growth.py

Memory is a fresh process's peak beyond the operands and the result, as in memory.py. Needs Linux,
SciPy and PyTorch.
"""

import math
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse
import torch
from memory import MIB, in_fresh_process, peak_during

import tilemul as tm
import tilemul.torch as tt

Product = tuple[Callable[[], Any], float]  # and its multiply-adds
rng = np.random.default_rng(0)


def operand(*shape: int) -> np.ndarray:
    return rng.random(shape, np.float32)


def root(usual: int, factor: int, degree: int) -> int:
    return round(usual * factor ** (1 / degree))


def dense(subscripts: str, *shapes: tuple[int, ...]) -> Product:
    sizes = dict(zip(filter(str.isalpha, subscripts), sum(shapes, ()), strict=False))
    return partial(tm.einsum, subscripts, *(operand(*x) for x in shapes)), math.prod(sizes.values())


def matrix(side: int, density: float, block: int) -> tm.BlockSparse:
    layout = tm.layouts.random(side, density, block=block, seed=0)
    return tm.BlockSparse(layout, operand(layout.nblocks, block, block))


def sparse(side: int) -> Product:
    w = matrix(side, 0.2, 32)
    return partial(tm.matmul, w, operand(side, 64)), w.values.size * 64


def sampled(side: int) -> Product:
    layout = tm.layouts.random(side, 0.2, seed=0)
    a, b = operand(side, 64), operand(64, side)
    return lambda: tm.sampled_matmul(a, b, layout).values, layout.nblocks * 32 * 32 * 64


def sparse_squared(side: int) -> Product:
    w = matrix(side, 160 / side, 16)
    pairs = np.bincount(w.layout.rows, minlength=side)[w.layout.cols].sum()
    return lambda: (w @ w).values, pairs * 16**3


def mesh(nodes: int) -> Product:
    line = scipy.sparse.diags([1.0, 1, 1], [-1, 0, 1], shape=(nodes, nodes))
    cube = scipy.sparse.kron(scipy.sparse.kron(line, line), line, "csr")
    s = scipy.sparse.kron(cube, np.ones((3, 3)), "csr").astype(np.float32)
    s.eliminate_zeros()
    return partial(tm.matmul, tm.BlockSparse.from_scipy(s), operand(s.shape[1])), s.nnz


def attention(tokens: int, window: int | None, trains: bool) -> Product:
    inputs = [torch.randn(1, 8, tokens, 64, requires_grad=trains) for _ in range(3)]
    attend = partial(tt.attention, *inputs, causal=True, window=window)
    terms = 2 * 8 * 64 * np.minimum(np.arange(tokens) + 1, window or tokens).sum()
    if not trains:
        return attend, terms
    seed = torch.ones_like(inputs[0])
    torch.autograd.grad(2 * inputs[0], inputs[0], seed)  # which imports a part of PyTorch
    return lambda: [y := attend(), *torch.autograd.grad(y, inputs, seed)], 3 * terms


def experts(groups: int) -> Product:
    offsets = rng.multinomial(64 * groups, [1 / groups] * groups).cumsum()
    x, w = operand(64 * groups, 512), operand(groups, 1024, 512).swapaxes(1, 2)
    return partial(tm.grouped_matmul, x, w, offsets), x.size * 1024


def listed(count: int) -> Product:
    sides = rng.integers(1, 64, (count, 3))
    a, b = [operand(m, k) for m, k, _ in sides], [operand(k, n) for _, k, n in sides]
    return partial(tm.grouped_matmul, a, b), sides.prod(1).sum()


def int8(side: int) -> Product:
    layer = tt.accelerate(torch.nn.Linear(side, side, False), weights="int8")
    return partial(layer, torch.randn(64, side)), 64 * side**2


KINDS: dict[str, Callable[[int], Product]] = {
    "Square": lambda f: dense("ij,jk->ik", *[(root(2048, f, 3),) * 2] * 2),
    "16 rows": lambda f: dense("ij,jk->ik", (16, n := root(2048, f, 2)), (n, n)),
    "Long sum": lambda f: dense("ij,jk->ik", (16, 500_000 * f), (500_000 * f, 16)),
    "Stack": lambda f: dense("bij,bjk->bik", *[(5000 * f, 32, 32)] * 2),
    "`fbea,ecfd->dcba`": lambda f: dense("fbea,ecfd->dcba", *[(root(40, f, 6),) * 4] * 2),
    "`aebd,ce->dcba`": lambda f: dense("aebd,ce->dcba", (48, 48, 40 * f, 48), (24, 48)),
    "Block-sparse": lambda f: sparse(root(4096, f, 2)),
    "Sampled": lambda f: sampled(root(4096, f, 2)),
    "Sparse times sparse": lambda f: sparse_squared(8000 * f),
    "Mesh times a vector": lambda f: mesh(root(24, f, 3)),
    "Windowed attention": lambda f: attention(4096 * f, 256, False),
    "Causal attention, trained": lambda f: attention(root(2048, f, 2), None, True),
    "Experts": lambda f: experts(16 * f),
    "A list": lambda f: listed(1000 * f),
    "An int8 layer": lambda f: int8(root(2048, f, 2)),
}


def measure(kind: str, factor: int) -> tuple[float, float]:
    """GFLOP/s, and MiB."""
    call, terms = KINDS[kind](factor)
    peak, result = peak_during(call)
    peak -= sum(x.nbytes for x in (result if isinstance(result, list) else [result]))
    del result
    once = timeit.timeit(call, number=1)
    seconds = min(timeit.repeat(call, number=1, repeat=3 + int(1 / once)))
    return 2 * terms / seconds / 1e9, max(peak, 0) / MIB


def main() -> None:
    print("| Product | GFLOP/s | At 10x | MiB | At 10x |\n|---|---|---|---|---|")
    for kind in KINDS:
        usual, grown = (in_fresh_process(measure, kind, factor) for factor in (1, 10))
        cells = (f"{x:.0f}" for pair in zip(usual, grown, strict=True) for x in pair)
        print(f"| {kind} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
