"""tilemul beside SciPy and MKL on SciPy's own matrices, in float64."""

import operator
import warnings
from collections.abc import Iterator
from functools import partial, reduce
from pathlib import Path
from typing import Any

import numpy as np
from scipy import io, sparse
from threadpoolctl import threadpool_limits

import tilemul as tm
from benchmarks.harness import Call, Rows, best_times, rng

FILES = Path(__file__).parents[1] / "build/matrices"
PAUSE = 0.03  # in seconds, for the threads of the library before to go to sleep


def _stencil(side: int) -> Any:
    return sparse.diags([1.0, 1, 1], [-1, 0, 1], shape=(side, side))


def _csr(matrix: Any) -> Any:
    csr = sparse.csr_array(matrix, dtype=float)
    csr.eliminate_zeros()
    return csr


def mesh(side: int, unknowns: int) -> Any:
    return _csr(reduce(sparse.kron, [_stencil(side)] * 3 + [np.ones((unknowns, unknowns))]))


def _matrices() -> Iterator[tuple[str, Any]]:
    for side, unknowns in (40, 1), (24, 3), (23, 5), (16, 6), (8, 21):
        yield f"27-point mesh, {side}<sup>3</sup> nodes of {unknowns}", mesh(side, unknowns)
    yield "5-point grid of 701<sup>2</sup>", _csr(sparse.kronsum(_stencil(701), _stencil(701)))
    for rows, columns, per_row in (3000, 23000, 200), (300_000, 300_000, 8):
        matrix = sparse.random_array((rows, columns), density=per_row / columns, rng=rng)
        yield f"Random {rows} x {columns}, {per_row} a row", _csr(matrix)
    for file in sorted(FILES.glob("*.mtx*")):
        yield file.name.partition(".")[0], _csr(io.mmread(file))


def _by_mkl(matrix: Any, x: np.ndarray) -> Call:
    """MKL's threaded CSR, through PyTorch. A transposed matrix is converted for it, untimed."""
    import torch

    csr = matrix.tocsr()
    arrays = map(torch.from_numpy, (csr.indptr, csr.indices, csr.data))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that its sparse tensors are in beta
        return partial(
            operator.matmul, torch.sparse_csr_tensor(*arrays, csr.shape), torch.from_numpy(x)
        )


def scipy() -> Rows:
    """The best of five turns. The first speed-up is that of `w @ x`."""
    convert = tm.BlockSparse.from_scipy
    for name, csr in _matrices():
        w, bsr = convert(csr), csr.tobsr()
        x, y, many = (rng.random(shape) for shape in (*csr.shape[::-1], (csr.shape[1], 8)))
        row = {"Matrix": name, "Block": "{}x{}".format(*w.layout.block)}
        for heading, dense, *matrices in [
            ("Speed-up", x, w, csr, bsr),
            ("Speed-up of `w.T @ x`", y, w.T, csr.T, bsr.T),
            ("Speed-up of 8 columns", many, convert(csr, columns=8), csr, bsr),
        ]:
            products = [partial(operator.matmul, each, dense) for each in matrices]
            own, *by_scipy, by_mkl = best_times(*products, _by_mkl(matrices[1], dense), pause=PAUSE)
            row |= {heading: min(by_scipy) / own, f"{heading} over MKL": by_mkl / own}
        converting, to_bsr = best_times(partial(convert, csr), csr.tobsr)
        yield row | {"Converting": converting / to_bsr}


def accelerated_over(product: Call, *peers: Call) -> list[float]:
    """The speed-up over the same call without `accelerate`, and over each peer."""
    turns = []
    for _ in range(3):
        with tm.accelerate():
            own = best_times(product, rounds=2, pause=PAUSE)
        turns.append(own + best_times(product, *peers, rounds=2, pause=PAUSE))
    own, *others = np.min(turns, axis=0).tolist()
    return [seconds / own for seconds in others]


def in_place() -> Rows:
    """The best of six turns. The first speed-up is that of `a @ x`."""
    for name, csr in _matrices():
        x, y, many = (rng.random(shape) for shape in (*csr.shape[::-1], (csr.shape[1], 16)))
        forward, backward = partial(operator.matmul, csr, x), partial(operator.matmul, csr.T, y)
        over_scipy, over_mkl = accelerated_over(forward, _by_mkl(csr, x))
        row = {"Matrix": name, "Speed-up": over_scipy, "Speed-up over MKL": over_mkl}
        row["Speed-up of `x @ a`"] = accelerated_over(backward)[0]
        row["Speed-up of 16 columns"] = accelerated_over(partial(operator.matmul, csr, many))[0]
        if np.square(np.diff(csr.tocsc().indptr), dtype=float).sum() < 1e8:
            gram = partial(operator.matmul, csr, csr.T.tocsr())
            row["Speed-up of `a @ b`"] = accelerated_over(gram)[0]
        with threadpool_limits(1):
            alone = [accelerated_over(product)[0] for product in (forward, backward)]
        yield row | {"Speed-up on one thread": alone[0], "Speed-up of `x @ a` on one": alone[1]}


def spgemm() -> Rows:
    """The best of five turns, beside SciPy's CSR for single elements, and otherwise its BSR."""
    for side, block, percent in (20_000, 1, 0.05), (2400, 6, 2), (3072, 16, 5), (3072, 32, 20):
        layout = tm.layouts.random(side, percent / 100, block=block, seed=0)
        w = tm.BlockSparse(layout, rng.random((layout.nblocks, block, block)))
        peer = w.to_scipy().tocsr() if block == 1 else w.to_scipy()
        ours, theirs = best_times(*(partial(operator.matmul, x, x) for x in (w, peer)))
        yield {
            "`w @ w`": f"Side {side}, {percent}% of blocks of {block}",
            "Speed-up": theirs / ours,
        }
