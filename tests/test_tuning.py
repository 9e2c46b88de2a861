import json
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import tilemul as tm
from tilemul import _native
from tilemul._cli import main
from tilemul._system._processor import tuning_device
from tilemul._tuning import _contest, _store

FORMAT_1 = Path(__file__).with_name("tuning-v1.json")
A, B = np.random.default_rng(0).integers(-3, 4, (2, 96, 96)).astype(np.float32)


def restart():
    """Forget what a new process would not know."""
    _store.forget()
    _native.forget_calls()


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEMUL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("TILEMUL_USE_TUNING", raising=False)
    (tmp_path / "cache").mkdir()
    restart()
    yield tmp_path / "cache" / "tuning-v1.json"
    restart()


@pytest.fixture
def last_wins(monkeypatch):
    """Every candidate runs, but the verdict does not hang on a clock."""

    def winner(samplers, budget):
        assert all(sample() > 0 for sample in samplers)
        return len(samplers) - 1

    monkeypatch.setattr(_contest, "winner", winner)


def choices():
    return list(_store.read()[tuning_device()].values())


def python(code, *arguments):
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ij,jk->ik", [(130, 300), (300, 70)]),
        ("ij,kj->ik", [(3, 900), (200, 900)]),
        ("ji,jk->ik", [(9000, 5), (9000, 7)]),
        ("bij,bjk->bik", [(500, 3, 3), (500, 3, 3)]),
        ("aebd,ce->dcba", [(9, 20, 10, 17), (11, 20)]),
        ("ij,jk,kl->il", [(40, 50), (50, 60), (60, 30)]),
    ],
)
@pytest.mark.parametrize("dtype", ["f4", "c16", "i4"])
def test_every_candidate_is_correct(subscripts, shapes, dtype):
    rng = np.random.default_rng(0)
    operands = [rng.integers(-3, 4, shape).astype(dtype) for shape in shapes]
    operands = [x + 1j * x[::-1] for x in operands] if dtype == "c16" else operands
    expected, default = np.einsum(subscripts, *operands), tm.plan(subscripts, *operands)
    assert len(set(default.candidates)) == len(default.candidates) > 1
    for candidate in range(len(default.candidates)):
        result = tm.plan(subscripts, *operands, candidate=candidate)(*operands)
        assert np.array_equal(result, expected)
        assert result.strides == default(*operands).strides
    for candidate in -1, len(default.candidates):
        with pytest.raises(IndexError, match="out of range"):
            tm.plan(subscripts, *operands, candidate=candidate)


def test_tune_stores_a_verdict_and_leaves_out_alone():
    out = np.full((96, 96), 7, np.float32)
    tuned = tm.tune("ij,jk->ik", A, B, out=out, beta=1, budget=0.2)
    assert (out == 7).all()
    assert choices()[0] in tuned.candidates
    assert np.array_equal(tuned(A, B, out=out), A @ B + 7)


def test_the_default_is_stored_when_time_runs_out():
    assert [tm.tune("ij,jk->ik", A, B, budget=1e-9).candidates[0]] == choices()


@pytest.mark.parametrize(
    "a", [A.T, A[::-1, ::-1], np.broadcast_to(A[0], A.shape), A.astype(">f8"), A > 0, A[:0]]
)
def test_any_operand_can_be_tuned(a, last_wins):
    tuned = tm.tune("ij,jk,kl,->il", a, B, B, 2)
    assert np.array_equal(tuned(a, B, B, 2), 2 * a @ B @ B)
    assert repr(tuned) == repr(tm.plan("ij,jk,kl,->il", a, B, B, 2))


def test_nothing_to_tune(store):
    assert np.array_equal(tm.tune("ij->ji", A)(A), A.T)
    assert not store.exists()
    with pytest.raises(ValueError, match="budget"):
        tm.tune("ij,jk", A, B, budget=0)
    with pytest.raises(TypeError, match="candidate"):
        tm.tune("ij,jk", A, B, candidate=1)


