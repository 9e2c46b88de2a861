"""The worker processes of a program under `tilemul run`."""

import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from systems import IS_WINDOWS, posix_only

WORK = """
import os, sys

def count_threads():
    return len(os.listdir("/proc/self/task")) if sys.platform == "linux" else 0

def work(is_sparse):
    '''Whether it was accelerated, and the threads that it started.'''
    import numpy as np
    a = b = np.ones((300, 300))
    if is_sparse:
        a = __import__("scipy.sparse").sparse.csr_array(a)
    before = count_threads()
    assert (a @ b).sum() == 300**3
    return "tilemul" in sys.modules, count_threads() - before
"""


@pytest.fixture
def temporary():
    """Not under `tmp_path`: a fork server binds a socket here, whose path has at most 107 bytes."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.fixture
def run(tmp_path, temporary):
    def run(main, *options, **variables):
        (tmp_path / "main.py").write_text(f"{WORK}\nif __name__ == '__main__':\n    {main}")
        command = [sys.executable, "-m", "tilemul", "run", *options, tmp_path / "main.py"]
        variables["TMPDIR"] = str(temporary)
        done = subprocess.run(
            command, env=os.environ | variables, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stderr
        assert not list(temporary.glob("tilemul*"))
        return done.stdout, done.stderr

    return run


def assert_reports_three_products(report):
    assert re.search(
        r"^In [12] worker process(es)? they took 0\.\d+ s more\.$", report, re.MULTILINE
    ), report
    assert " 3  tilemul  matmul 300x300, 300x300 float64" in report


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_a_pools_workers_are_accelerated_and_reported(run, method):
    """Only the workers import NumPy, and the pool ends them by a signal."""
    main = f"""import multiprocessing
    with multiprocessing.get_context({method!r}).Pool(2) as pool:
        print([accelerated for accelerated, _ in pool.map(work, [False] * 3)])"""
    printout, report = run(main, "--report")
    assert printout == "[True, True, True]\n"
    assert float(re.match(r"Products took 0.000 s of ([\d.]+) s", report)[1]) > 0.03
    assert_reports_three_products(report)


@pytest.mark.parametrize("options", [[], ["--fast-complex"]])
def test_fast_complex_reaches_the_program_and_its_workers(run, options):
    main = """import multiprocessing
    faint = "(__import__('numpy').ones((512, 512)) + 1e-20j)"
    square = f"bool(({faint} @ {faint}).imag.min() > 0)"
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(eval(square), pool.apply(eval, [square]), "_TILEMUL_FAST_COMPLEX" in os.environ)"""
    assert run(main, *options)[0] == f"{not options} {not options} False\n"


@posix_only
def test_a_forked_worker_reports_only_its_own_products(run):
    main = """import multiprocessing
    work(0)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.map(work, [False] * 2)"""
    assert_reports_three_products(run(main, "--report")[1])


def test_joblibs_workers_keep_to_its_limit(run):
    pytest.importorskip("joblib")
    main = """import joblib
    with joblib.parallel_config("loky", inner_max_num_threads=1):
        print(joblib.Parallel(2)(map(joblib.delayed(work), [False] * 3)))"""
    printout, report = run(main, "--report", TILEMUL_NUM_THREADS="4")
    assert printout == f"{[(True, 0)] * 3}\n"
    assert_reports_three_products(report)


@pytest.mark.skipif(sys.platform != "linux" or os.cpu_count() < 2, reason="counts threads")
@pytest.mark.parametrize("method", ["spawn", "fork"])
@pytest.mark.parametrize(("threads", "started"), [("", 0), ("2", 1)])
def test_sparse_products_take_one_thread_unless_a_number_is_set(run, method, threads, started):
    main = f"""import multiprocessing, numpy
    with multiprocessing.get_context({method!r}).Pool(1) as pool:
        print(pool.apply(work, [True]))"""
    variables = dict.fromkeys(
        ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TILEMUL_NUM_THREADS"], threads
    )
    assert run(main, **variables)[0] == f"(True, {started})\n"


def test_a_workers_own_workers_without_a_report(run):
    main = """from concurrent.futures import ProcessPoolExecutor
    from multiprocessing import get_context
    nested = '''(
        pool := __import__("multiprocessing").get_context("spawn").Pool(1),
        pool.apply(__import__("__main__").work, [0])[0], pool.terminate())[1]'''
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        print(pool.submit(eval, nested).result())"""
    assert run(main) == ("True\n", "")


@pytest.mark.parametrize("method", ["joblib", pytest.param("forkserver", marks=posix_only)])
def test_a_worker_that_starts_with_numpy_imports_by_the_programs_path(run, tmp_path, method):
    """It keeps the program's own module, and is not misled by one in its working folder."""
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/tilemul.py").write_text("raise ImportError")
    (tmp_path / "opt_einsum.py").write_text("is_mine = True")
    probe = (
        "__import__('opt_einsum').is_mine, hasattr(__import__('sys').modules['tilemul'], 'einsum')"
    )
    main = f"os.chdir({str(tmp_path / 'elsewhere')!r})\n    "
    if method == "joblib":
        pytest.importorskip("joblib")
        main += f"import joblib; print(joblib.Parallel(2)([joblib.delayed(eval)({probe!r})])[0])"
    else:
        main += f"""import multiprocessing
    multiprocessing.set_forkserver_preload(["numpy"])
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        print(pool.apply(eval, [{probe!r}]))"""
    assert run(main) == ("(True, True)\n", "")


def test_other_pythons_are_unaffected(run, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "other"], check=True)
    python = "Scripts/python.exe" if IS_WINDOWS else "bin/python"
    probe = "[x for x in __import__('sys').meta_path if 'Hooks' in str(x)]"
    main = f"""import multiprocessing, subprocess
    other = {str(tmp_path / "other" / python)!r}
    subprocess.run([other, "-c", {f"print({probe})"!r}], check=True)
    multiprocessing.set_executable(other)
    # No pool, as on Windows Python cannot pass its pipes through another venv's launcher.
    code = {f"raise SystemExit(7 + len({probe}))"!r}
    worker = multiprocessing.get_context("spawn").Process(target=exec, args=[code])
    worker.start(), worker.join(), print(worker.exitcode)"""
    assert run(main) == ("[]\n7\n", "")
