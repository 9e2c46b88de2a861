"""The pool: same bits, concurrent callers, fork, Ctrl-C, and how many threads there are."""

import ctypes.util
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import threadpoolctl
from exact import assert_same, bits, small_integers
from isolated import isolated, python
from systems import posix_only, press_ctrl_c, windows_only

import tilemul as tm
from tilemul import _native

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and affinity masks")
PRINT_COUNT = "import tilemul; print(tilemul.get_num_threads())"


@pytest.mark.threads
@pytest.mark.kernels
@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ij,jk->ik", [(96, 5000), (5000, 96)]),
        ("ij,jk->ik", [(201, 300), (300, 203)]),
        ("ij,kj->ik", [(3, 1000), (701, 1000)]),
        ("j,jk->k", [(700,), (700, 900)]),
        ("i,i->", [(300_001,), (300_001,)]),
        ("ijk->j", [(60, 70, 80)]),
        ("bij,bjk->bik", [(9001, 3, 3), (9001, 3, 3)]),
        ("aebd,ce->dcba", [(19, 30, 20, 17), (21, 30)]),
        ("ij,jk,kl,li->", [(100, 100)] * 4),
    ],
)
@pytest.mark.parametrize("dtype", "fDe")
def test_the_same_bits_at_any_thread_count(rng, subscripts, shapes, dtype):
    operands = [(rng.random(shape, np.float32) - 0.5).astype(dtype) for shape in shapes]
    operands = [x * (0.6 + 0.7j) for x in operands] if dtype == "D" else operands
    results = set()
    for threads in 1, 2, 3, 8:
        tm.set_num_threads(threads)
        first = tm.einsum(subscripts, *operands)
        again = tm.einsum(subscripts, *operands, out=np.array(first), alpha=0.3, beta=0.7)
        results.add((bits(first), first.strides, bits(again)))
    assert len(results) == 1


@pytest.mark.threads
def test_concurrent_callers_get_their_serial_results():
    tm.set_num_threads(3)
    shared = small_integers((90, 90), (90, 90))
    planned = tm.plan("ij,jk->ik", *shared)

    def work(number):
        for size in range(60 + number, 200, 16):
            a, b = small_integers((size, 100), (100, size))
            assert_same(tm.matmul(a, b), np.einsum("ij,jk", a, b))
            assert_same(planned(*shared, alpha=number), number * np.einsum("ij,jk", *shared))
            tm.set_num_threads(2 + size % 3)

    with ThreadPoolExecutor(8) as callers:
        list(callers.map(work, range(8)))


def endless(how):
    """A product that would take days, on operands of a few megabytes."""
    line = np.ones(1 << 18, np.float32)
    windows = np.lib.stride_tricks.as_strided(line, (1 << 16, 1 << 16, 1 << 9, 128), (4, 4, 4, 4))
    if how == "einsum":
        return tm.einsum("abki,abkj->ij", windows, windows)
    if how == "attention":
        keys = np.broadcast_to(line[:8], (1, 1, 1 << 40, 8))
        return tm.attention(windows[:1, :1, :, :8], keys, keys)
    if how == "groups":
        rows = np.broadcast_to(line[:64], (1 << 36, 64))
        return tm.grouped_matmul(rows.T, rows, [1 << 35, 1 << 36])
    graph, square = tm.Graph(), np.ones((600, 600))
    graph.einsum("abki,abki->", windows, windows, out=np.empty((), np.float32))
    graph.matmul(square, square)
    return graph.run()


def interrupt_and_carry_on(how, threads):
    tm.set_num_threads(threads)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # The timer is Python too, so it fires only if the product has released the GIL.
    threading.Timer(0.2, press_ctrl_c).start()
    with pytest.raises(KeyboardInterrupt):
        endless(how)
    assert (tm.matmul(np.ones((300, 300)), np.ones((300, 300))) == 300).all()


