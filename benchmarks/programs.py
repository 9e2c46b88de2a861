"""Time whole programs that know nothing of tilemul, as they are and under `tilemul run`.

    python benchmarks/programs.py [names] [--rounds 2] [--json FILE]

The second baseline only sets OPENBLAS_THREAD_TIMEOUT, as `run` does. Each run is a new process,
and a time is the best of all rounds, without imports and set-up. The results must agree.
Needs requirements-dev.txt and scikit-fem.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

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
    """Chains of 3x3 rotations"""
    turns = np.linalg.qr(rng.standard_normal((10, 80_000, 3, 3)))[0]

    def work() -> float:
        frames = turns[0]
        for step in range(150):
            frames = turns[step % 10] @ frames
        return abs(frames).sum()

    return work


def subspace_iteration() -> Work:
    """Subspace iteration"""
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


def kalman_filter() -> Work:
    """Kalman filter of 9 states"""
    motion, sensor = np.linalg.qr(rng.standard_normal((9, 9)))[0], rng.standard_normal((3, 9))

    def work() -> float:
        p, noise = np.eye(9), np.eye(3)
        for _ in range(20_000):
            p = motion @ p @ motion.T + 0.01
            gain = p.dot(sensor.T).dot(np.linalg.inv(sensor @ p @ sensor.T + noise))
            p -= np.dot(gain, sensor @ p)
        return np.trace(p)

    return work


PROGRAMS = {
    program.__name__: program
    for program in (
        *(coupled_cluster, dmrg, tucker, finite_elements, rotations, subspace_iteration),
        *(conjugate_gradients, kalman_filter),
    )
}
WAYS = [([], {}), ([], {"OPENBLAS_THREAD_TIMEOUT": "18"}), (["-m", "tilemul", "run"], {})]


def run(name: str, prefix: list[str], variables: dict[str, str]) -> tuple[float, ...]:
    """The time and the result."""
    command = [sys.executable, *prefix, __file__, "--here", name]
    printout = subprocess.check_output(command, env=os.environ | variables, text=True)
    return tuple(map(float, printout.split()[-2:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=", ".join(PROGRAMS))
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--json", type=Path, help="write the speed-ups, for chart.py")
    parser.add_argument("--here", choices=PROGRAMS, help="run one once, in this process")
    options = parser.parse_args()
    if unknown := set(options.names) - set(PROGRAMS):
        parser.error(f"there is no program {unknown.pop()!r}")
    if options.here:
        work = PROGRAMS[options.here]()
        start = time.perf_counter()
        result = work()
        print(time.perf_counter() - start, float(result))
        return
    print(f"{'seconds':20}{'python':>9}{'timeout':>9}{'tilemul':>9}  speed-ups")
    speedups = {}
    for name in options.names or PROGRAMS:
        rounds = [[run(name, *way) for way in WAYS] for _ in range(options.rounds)]
        times, results = zip(*map(min, zip(*rounds, strict=True)), strict=True)
        if not math.isclose(results[0], results[-1], rel_tol=1e-7):
            sys.exit(f"{name}: the results {results} differ")
        ratios = (f"{baseline / times[-1]:.2f}x" for baseline in times[:-1])
        print(f"{name:19}", *(f"{x:8.2f}" for x in times), "", *ratios, flush=True)
        speedups[PROGRAMS[name].__doc__] = times[0] / times[-1]
    if options.json:
        options.json.write_text(json.dumps(speedups))


if __name__ == "__main__":
    main()
