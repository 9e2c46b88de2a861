"""A clamped beam bends under its own weight: 3-D linear elasticity, solved by conjugate gradients.

SciPy's solver runs on SciPy's own matrix, and then on `BlockSparse.from_scipy` of it, whose times
include the conversion. Needs SciPy.
"""

import argparse
import contextlib
import itertools
import time

import numpy as np
import scipy.sparse
import scipy.sparse.linalg

import tilemul as tm

POISSON = 0.3
SLENDERNESS = 4
CORNERS = np.array(list(itertools.product((0, 1), repeat=3)))


def element_stiffness() -> np.ndarray:
    """Of a unit cube with trilinear shape functions and a Young's modulus of 1."""
    shear = 1 / (2 + 2 * POISSON)
    lame = 2 * shear * POISSON / (1 - 2 * POISSON)
    signs = 2 * CORNERS - 1
    factors = (1 + signs[:, None] * signs / np.sqrt(3)) / 2  # by Gauss point, corner and axis
    slopes = factors.prod(2, keepdims=True) / factors * signs
    terms = np.einsum("pai,pbj->aibj", slopes, slopes) / 8
    laplacian = np.einsum("akbk,ij->aibj", terms, np.eye(3))
    return (lame * terms + shear * (terms.transpose(0, 3, 2, 1) + laplacian)).reshape(24, 24)


def assemble(side: int) -> tuple[scipy.sparse.csr_array, np.ndarray]:
    """The stiffness and load of a beam `side` elements thick, without its clamped nodes."""
    cells = SLENDERNESS * side, side, side
    nodes = np.arange(np.prod(np.add(cells, 1))).reshape(np.add(cells, 1))
    corners = [nodes[i : i + cells[0], j : j + side, k : k + side].ravel() for i, j, k in CORNERS]
    unknowns = (3 * np.stack(corners, 1)[:, :, None] + np.arange(3)).reshape(-1, 24)
    rows, cols = np.repeat(unknowns, 24, 1).ravel(), np.tile(unknowns, 24).ravel()
    entries = np.tile(element_stiffness().ravel(), len(unknowns))
    stiffness = scipy.sparse.csr_array((entries, (rows.astype("i4"), cols.astype("i4"))))
    load = -np.bincount(unknowns[:, 2::3].ravel(), minlength=3 * nodes.size) / 8
    clamped = 3 * nodes[0].size
    return stiffness[clamped:, clamped:], load[clamped:]


def solve(matrix: scipy.sparse.csr_array | tm.BlockSparse, load: np.ndarray) -> np.ndarray:
    jacobi = scipy.sparse.diags(1 / matrix.diagonal())
    displacement, status = scipy.sparse.linalg.cg(matrix, load, M=jacobi)
    if status != 0:
        raise RuntimeError("conjugate gradients did not converge")
    return displacement


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=20, help="elements through the beam")
    side = parser.parse_args().side
    stiffness, load = assemble(side)
    print(f"{len(load):,} unknowns, {stiffness.nnz:,} entries")

    start = time.perf_counter()
    expected = solve(stiffness, load)
    print(f"SciPy's CSR: {time.perf_counter() - start:.3f} s")

    # Between products, the solver's dot products leave OpenBLAS's threads spinning on our cores,
    # unless `accelerate` shortens their wait.
    for name, setting in ("tilemul", contextlib.nullcontext), ("and accelerate()", tm.accelerate):
        with setting():
            start = time.perf_counter()
            matrix = tm.BlockSparse.from_scipy(stiffness)
            converting = time.perf_counter() - start
            displacement = solve(matrix, load)
            print(f"{name}: {time.perf_counter() - start:.3f} s, {converting:.3f} s to convert")
        assert np.allclose(displacement, expected, atol=1e-4 * abs(expected).max())

    print(matrix)
    slender = 1.5 * SLENDERNESS**4 * side**2  # by Euler and Bernoulli, who leave out shear
    print(f"the tip sinks {-displacement.min() / slender:.3f} times as far as a slender beam's")


if __name__ == "__main__":
    main()
