"""The NumPy examples, at small sizes. Each checks its own results too."""

import re
import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(script, *arguments):
        monkeypatch.setattr("sys.argv", [script, *arguments])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_mp2(run):
    one, two = (
        [float(energy) for energy in re.findall(r"energy (\S+)", run("mp2.py", "--molecules", n))]
        for n in "12"
    )
    # The Hartree-Fock limit of H2 is -1.1336 hartree; s functions alone stay a little above it.
    assert -1.1336 < one[0] < -1.12
    assert -0.03 < one[1] < -0.01
    assert two == pytest.approx([2 * energy for energy in one], rel=0.02)  # they barely interact


def test_quantum_circuit(run):
    assert run("quantum_circuit.py", "--qubits", "9").count("agrees with the FFT") == 2


def test_accelerate_program(run):
    printout = run("accelerate_program.py", "--elements", "500")
    plain, accelerated = map(float, re.findall(r"energy (\S+)", printout))
    assert accelerated == pytest.approx(plain)
    assert "  tilemul  matmul 500x8x3x3" in printout


def test_elasticity(run):
    pytest.importorskip("scipy")
    printout = run("elasticity.py", "--side", "6")
    assert "block=(3, 3)" in printout
    assert 0.98 < float(re.search(r"sinks (\S+)", printout)[1]) < 1.08
