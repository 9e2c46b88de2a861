"""The state vector of a quantum Fourier transform, with tilemul's einsum and with NumPy's.

python examples/quantum_circuit.py [--qubits 20]
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import tilemul as tm

Gate = tuple[np.ndarray, list[int]]  # a unitary, and the qubits that it acts on


def fourier_circuit(qubits: int) -> Iterator[Gate]:
    hadamard = np.array([[1, 1], [1, -1]], complex) / np.sqrt(2)
    swap = np.eye(4, dtype=complex)[[0, 2, 1, 3]]
    for target in range(qubits):
        yield hadamard, [target]
        for control in range(target + 1, qubits):
            phase = np.exp(1j * np.pi / 2 ** (control - target))
            yield np.diag([1, 1, 1, phase]), [control, target]
    for qubit in range(qubits // 2):
        yield swap, [qubit, qubits - 1 - qubit]


def simulate(einsum: Callable[..., np.ndarray], state: np.ndarray) -> np.ndarray:
    """The state has an axis of size 2 per qubit, and a gate is a contraction over its qubits."""
    wires = list(range(state.ndim))
    for unitary, touched in fourier_circuit(state.ndim):
        fresh = [state.ndim + i for i in range(len(touched))]
        after = [fresh[touched.index(wire)] if wire in touched else wire for wire in wires]
        gate = unitary.reshape([2] * 2 * len(touched))
        state = einsum(gate, fresh + touched, state, wires, after)
    return state


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--qubits", type=int, default=20)
    qubits = parser.parse_args().qubits

    state = np.random.default_rng(0).standard_normal(2 * 2**qubits).view(complex)
    state /= np.sqrt((abs(state) ** 2).sum())
    expected = np.fft.ifft(state, norm="ortho")
    print(f"{qubits} qubits, {len(list(fourier_circuit(qubits)))} gates")

    for name, einsum in ("tilemul", tm.einsum), ("NumPy", partial(np.einsum, optimize=True)):
        start = time.perf_counter()
        result = simulate(einsum, state.reshape([2] * qubits))
        seconds = time.perf_counter() - start
        np.testing.assert_allclose(result.ravel(), expected, rtol=0, atol=1e-13)
        print(f"{name:8} agrees with the FFT, in {seconds:.2f} s")


if __name__ == "__main__":
    main()