def test_plain_calls_use_the_verdict_here_and_in_later_processes(monkeypatch):
    a, b = (np.random.default_rng(0).random(shape) for shape in [(9, 3000), (3000, 9)])
    default = tm.matmul(a, b).tobytes()
    count = len(tm.plan("ij,jk->ik", a, b).candidates)
    # A candidate that sums in another order shows in the low bits.
    bits = [tm.plan("ij,jk->ik", a, b, candidate=i)(a, b).tobytes() for i in range(count)]
    rival = next(i for i in range(count) if bits[i] != default)
    monkeypatch.setattr(_contest, "winner", lambda *_: rival)
    tm.tune("ij,jk->ik", a, b)
    assert tm.matmul(a, b).tobytes() == tm.einsum("xy,yz", a, b).tobytes() == bits[rival]
    later = python(
        "import numpy as np, tilemul as tm\n"
        "a, b = (np.random.default_rng(0).random(shape) for shape in [(9, 3000), (3000, 9)])\n"
        "print(tm.matmul(a, b).tobytes().hex())"
    )
    assert bytes.fromhex(later.communicate()[0]) == bits[rival]

    monkeypatch.setenv("TILEMUL_USE_TUNING", "0")
    restart()
    assert tm.tune("ij,jk->ik", a, b)(a, b).tobytes() == bits[rival]
    assert tm.matmul(a, b).tobytes() == default


def test_the_command(capsys, last_wins):
    assert main(["tune", "96x96", "96x96"]) == 0
    tuned = tm.plan("ij,jk->ik", A, B)
    assert f"{tuned.candidates[-1]} beats" in capsys.readouterr().out
    assert repr(tuned) == repr(tm.plan("ij,jk->ik", A, B, candidate=len(tuned.candidates) - 1))


class Stopwatch:
    """Candidates of known speed, on a clock that only they advance."""

    def __init__(self, monkeypatch, seconds, noise=0.0, seed=0):
        self.now, rng = 0.0, np.random.default_rng(seed)
        monkeypatch.setattr(_contest, "perf_counter", lambda: self.now)
        self.samplers = [lambda s=s: self.spend(s * (1 + noise * rng.random())) for s in seconds]

    def spend(self, seconds):
        self.now += seconds
        return seconds


@pytest.mark.parametrize(
    ("seconds", "noise", "expected"),
    [
        ([1], 0, 0),
        ([1, 0.99], 0, 0),
        ([1, 0.9], 0, 1),
        ([1] * 30, 0.5, 0),
        ([1, 2, 0.9, 0.6, 1.1], 0.2, 3),
    ],
)
def test_only_a_gain_beyond_the_noise_wins(monkeypatch, seconds, noise, expected):
    for seed in range(20):
        stopwatch = Stopwatch(monkeypatch, seconds, noise, seed)
        assert _contest.winner(stopwatch.samplers, 1000) == expected


@pytest.mark.parametrize(("budget", "expected"), [(2, 0), (20, 2)])
def test_the_budget_holds(monkeypatch, budget, expected):
    stopwatch = Stopwatch(monkeypatch, [1, 1, 0.5, *[1] * 50])
    assert _contest.winner(stopwatch.samplers, budget) == expected
    assert stopwatch.now <= budget


def test_format_1_is_read_and_kept(store):
    shutil.copy(FORMAT_1, store)
    assert _store.lookup("Some CPU, avx2", "some problem") == "some choice"
    assert _store.lookup("Some CPU, neon", "some problem") is None
    _store.record("Some GPU", "some problem", "a tile")
    expected = json.loads(FORMAT_1.read_text())
    expected["verdicts"]["Some GPU"] = {"some problem": "a tile"}
    assert json.loads(store.read_text()) == expected


