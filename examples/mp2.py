"""The MP2 energy of a chain of hydrogen molecules, with tilemul's einsum and with NumPy's.

python examples/mp2.py [--molecules 8]
"""

import argparse
import math
import timeit
from collections.abc import Callable
from functools import partial

import numpy as np

import tilemul as tm

EXPONENTS = [13.01, 1.962, 0.4446, 0.1220]  # four s-type Gaussians on each atom
BOND, SPACING = 1.4, 5.0  # bohr


def boys(t: np.ndarray) -> np.ndarray:
    """The Boys function F0, with erf from a table, as NumPy has none."""
    root, grid = np.sqrt(t + 1e-30), np.linspace(0, 6, 100_000)
    return np.interp(root, grid, [math.erf(x) for x in grid]) * math.sqrt(math.pi) / (2 * root)


def integrals(nuclei: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Overlap, one-electron Hamiltonian and electron repulsion (pq|rs), for atoms on a line."""
    a, z = np.tile(EXPONENTS, len(nuclei)), nuclei.repeat(len(EXPONENTS))
    # The product of two Gaussians is a Gaussian, of exponent p at this centre.
    p = np.add.outer(a, a)
    centre, reduced = np.add.outer(a * z, a * z) / p, np.outer(a, a) / p
    apart = reduced * np.subtract.outer(z, z) ** 2
    overlap = (4 * reduced / p) ** 0.75 * np.exp(-apart)
    attraction = 2 * np.sqrt(p / np.pi) * sum(boys(p * (centre - x) ** 2) for x in nuclei)
    hamiltonian = overlap * (reduced * (3 - 2 * apart) - attraction)
    rho = 1 / np.add.outer(1 / p, 1 / p)
    coulomb = 2 * np.sqrt(rho / np.pi) * boys(rho * np.subtract.outer(centre, centre) ** 2)
    return overlap, hamiltonian, np.multiply.outer(overlap, overlap) * coulomb


def hartree_fock(
    overlap: np.ndarray, hamiltonian: np.ndarray, repulsion: np.ndarray, pairs: int
) -> tuple[float, np.ndarray, np.ndarray]:
    """The electronic energy, the orbitals' energies and their coefficients."""
    basis = np.linalg.inv(np.linalg.cholesky(overlap)).T
    fock, energy = hamiltonian, 0.0
    for _ in range(100):
        levels, vectors = np.linalg.eigh(basis.T @ fock @ basis)
        orbitals = basis @ vectors
        density = tm.matmul(orbitals[:, :pairs], orbitals[:, :pairs].T)
        fock = hamiltonian.copy()
        tm.einsum("pqrs,rs->pq", repulsion, density, out=fock, alpha=2, beta=1)
        tm.einsum("prqs,rs->pq", repulsion, density, out=fock, alpha=-1, beta=1)
        previous, energy = energy, float(tm.einsum("pq,pq->", density, hamiltonian + fock))
        if abs(energy - previous) < 1e-9:
            return energy, levels, orbitals
    raise RuntimeError("Hartree-Fock did not converge")


def mp2(
    einsum: Callable[..., np.ndarray],
    repulsion: np.ndarray,
    levels: np.ndarray,
    orbitals: np.ndarray,
    pairs: int,
) -> float:
    """Transform (pq|rs) to occupied i, j and virtual a, b, and sum the correlation energy."""
    occupied, virtual = orbitals[:, :pairs], orbitals[:, pairs:]
    iajb = einsum("pqrs,pi,qa,rj,sb->iajb", repulsion, occupied, virtual, occupied, virtual)
    gaps = np.subtract.outer(levels[:pairs], levels[pairs:])
    amplitudes = iajb / np.add.outer(gaps, gaps)
    direct, exchange = (einsum(s, amplitudes, iajb) for s in ("iajb,iajb->", "iajb,ibja->"))
    return float(2 * direct - exchange)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--molecules", type=int, default=8)
    pairs = parser.parse_args().molecules

    nuclei = np.add.outer(SPACING * np.arange(pairs), [0, BOND]).ravel()
    overlap, hamiltonian, repulsion = integrals(nuclei)
    energy, levels, orbitals = hartree_fock(overlap, hamiltonian, repulsion, pairs)
    energy += sum(1 / (x - y) for x in nuclei for y in nuclei if x > y)
    print(f"{len(nuclei)} atoms, {len(levels)} basis functions, Hartree-Fock energy {energy:.6f}")

    results = []
    for name, einsum in ("tilemul", tm.einsum), ("NumPy", partial(np.einsum, optimize=True)):
        run = partial(mp2, einsum, repulsion, levels, orbitals, pairs)
        seconds = min(timeit.repeat(run, number=1, repeat=20))
        results.append(run())
        print(f"{name:8} MP2 correlation energy {results[-1]:.10f} in {seconds * 1e3:.1f} ms")
    np.testing.assert_allclose(*results, rtol=1e-9)


if __name__ == "__main__":
    main()