@pytest.mark.parametrize(
    ("how", "threads"),
    [("einsum", 1), ("einsum", 3), ("graph", 2), ("attention", 2), ("groups", 2)],
)
def test_ctrl_c_stops_a_long_product(how, threads):
    isolated(interrupt_and_carry_on, how, threads)


def test_the_interpreter_can_exit_during_a_product():
    python(
        "import threading, time, test_threads\n"
        "threading.Thread(target=test_threads.endless, args=['einsum'], daemon=True).start()\n"
        "time.sleep(0.1)"
    )


def loop_until_exit(how):
    a, graph = np.ones((200, 200)), tm.Graph()
    w, out = tm.BlockSparse.from_dense(a, 8), np.zeros_like(a)
    graph.matmul(a, a, out=out)
    call = {
        "norms": lambda: tm.block_norms(a, 8),
        "graph": graph.run,
        "sparse": lambda: w @ a,
        "overlap": lambda: tm.matmul(out, a, out=out),
        "slices": lambda: tm.einsum("ij,jk,kl", a, a, a.view(np.recarray), memory_limit=5000),
    }[how]

    def loop():
        while True:
            call()

    for _ in range(3):
        threading.Thread(target=loop, daemon=True).start()
    time.sleep(0.05)


@pytest.mark.parametrize("how", ["norms", "graph", "sparse", "overlap", "slices"])
def test_daemon_threads_come_back_from_a_call_while_the_interpreter_exits(how):
    isolated(loop_until_exit, how)


def fork_while_busy(how):
    tm.set_num_threads(3)
    a = np.random.default_rng(0).standard_normal((300, 300))

    def product():
        return tm.matmul(a, a) if how == "matmul" else tm.einsum("ij,jk,kl,lm", a, a, a, a)

    expected, stop = bits(product()), threading.Event()

    def keep_busy():
        while not stop.is_set():
            product()

    threading.Thread(target=keep_busy, daemon=True).start()
    for _ in range(5):
        child = os.fork()
        agrees = bits(product()) == expected
        if child == 0:
            os._exit(0 if agrees else 1)
        assert agrees and os.waitpid(child, 0)[1] == 0
    stop.set()


@posix_only
@pytest.mark.parametrize("how", ["matmul", "several steps"])
def test_fork(how):
    isolated(fork_while_busy, how)


def watch_the_workers():
    def states():
        tasks = set(os.listdir("/proc/self/task")) - before
        return [Path(f"/proc/self/task/{task}/stat").read_text().split()[2] for task in tasks]

    before = set(os.listdir("/proc/self/task"))
    tm.set_num_threads(4)
    tm.matmul(np.ones((16, 16)), np.ones((16, 16)))
    assert states() == []
    tm.matmul(np.ones((400, 400)), np.ones((400, 400)))
    assert any(time.sleep(0.01) or states() == ["S"] * 3 for _ in range(6000))


@linux_only
def test_workers_start_when_needed_and_sleep_when_idle():
    isolated(watch_the_workers)


def test_set_num_threads():
    tm.set_num_threads(np.int64(5))
    for wrong, error in (0, ValueError), (10**30, ValueError), (2.0, TypeError):
        with pytest.raises(error):
            tm.set_num_threads(wrong)
    assert tm.get_num_threads() == tm.config()["threads"] == 5


def test_threadpoolctl():
    tm.set_num_threads(5)
    (ours,) = [x for x in threadpoolctl.threadpool_info() if x["user_api"] == "tilemul"]
    assert ours["num_threads"] == 5
    with threadpoolctl.threadpool_limits(1):
        assert tm.get_num_threads() == 1
    with threadpoolctl.threadpool_limits(1, user_api="blas"):
        assert tm.get_num_threads() == 5


def test_the_environment_sets_the_count():
    assert python(PRINT_COUNT, TILEMUL_NUM_THREADS="7", OMP_NUM_THREADS="5") == "7"
    assert python(PRINT_COUNT, TILEMUL_NUM_THREADS="many", OMP_NUM_THREADS="5,2") == "5"


@linux_only
def test_affinity_sets_the_count():
    pin = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    assert python(f"{pin}; {PRINT_COUNT}") == "1"


