import contextlib
import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import tilemul as tm
from tilemul._bench import _cpu, _race
from tilemul._bench._cases import (
    Attention,
    Conv,
    Einsum,
    Gram,
    Grouped,
    Listed,
    Matmul,
    Quantized,
    Sparse,
)
from tilemul._bench._libraries import to_numpy
from tilemul._bench._suites import _BACKWARD
from tilemul._bench._worker import Worker, WorkerError
from tilemul._cli import _demo, main

QUICKLY = ["--rounds", "1", "--seconds", "0.001"]


@pytest.fixture
def numpy_only(monkeypatch):
    """Other peers take seconds to import."""
    everyone = _cpu.contestants
    monkeypatch.setattr(
        _cpu,
        "contestants",
        lambda case: [name for name in everyone(case) if name.startswith(("numpy", "tilemul"))],
    )


def test_info_through_python_m():
    command = [sys.executable, "-m", "tilemul", "info", "--json"]
    facts = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert facts["isa"] == tm.config()["isa"]
    assert facts["versions"]["numpy"] == np.__version__


def test_info_and_list(capsys):
    assert main(["info"]) == main(["bench", "--list"]) == 0
    output = capsys.readouterr().out
    assert all(word in output for word in (tm.config()["isa"], "deepbench", "tccg", "density"))


def test_demo_fails_if_a_product_or_the_program_is_wrong(monkeypatch):
    monkeypatch.setattr(_demo, "_WORKLOADS", {"Tiny": Matmul((8, 8), (8, 8))})
    small = f"import runpy; runpy.run_path({_demo._PROGRAM[0]!r})['main'](30, 4, 2)"
    monkeypatch.setattr(_demo, "_PROGRAM", ["-c", small])
    assert main(["demo"]) == 0
    with monkeypatch.context() as patch:
        patch.setattr(_race, "_TOLERANCES", {"float32": -1})
        patch.setattr(_demo, "_PROGRAM", ["-c", "print(1, 1)"])
        assert main(["demo"]) == 1
    monkeypatch.setattr(_demo, "_WORKLOADS", {})
    is_accelerated = "import numpy, sys; print(1, int('tilemul' in sys.modules))"
    monkeypatch.setattr(_demo, "_PROGRAM", ["-c", is_accelerated])
    assert main(["demo"]) == 1


def test_a_program_runs_in_each_way_s_environment():
    program = ["-c", "import os; print(os.environ['DURATION'], 7)"]
    ways = {"a": {"DURATION": "3"}, "b": {"DURATION": "2"}, "broken": {}}
    times, failures = _race.race_program(program, ways, rounds=2)
    assert times == {"a": 3, "b": 2} and list(failures) == ["broken"]


