"""NumPy programs that know nothing of tilemul. Each sets itself up, and returns its work.

`python programs.py NAME` runs one, and prints the time of the work and its result.
"""

import sys
import time
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

Work = Callable[[], float]
rng = np.random.default_rng(1)


def coupled_cluster() -> Work:
    """RCCSD of water, PySCF"""
    from pyscf import gto, scf
    from pyscf.cc.rccsd import RCCSD

    water = gto.M(atom="O 0 0 0; H 0 .757 .587; H 0 -.757 .587", basis="cc-pvtz", verbose=0)
    field = scf.RHF(water).run()
    return lambda: RCCSD(field).run().e_corr


def dmrg() -> Work:
    """DMRG, quimb"""
    import quimb.tensor as qtn

    def solve(sites: int, bond: int) -> float:
        start = qtn.MPS_rand_state(sites, 4, seed=0)
        solver = qtn.DMRG2(qtn.MPO_ham_heis(sites), bond_dims=[24, bond], cutoffs=0.0, p0=start)
        solver.solve(max_sweeps=4, tol=0.0)
        return solver.energy

    solve(6, 6)  # numba compiles
    return lambda: solve(28, 100)


def tucker() -> Work:
    """Tucker decomposition, TensorLy"""
    from tensorly.decomposition import tucker

    data = rng.standard_normal((150, 160, 170))
    options = {"n_iter_max": 25, "init": "random", "tol": 0, "random_state": 0}
    return lambda: np.linalg.norm(tucker(data, [12, 12, 12], **options)[0])


def finite_elements() -> Work:
    """Elasticity, scikit-fem"""
    import skfem
    from skfem.models.elasticity import linear_elasticity

    mesh = skfem.MeshHex().refined(3)
    element = skfem.ElementVector(skfem.ElementHex1())
    return lambda: linear_elasticity().assemble(skfem.Basis(mesh, element)).diagonal().sum()


def rotations() -> Work:
    """Chains of 80,000 3x3 rotations"""
    turns = np.linalg.qr(rng.standard_normal((10, 80_000, 3, 3)))[0]

    def work() -> float:
        frames = turns[0]
        for step in range(150):
            frames = turns[step % 10] @ frames
        return abs(frames).sum()

    return work


def subspace_iteration() -> Work:
    """Subspace iteration: products and QR"""
    a = rng.standard_normal((3000, 1500))

    def work() -> float:
        basis = np.eye(1500, 32)
        for _ in range(50):
            basis = np.linalg.qr(a.T @ (a @ basis))[0]
        return np.linalg.norm(a @ basis)

    return work


def conjugate_gradients() -> Work:
    """Conjugate gradients, SciPy"""
    from scipy.sparse.linalg import cg

    a = rng.standard_normal((2500, 2500))
    a = a @ a.T + 2500 * np.eye(2500)
    return lambda: sum(cg(a, b, rtol=1e-12)[0].sum() for b in np.eye(20, 2500))


def _hopping(*sides: int) -> Any:
    from scipy import sparse

    chains = [sparse.diags([-1.0, -1.0], [-1, 1], shape=(side, side)) for side in sides]
    hopping = reduce(sparse.kronsum, chains)
    return sparse.csr_array(hopping + sparse.diags(rng.uniform(-2, 2, hopping.shape[0])))


def ground_state() -> Work:
    """`eigsh` of a sparse Hamiltonian, SciPy"""
    from scipy.sparse.linalg import eigsh

    hamiltonian = _hopping(*[3] * 10)
    return lambda: eigsh(hamiltonian, 1, which="SA", v0=np.ones(3**10), ncv=8)[0][0]


def wave_packets() -> Work:
    """Chebyshev steps of complex waves, sparse and real"""
    hamiltonian = _hopping(40, 40, 40) / 9

    def work() -> float:
        before = now = np.exp(1j * np.outer(np.arange(40**3), [0.1, 0.2, 0.3, 0.4]))
        for _ in range(150):
            before, now = now, 2 * (hamiltonian @ now) - before
        return np.linalg.norm(now)

    return work


def latent_factors() -> Work:
    """`TruncatedSVD` of sparse ratings, scikit-learn"""
    from scipy import sparse
    from sklearn.decomposition import TruncatedSVD

    ratings = sparse.random_array((20_000, 8000), density=0.01, format="csr", rng=rng)
    return lambda: TruncatedSVD(30, random_state=0).fit(ratings).singular_values_.sum()


def kalman_filter() -> Work:
    """A Kalman filter of 9 states"""
    motion, sensor = np.linalg.qr(rng.standard_normal((9, 9)))[0], rng.standard_normal((3, 9))

    def work() -> float:
        p, noise = np.eye(9), np.eye(3)
        for _ in range(20_000):
            p = motion @ p @ motion.T + 0.01
            gain = p.dot(sensor.T).dot(np.linalg.inv(sensor @ p @ sensor.T + noise))
            p -= np.dot(gain, sensor @ p)
        return np.trace(p)

    return work


PROGRAMS = (
    *(finite_elements, coupled_cluster, dmrg, tucker),
    *(rotations, subspace_iteration, conjugate_gradients, kalman_filter),
    *(ground_state, wave_packets, latent_factors),
)

if __name__ == "__main__":
    work = globals()[sys.argv[1]]()
    start = time.perf_counter()
    result = work()
    print(time.perf_counter() - start, float(result))
