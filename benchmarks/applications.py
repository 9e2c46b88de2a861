"""Whole NumPy programs under `tilemul run`, and the examples, which call tilemul themselves."""

from collections.abc import Callable
from functools import partial
from types import ModuleType

import numpy as np

import tilemul as tm
from benchmarks import programs as plain_programs
from benchmarks import untuned_programs
from benchmarks.harness import Rows, best_times, rng
from tilemul._bench._race import race_program

WAYS = {"python": {}, "timeout": {"OPENBLAS_THREAD_TIMEOUT": "18"}, "tilemul": {}}


def programs() -> Rows:
    """The best of four runs by turns, each a new process, without imports and set-up."""
    return _race_programs(plain_programs)


def untuned() -> Rows:
    """The best of four runs by turns, each a new process, without imports and set-up."""
    return _race_programs(untuned_programs)


def _race_programs(module: ModuleType) -> Rows:
    for program in module.PROGRAMS:
        times, failures = race_program([module.__file__, program.__name__], WAYS, 4)
        if failures:
            raise RuntimeError(f"{program.__name__} failed: {failures}")
        yield {
            "Program": program.__doc__,
            "`python`, s": times["python"],
            "With the timeout, s": times["timeout"],
            "`tilemul run`, s": times["tilemul"],
            "Speed-up": times["python"] / times["tilemul"],
            "Speed-up over the timeout": times["timeout"] / times["tilemul"],
        }


def examples(molecules: int = 8, qubits: int = 20, tokens: int = 4096) -> Rows:
    """The best of three turns. The peer is `np.einsum` with `optimize=True`, or for attention
    `scaled_dot_product_attention` with a mask."""

    def row(name: str, times: list[float], steps: int = 1) -> dict[str, object]:
        ours, theirs = (1e3 * seconds / steps for seconds in times)
        return {"Example": name, "tilemul, ms": ours, "The peer, ms": theirs}

    from examples import mp2, quantum_circuit

    race = partial(best_times, rounds=3, batch=0.2, pause=0.15)
    einsums = tm.einsum, partial(np.einsum, optimize=True)
    integrals = mp2.integrals(
        np.add.outer(mp2.SPACING * np.arange(molecules), [0, mp2.BOND]).ravel()
    )
    molecule = integrals[2], *mp2.hartree_fock(*integrals, molecules)[1:], molecules
    times = race(*(partial(mp2.mp2, einsum, *molecule) for einsum in einsums))
    yield row("`mp2.py`: an integral transform and energy, 64 basis functions", times)

    state = rng.standard_normal(2 * 2**qubits).view(complex).reshape([2] * qubits)
    times = race(*(partial(quantum_circuit.simulate, einsum, state) for einsum in einsums))
    yield row("`quantum_circuit.py`: 20 qubits, 220 gates", times)

    from examples import long_context  # last, as it puts tilemul on PyTorch's threads

    text, attends = long_context.load_text(), long_context.contestants(tokens).items()
    times = race(*(partial(long_context.train, *each, text, tokens, 4) for each in attends))
    yield row("`long_context.py`: a training step on 4,096 tokens", times, steps=4)


def elasticity(side: int = 20) -> Rows:
    """The best of three solves by turns, which include converting the matrix."""
    from examples.elasticity import assemble, solve

    csr, load = assemble(side)

    def converted() -> None:
        solve(tm.BlockSparse.from_scipy(csr), load)

    def accelerated(work: Callable[[], object]) -> None:
        with tm.accelerate():
            work()

    plain = partial(solve, csr, load)
    ways = {
        "SciPy's CSR": plain,
        "SciPy's CSR, under `tm.accelerate()`": partial(accelerated, plain),
        "`from_scipy`": converted,
        "The same, under `tm.accelerate()`": partial(accelerated, converted),
    }
    times = best_times(*ways.values(), rounds=3, batch=0)
    for name, seconds in zip(ways, times, strict=True):
        yield {"Matrix": name, "Seconds": seconds, "Speed-up": times[0] / seconds}