def test_bench_of_own_subscripts(capsys, numpy_only):
    words = ["bij,jk->bki", "4x5x6", "6,7", "--dtype", "complex64", "--threads", "1"]
    assert main(["bench", *words, *QUICKLY, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    (result,) = report["results"]
    assert (report["tilemul_bench"], report["threads"]) == (1, 1)
    assert result["flops"] == 8 * 4 * 5 * 6 * 7
    assert result["bytes"] == 8 * (4 * 5 * 6 + 6 * 7 + 4 * 7 * 5)
    times = result["seconds"]
    assert result["speedup"] == min(times["numpy"], times["numpy-loop"]) / times["tilemul"]
    assert result["share_of_limit"] > 0


def test_a_bench_that_is_cut_short_leaves_its_results(tmp_path, monkeypatch, numpy_only):
    cases = {Matmul((4, 5), (5, n)): "small" for n in (6, 7)}
    run = _race.Race.run
    monkeypatch.setitem(_cpu.SUITES, "small", cases)
    monkeypatch.setattr(
        _race.Race, "run", lambda race, x, kind: run(race, x, kind) if x.b[1] == 6 else sys.exit()
    )
    with pytest.raises(SystemExit):
        main(["bench", "small", *QUICKLY, "--json", str(tmp_path / "r.json")])
    (result,) = json.loads((tmp_path / "r.json").read_text())["results"]
    assert result["name"] == "4x5 @ 5x6 float32"


def test_bench_of_suites_with_a_chart(tmp_path, monkeypatch, numpy_only):
    pytest.importorskip("matplotlib")
    suites = {
        "small": [Matmul((4, 5), (5,))],
        "density": [Sparse("W@x", 128, 8, 16, density) for density in (0.25, 0.5)],
        "tokens": [Attention(2, tokens, 8, 20) for tokens in (100, 300)],
    }
    for name, cases in suites.items():
        monkeypatch.setitem(_cpu.SUITES, name, dict.fromkeys(cases, name))
    files = ["--json", str(tmp_path / "r.json"), "--plot", str(tmp_path / "c.svg")]
    assert main(["bench", *suites, *QUICKLY, *files]) == 0
    results = json.loads((tmp_path / "r.json").read_text())["results"]
    assert [x["group"] for x in results] == ["small", *["density"] * 2, *["tokens"] * 2]
    times = results[1]["seconds"]
    assert results[1]["share_of_dense_rate"] == times["tilemul-dense"] / 4 / times["tilemul"]
    assert (tmp_path / "c.svg").read_text().count('id="axes_') == len(suites)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("bench nonesuch", "no suite 'nonesuch'"),
        ("bench ij,jk 3x4 5x6", "'j'"),
        ("bench ij,jk 3x4", "operand"),
        ("bench ij,jk 3x4 4xq", "not a shape"),
        ("bench 3x4", "two shapes"),
        ("bench 3x1 5x6", "do not multiply"),
        ("bench large --dtype int8", "no case"),
        ("bench small --json absent/r.json", "cannot write"),
        ("bench small --json .", "names a folder"),
        ("bench small --json absent/", "names a folder"),
        ("bench small --json /dev/null/r.json", "cannot write"),
        ("bench small --plot .", "names a folder"),
        ("bench small --threads 5000", "at most 1024"),
        ("tune ij,jk 3x4 5x6", "'j'"),
    ],
)
def test_mistakes(words, cause, capsys):
    assert main(words.split()) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    "case",
    [
        Matmul((5, 6), (6, 7), "float16", "a"),
        Matmul((2, 5, 6), (6, 7), "int32", "b"),
        Matmul((5, 6), (6, 7), "float32", "b"),
        Matmul((9, 3, 4), (9, 4, 2), "float64"),
        Gram((7, 5), (5, 7)),
        Quantized((5, 8), (8, 7), "int8", "b"),
        Einsum("abc,cd->dba", ((3, 4, 5), (5, 6)), "complex128", "C"),
        *(Sparse(product, 64, 5, 8, 0.3) for product in ("W@x", "x@W", "x@W.T")),
        *(Attention(2, 150, 8, x, backward) for x in (None, 9) for backward in _BACKWARD),
        *(Grouped(20, 3, 8, 4, backward) for backward in _BACKWARD),
        *(Conv((2, 4, 5, 6), 6, 3, 2, 2, x) for x in _BACKWARD if len(_BACKWARD) > 1),
        Listed(5, 6),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_all_contestants_compute_the_same(case):
    first, *others = (to_numpy(_cpu.prepare(case, name)()) for name in _cpu.contestants(case))
    assert others and not any(_race.disagreement(other, first, case.dtype) for other in others)


def test_gradient_contestants_compute_the_same():
    case = Sparse("x.T@dy", 64, 5, 8, 0.3, "barabasi-albert")
    ours, gathered, dense = (_cpu.prepare(case, n)() for n in ("tilemul", "numpy-gather", "numpy"))
    layout = case.layout()
    assert np.allclose(ours, gathered, atol=1e-6)
    assert np.allclose(ours, dense.reshape(8, 8, 8, 8)[layout.rows, :, layout.cols], atol=1e-6)


def test_wrong_results_are_noticed():
    right = np.arange(6.0)
    assert _race.disagreement(right, right, "float64") is None
    for wrong in right + 1e-6, right[1:], np.where(right == 2, np.nan, right):
        assert _race.disagreement(wrong, right, "float64")


def test_a_failing_worker_is_reported():
    with contextlib.closing(Worker(1)) as worker:
        with pytest.raises(WorkerError, match="ValueError"):
            worker.run(int, "one")
        os.kill(worker.pid, signal.SIGTERM)
        with pytest.raises(WorkerError, match="its process ended"):
            worker.run(int, "1")


def test_every_suite_is_well_formed():
    for case in [*_cpu.SUITES["all"], *_demo._WORKLOADS.values()]:
        assert str(case) and case.flops > 0 and 0 < case.nbytes < 2**30
