"""A NumPy program, timed as it is and after the one line `tm.accelerate()`.

It finds the strain energy of a mesh of deformed elements, with `@` and `einsum`.
"""

import argparse
import time

import numpy as np

import tilemul as tm


def strain_energy(displacements: np.ndarray, gradients: np.ndarray, stiffness: np.ndarray) -> float:
    deformation = np.eye(3) + np.einsum("eni,qnj->eqij", displacements, gradients)
    strain = (deformation.swapaxes(-1, -2) @ deformation - np.eye(3)) / 2
    return float(np.einsum("eqij,ijkl,eqkl->", strain, stiffness, strain)) / 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--elements", type=int, default=50_000)
    rng = np.random.default_rng(0)
    displacements = 0.01 * rng.standard_normal((parser.parse_args().elements, 8, 3))
    gradients = rng.standard_normal((8, 8, 3))
    pairs = np.multiply.outer(np.eye(3), np.eye(3))
    stiffness = pairs + pairs.transpose(0, 2, 1, 3) + pairs.transpose(0, 2, 3, 1)

    def timed(name: str) -> None:
        start = time.perf_counter()
        energy = sum(strain_energy(k * displacements, gradients, stiffness) for k in range(1, 6))
        print(f"{name}: energy {energy:.6f} in {time.perf_counter() - start:.2f} s")

    timed("NumPy")
    handle = tm.accelerate()
    timed("accelerated")
    handle.undo()
    print(handle.report())


if __name__ == "__main__":
    main()
