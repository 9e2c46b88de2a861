"""tilemul beside SciPy on SciPy's own matrices, in float64 and with no block given.

    python benchmarks/scipy_matrices.py [FILE.mtx ...]

A speed-up is over the faster of CSR and `tobsr()`. Converting is in multiples of `tobsr()`'s time.
"""

import argparse
import operator
from collections.abc import Iterator
from functools import partial, reduce
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse
from conditions import best_times

import tilemul as tm

rng = np.random.default_rng(0)


def stencil(side: int) -> Any:
    return scipy.sparse.diags([1.0, 1, 1], [-1, 0, 1], shape=(side, side))


def mesh(side: int, unknowns: int) -> Any:
    return reduce(scipy.sparse.kron, [stencil(side)] * 3 + [np.ones((unknowns, unknowns))])


def matrices(files: list[str]) -> Iterator[tuple[str, Any]]:
    for side, unknowns in (40, 1), (24, 3), (23, 5), (16, 6), (8, 21):
        yield f"27-point mesh of {side}^3 x {unknowns}", mesh(side, unknowns)
    yield "5-point grid of 701^2", scipy.sparse.kronsum(stencil(701), stencil(701))
    for shape, per_row in ((3000, 23000), 200), ((300_000, 300_000), 8):
        matrix = scipy.sparse.random_array(shape, density=per_row / shape[1], rng=rng)
        yield f"random {shape[0]} x {shape[1]}", matrix
    for file in files:
        yield file.rpartition("/")[2], scipy.io.mmread(file)


def speed_up(ours: tuple[Any, Any], *theirs: tuple[Any, Any]) -> str:
    own, *others = best_times(*(partial(operator.matmul, *pair) for pair in (ours, *theirs)))
    return f"{min(others) / own:8.1f}x"


def times_vectors(name: str, csr: Any) -> None:
    convert = tm.BlockSparse.from_scipy
    w, bsr = convert(csr), csr.tobsr()
    x, y, many = (rng.random(shape) for shape in (*csr.shape[::-1], (csr.shape[1], 8)))
    converting, to_bsr = best_times(partial(convert, csr), csr.tobsr)
    print(
        f"{name:30}{w.layout.block!s:>9}",
        speed_up((w, x), (csr, x), (bsr, x)),
        speed_up((w.T, y), (csr.T, y), (bsr.T, y)),
        speed_up((convert(csr, columns=8), many), (csr, many), (bsr, many)),
        f"{converting / to_bsr:10.1f}",
    )


def times_itself(size: int, block: int, density: float) -> None:
    layout = tm.layouts.random((size, size), density, block=block, seed=0)
    w = tm.BlockSparse(layout, rng.random((layout.nblocks, block, block)))
    bsr = w.to_scipy()
    theirs = bsr.tocsr() if block == 1 else bsr  # with larger blocks, CSR is several times slower
    print(
        f"w @ w of side {size}, block {block}, density {density}:", speed_up((w, w), (theirs,) * 2)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", help="more matrices, in the Matrix Market format")
    print(f"{'':34}block     w @ x   w.T @ x 8 columns converting")
    for name, matrix in matrices(parser.parse_args().files):
        csr = scipy.sparse.csr_array(matrix, dtype=float)
        csr.eliminate_zeros()
        times_vectors(name, csr)
    for case in (20_000, 1, 0.0005), (2400, 6, 0.02), (3072, 16, 0.05), (3072, 32, 0.2):
        times_itself(*case)


if __name__ == "__main__":
    main()
