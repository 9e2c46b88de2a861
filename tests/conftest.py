import gc
import os
import shutil
import tempfile

import numpy as np
import pytest

import tilemul as tm


def pytest_configure(config):
    config.addinivalue_line("markers", "kernels: worth repeating for each instruction set")
    config.addinivalue_line("markers", "threads: exercises the thread pool or a graph's schedule")
    config.addinivalue_line("markers", "slow: run by CI, but not by `make test`")
    # Tests must neither see the user's tuning nor add to it.
    folder = os.environ["TILEMUL_CACHE_DIR"] = tempfile.mkdtemp(prefix="tilemul-tests-")
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def without_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(autouse=True)
def restore_thread_count():
    before = tm.get_num_threads()
    yield
    tm.set_num_threads(before)
