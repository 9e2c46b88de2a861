"""What `accelerate` keeps of freed arrays never shows, and never makes a program fail."""

import sys
from pathlib import Path

import numpy as np
import pytest
from isolated import isolated
from profiles import calls_by_decision

import tilemul as tm
from tilemul import _native

resource = pytest.importorskip("resource")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, and counts on glibc")

MIB = 1 << 20
SIDE = 2100  # of a float64 result so large that malloc maps fresh pages for it each time
COLUMN, ROW = np.full((SIDE, 7), 2.0), np.ones((7, SIDE))
WHOLE = np.broadcast_to(7.0, (SIDE, SIDE))


def mib(key, file="status"):
    return int(Path("/proc/self", file).read_text().split(f"{key}:")[1].split()[0]) >> 10


def limit(kind, key, spare_bytes):
    resource.setrlimit(kind, (mib(key) * MIB + spare_bytes, -1))


def reuse(is_product):
    compute = (lambda: COLUMN @ ROW) if is_product else (lambda: WHOLE + WHOLE)
    with tm.accelerate():
        for _ in range(2):
            compute()
        assert _native.kept_array_bytes() == WHOLE.nbytes
        assert mib("LazyFree", "smaps_rollup") >= 30  # which the system may take
        nowhere = np.zeros(WHOLE.shape, bool)
        for unwritten in (
            np.empty(WHOLE.shape),
            np.zeros(WHOLE.shape),
            np.empty_like(WHOLE),
            np.add(WHOLE, WHOLE, out=None, where=nowhere),
        ):
            assert not unwritten.any()
        survivor = compute()
        assert _native.kept_array_bytes() == 0
        resized = compute()
        resized.resize((SIDE + 1, SIDE), refcheck=False)
        assert (resized[:-1] == 14).all()
        assert not resized[-1].any()
    assert (survivor == 14).all()
    del survivor
    assert _native.kept_array_bytes() == 0


@pytest.mark.parametrize("is_product", [True, False])
def test_only_a_result_that_is_overwritten_gets_used_memory(is_product):
    isolated(reuse, is_product)


def free_many_results():
    rows = np.ones((1, MIB // 2))
    with tm.accelerate():
        before = mib("VmRSS")
        for _ in range(3):
            results = [rows * 2 for _ in range(60)]
            while results:
                del results[0]
        untouched = [np.zeros(rows.shape) for _ in range(60)]
        print(_native.kept_array_bytes() // MIB, mib("VmRSS") - before, len(untouched))


def test_little_is_kept():
    kept, grown, _ = map(int, isolated(free_many_results).split())
    assert 0 < kept <= 64
    assert grown < 80


def allocate_under(kind, key):
    with tm.accelerate():
        limit(kind, key, 120 * MIB)
        for _ in range(3):
            results = [WHOLE + WHOLE for _ in range(3)], np.ones(10 * MIB, np.uint8)
            del results
        print(len(bytes(110 * MIB)) // MIB)


@pytest.mark.parametrize(
    ("kind", "key"), [(resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")]
)
def test_nothing_is_kept_under_a_limit(kind, key):
    assert isolated(allocate_under, int(kind), key) == "110"


def multiply_without_scratch():
    a, b, out = np.ones((3, 600, 600), np.int64)
    with tm.accelerate() as handle:
        np.matmul(a[:20, :20], b[:20, :20])
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + (100 << 10), -1))
        np.matmul(a, b, out=out)
        resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
    assert (out == 600).all()
    print(calls_by_decision(handle)["memory"])


def test_without_memory_for_scratch_numpy_computes():
    assert isolated(multiply_without_scratch, MALLOC_TRIM_THRESHOLD_="0") == "1"