@pytest.mark.parametrize("name", ["TILEMUL_NUM_THREADS", "OMP_NUM_THREADS"])
@pytest.mark.parametrize("text", ["abc", "0", "-2", "3.5", "7x", "5000"])
def test_a_count_that_is_none_is_ignored_with_a_warning(name, text):
    shown = "import warnings; warnings.showwarning = lambda message, *_: print(message)"
    warning, count = python(f"{shown}; {PRINT_COUNT}", **{name: text}).splitlines()
    assert f"{name}={text!r}" in warning and int(count) <= os.cpu_count()


def test_a_good_or_empty_count_gives_no_warning():
    options = {"TILEMUL_NUM_THREADS": "", "OMP_NUM_THREADS": " 3 ", "PYTHONWARNINGS": "error"}
    assert python(PRINT_COUNT, **options) == "3"


def workers_use(given):
    """From a thread that is bound to one CPU."""
    assert len(os.sched_getaffinity(0)) == 1
    before = set(os.listdir("/proc/self/task"))
    tm.matmul(np.ones((900, 900)), np.ones((900, 900)))
    workers = set(os.listdir("/proc/self/task")) - before
    assert workers and all(os.sched_getaffinity(int(task)) == given for task in workers)


def multiply_after_openmp(given):
    ctypes.CDLL("libgomp.so.1")
    workers_use(set(given))


def multiply_on_a_pinned_thread(given):
    with ThreadPoolExecutor(1, initializer=os.sched_setaffinity, initargs=(0, given[:1])) as pinned:
        pinned.submit(workers_use, set(given)).result()


@linux_only
@pytest.mark.parametrize("how", ["OMP_PROC_BIND", "OMP_PLACES", "a pinned thread"])
def test_the_pool_has_the_cpus_that_the_process_was_given(how):
    given = sorted(os.sched_getaffinity(0))
    if len(given) < 2 or _native.cgroup_cpus("") == 1 or not ctypes.util.find_library("gomp"):
        pytest.skip("needs two CPUs and libgomp")
    if how == "a pinned thread":
        isolated(multiply_on_a_pinned_thread, given)
    else:
        isolated(
            multiply_after_openmp, given, **{how: "true" if how == "OMP_PROC_BIND" else "threads"}
        )


@windows_only
def test_the_count_follows_the_affinity_on_windows():
    pin = "import ctypes as c; c.windll.kernel32.SetProcessAffinityMask(c.c_void_p(-1), 1)"
    assert python(PRINT_COUNT) == str(os.cpu_count())
    assert python(f"{pin}; {PRINT_COUNT}") == "1"


V1 = "5:memory:/job\n4:cpu,cpuacct:/job"


def with_cgroups(root, groups, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": groups, **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return str(root)


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 0),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "800000 100000"}, 2),
        ("0::/a/b", {"a/cpu.max": "garbage"}, 0),
        (V1, {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        (V1, {"cpu/job/cpu.cfs_quota_us": "-1", "cpu/job/cpu.cfs_period_us": "100000"}, 0),
    ],
)
def test_cgroup_quotas(tmp_path, groups, files, expected):
    assert _native.cgroup_cpus(with_cgroups(tmp_path, groups, files)) == expected


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"memory.max": "max"}, 0),
        ("0::/a/b", {"a/memory.max": "4294967296", "a/b/memory.max": "max"}, 1 << 32),
        (V1, {"memory/job/memory.limit_in_bytes": "1073741824"}, 1 << 30),
    ],
)
def test_cgroup_memory_limits(tmp_path, groups, files, expected):
    assert _native.cgroup_memory_bytes(with_cgroups(tmp_path, groups, files)) == expected


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")
@pytest.mark.parametrize("modules", ["torch, tilemul", "tilemul, torch"])
def test_beside_pytorch(modules):
    code = "x = torch.ones(300, 300); print(tilemul.matmul((x @ x).numpy(), x.numpy()).min())"
    assert float(python(f"import {modules}; {code}")) == 90_000
