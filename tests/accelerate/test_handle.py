"""Turning `accelerate` on and off, among threads and processes."""

import concurrent.futures
import ctypes
import gc
import multiprocessing
import os
import shutil
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import threadpoolctl
from exact import assert_same, small_integers
from isolated import isolated
from profiles import calls_on_tilemul
from systems import posix_only

import tilemul as tm

A, B = small_integers((300, 300), (300, 300))
EXPECTED = A @ B
TIMEOUT = "OPENBLAS_THREAD_TIMEOUT"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def is_accelerated():
    """By the allocator of a large result."""
    multiarray = sys.modules.get("numpy._core.multiarray") or sys.modules["numpy.core.multiarray"]
    return multiarray.get_handler_name(np.einsum("ij,jk->ki", A, B)) == "tilemul_reusing"


def test_undo_restores_everything():
    before = dict(os.environ), sys.meta_path.copy()
    handle = tm.accelerate()
    bound = A.dot
    assert is_accelerated()
    assert "in force" in repr(handle)
    handle.undo()
    handle.undo()
    assert not is_accelerated()
    assert (dict(os.environ), sys.meta_path) == before
    assert_same(bound(B), EXPECTED)
    assert calls_on_tilemul(handle) == 1


def test_handles_nest_in_any_order_and_count_for_themselves():
    first = tm.accelerate()
    A @ B
    second = tm.accelerate()
    A @ B
    first.undo()
    first.undo()
    assert is_accelerated()
    A @ B
    second.undo()
    assert not is_accelerated()
    assert (calls_on_tilemul(first), calls_on_tilemul(second)) == (2, 3)


def test_an_exception_undoes_a_block():
    with pytest.raises(ZeroDivisionError), tm.accelerate():
        divmod(1, 0)
    assert not is_accelerated()


def drop_the_handle():
    tm.accelerate()
    gc.collect()
    print(is_accelerated())


def test_a_dropped_handle_stays_in_force():
    assert isolated(drop_the_handle) == "True"


def toggle_among_working_threads():
    stop = threading.Event()

    def work():
        while not stop.is_set():
            assert_same(A @ B, EXPECTED)
            assert_same(A[:3].dot(B), EXPECTED[:3])
            np.linalg.solve(A + 1000 * np.eye(300), B)

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        with tm.accelerate():
            assert pool.submit(is_accelerated).result()
        workers = [pool.submit(work) for _ in range(3)]
        for _ in range(4):
            with tm.accelerate() as handle:
                time.sleep(0.02)
                handle.report()
        stop.set()
        for worker in workers:
            worker.result()


@pytest.mark.threads
def test_it_can_be_turned_on_and_off_while_other_threads_compute():
    isolated(toggle_among_working_threads, OPENBLAS_NUM_THREADS="2")


def in_a_child(function):
    assert_same(function(A, B), EXPECTED)
    np.linalg.qr(A)
    was_accelerated = is_accelerated()
    with tm.accelerate():
        return was_accelerated, is_accelerated()


def start_a_child(method):
    with tm.accelerate():
        A @ B
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(*pool.apply(in_a_child, (np.dot,)))
        assert_same(A @ B, EXPECTED)


@pytest.mark.parametrize(
    ("method", "printout"),
    [pytest.param("fork", "True True", marks=posix_only), ("spawn", "False True")],
)
def test_children(method, printout):
    assert isolated(start_a_child, method, OPENBLAS_NUM_THREADS="2") == printout


def count_threads_after_products():
    tm.set_num_threads(4)
    with tm.accelerate():
        for limit in 1, 3:
            with threadpoolctl.threadpool_limits(limit, user_api="blas"):
                before = len(os.listdir("/proc/self/task"))
                A @ B
                print(len(os.listdir("/proc/self/task")) - before)


def has_threaded_openblas():
    copies = threadpoolctl.threadpool_info()
    return any(
        x["internal_api"] == "openblas" and x["threading_layer"] == "pthreads" for x in copies
    )


needs_openblas = pytest.mark.skipif(not has_threaded_openblas(), reason="another BLAS")


@on_linux
@needs_openblas
def test_a_limit_on_the_blas_limits_the_engine():
    assert isolated(count_threads_after_products).split() == ["0", "2"]


def count_threads_beside(library):
    tm.set_num_threads(8)
    ctypes.CDLL(library)
    with tm.accelerate():
        tm._native.follow_blas_threads(library)
        before = len(os.listdir("/proc/self/task"))
        A @ B
        print(len(os.listdir("/proc/self/task")) - before)


@on_linux
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize(
    "counter",
    ["MKL_Domain_Get_Max_Threads", "bli_thread_get_num_threads", "flexiblas_get_num_threads"],
)
def test_a_limit_on_another_blas_limits_the_engine(counter, tmp_path):
    library, source = str(tmp_path / "blas.so"), f"int {counter}() {{ return 3; }}"
    subprocess.run(
        ["cc", "-shared", "-xc", "-o", library, "-"], input=source, text=True, check=True
    )
    assert isolated(count_threads_beside, library) == "2"


def show_timeouts():
    def show():
        (blas,) = threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers
        assert_same(np.linalg.inv(2 * np.eye(500)), np.eye(500) / 2)
        print(os.environ.get(TIMEOUT), blas.dynlib.openblas_thread_timeout(), blas.num_threads)

    threadpoolctl.threadpool_limits(2, user_api="blas")
    with tm.accelerate() as handle:
        show()
    show()
    assert "OpenBLAS" not in handle.report()


def can_restart_openblas():
    copies = threadpoolctl.ThreadpoolController().select(internal_api="openblas").lib_controllers
    return all(hasattr(copy.dynlib, "openblas_read_env") for copy in copies)


def print_whether_it_restarts():
    print(can_restart_openblas(), "Use `tilemul run`" in tm.accelerate().report())


@posix_only
@needs_openblas
def test_the_report_says_if_openblas_keeps_its_timeout(monkeypatch):
    monkeypatch.delenv(TIMEOUT, raising=False)
    assert isolated(print_whether_it_restarts).split() in (["True", "False"], ["False", "True"])


@posix_only
@needs_openblas
@pytest.mark.skipif(not can_restart_openblas(), reason="this OpenBLAS hides its functions")
def test_openblas_gets_a_short_timeout_unless_the_user_has_set_one(monkeypatch):
    monkeypatch.delenv(TIMEOUT, raising=False)
    assert isolated(show_timeouts).splitlines() == ["18 18 2", "None 28 2"]
    assert isolated(show_timeouts, **{TIMEOUT: "22"}).splitlines() == ["22 22 2", "22 22 2"]


def in_ipython():
    from IPython.core.interactiveshell import InteractiveShell

    shell, states = InteractiveShell.instance(), []
    for magic in "load_ext", "reload_ext", "unload_ext":
        shell.run_line_magic(magic, "tilemul")
        states.append(is_accelerated())
    print(*states)


def test_the_ipython_extension(tmp_path):
    pytest.importorskip("IPython")
    assert isolated(in_ipython, IPYTHONDIR=str(tmp_path)) == "True True False"