def test_concurrent_writers_lose_nothing():
    code = (
        "import sys\n"
        "from concurrent.futures import ThreadPoolExecutor\n"
        "from tilemul._tuning._store import record\n"
        "write = lambda i: record('device', f'{sys.argv[1]} {i}', 'choice')\n"
        "list(ThreadPoolExecutor(3).map(write, range(30)))"
    )
    writers = [python(code, name) for name in "abc"]
    assert all(writer.communicate() and writer.returncode == 0 for writer in writers)
    assert len(_store.read()["device"]) == 90


def test_the_oldest_verdicts_make_room(monkeypatch):
    monkeypatch.setattr(_store, "MAX_VERDICTS_PER_DEVICE", 2)
    for problem in "abac":
        _store.record("device", problem, "choice")
    assert list(_store.read()["device"]) == ["a", "c"]


@pytest.mark.parametrize(
    "contents",
    [
        b"",
        b"\xff\x00garbage",
        b"[" * 100_000,
        b"[1]",
        b'{"tilemul_tuning": 2, "verdicts": {}}',
        b'{"tilemul_tuning": 1, "verdicts": {"device": {"problem": 3}}}',
    ],
    ids=range(6),
)
def test_a_bad_file_is_a_warning_and_is_replaced(store, contents, last_wins):
    store.write_bytes(contents)
    with pytest.warns(RuntimeWarning, match="ignoring the tuning"):
        assert np.array_equal(tm.matmul(A, B), A @ B)
    with pytest.warns(RuntimeWarning, match="ignoring the tuning"):
        tuned = tm.tune("ij,jk->ik", A, B)
    assert choices() == [tuned.candidates[-1]]


def test_a_choice_that_is_not_on_offer_is_ignored(store, last_wins):
    default = repr(tm.plan("ij,jk->ik", A, B))
    choice = tm.tune("ij,jk->ik", A, B).candidates[-1]
    store.write_text(store.read_text().replace(choice, "a tile of 9999x9999"))
    restart()
    assert repr(tm.plan("ij,jk->ik", A, B)) == default


def test_an_unwritable_cache_is_a_warning(store, monkeypatch, last_wins):
    store.write_text("a file where the folder should be")
    monkeypatch.setenv("TILEMUL_CACHE_DIR", str(store))
    with pytest.warns(RuntimeWarning, match="cannot store"):
        tuned = tm.tune("ij,jk->ik", A, B)
    assert repr(tuned) == repr(tm.plan("ij,jk->ik", A, B))  # this process still has the verdict


@pytest.mark.parametrize(
    "cut", [np.s_[::64, 5000:5128], np.s_[:256, ::200], np.s_[::-97, -900::7], np.s_[:, 7:9]]
)
def test_a_slice_of_a_huge_array_is_tuned_in_memory_like_its_own(tmp_path, last_wins, cut):
    mapped = np.memmap(tmp_path / "huge", np.float32, "w+", shape=(16384, 50_000))
    a, out = mapped[cut], mapped[cut][:, ::-1]
    b = np.ones((a.shape[1],) * 2, np.float32)
    tracemalloc.start()
    tuned = tm.tune("ij,jk->ik", a, b, out=out, beta=1, progress=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 << 20
    assert choices() == [tuned.candidates[-1]]
    assert repr(tm.plan("ij,jk->ik", a, b, out=out, beta=1)) == repr(tuned)


def test_a_sliced_einsum_is_tuned_by_its_slices(last_wins):
    arguments, options = ("ij,jk,kl", A, B, A), {"memory_limit": 3000}
    untuned = repr(tm.plan(*arguments, **options))
    tuned = tm.tune(*arguments, **options)
    assert repr(tm.plan(*arguments, **options)) == repr(tuned) != untuned
    assert np.array_equal(tuned(A, B, A), A @ B @ A)


def test_a_switch_that_is_neither_on_nor_off(monkeypatch):
    monkeypatch.setenv("TILEMUL_USE_TUNING", "false")
    with pytest.warns(RuntimeWarning, match="TILEMUL_USE_TUNING='false'"):
        tm.matmul(A, B)
