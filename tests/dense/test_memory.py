"""Bounded scratch, bounded caches, and what happens when memory runs out."""

import itertools
import re
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from exact import BFLOAT16, Draw, assert_same, shaped, small_integers, wide
from fuzz.dense import labelled_shapes, spelled
from isolated import isolated

import tilemul as tm

MIB = 2**20
SCRATCH = tm.config()["max_scratch_bytes_per_thread"]
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def status(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def allow(more):
    """Cap the address space at what is mapped now and `more` bytes; None lifts the cap."""
    import resource

    hard = resource.getrlimit(resource.RLIMIT_AS)[1]
    soft = hard if more is None else status("VmSize") + more
    resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


def multiply_without_copies():
    tm.set_num_threads(1)
    stack = np.ones((32, 96, 4096))
    for subscripts, a, b, expected in [
        ("ij,j->i", np.ones((6000, 2000)), np.full(2000, 1j), 2000j),
        ("abij,bjk->abik", np.ones((2048, 16, 1, 512), "f"), np.ones((16, 512, 64), "f"), 512),
        ("kag,kbg->ab", stack, stack, 32 * 4096),
        ("ji,jk->ik", np.ones((6000, 4000), "e"), np.ones((6000, 3), "f"), 6000),
        ("abc,cba->", stack, stack.T.astype(">f4", order="C"), stack.size),
    ]:
        sizes = dict(zip(subscripts.replace(",", ""), a.shape + b.shape, strict=False))
        result_bytes = 8 * np.prod([sizes[label] for label in subscripts.split("->")[1]], dtype=int)
        allow(int(result_bytes) + SCRATCH + 8 * MIB)
        assert (tm.einsum(subscripts, a, b) == expected).all()
        if subscripts in ("ij,j->i", "abij,bjk->abik"):
            assert (tm.matmul(a, b) == expected).all()
        allow(None)


@linux_only
def test_no_operand_is_copied_expanded_or_upcast():
    isolated(multiply_without_copies)


def test_every_plans_scratch_is_within_the_bound():
    largest = 0
    for seed in range(60):
        draw = Draw(seed, 10**9)
        terms, output, shapes = labelled_shapes(draw, 2)
        scale = draw.choice([1, 7, 40])
        operands = [
            shaped([size * scale if size > 50 else size for size in shape], dtype)
            for shape, dtype in zip(shapes, draw.dtypes(2), strict=True)
        ]
        arguments = spelled(terms, output), *operands
        for candidate in range(len(tm.plan(*arguments).candidates)):
            planned = tm.plan(*arguments, candidate=candidate)
            scratch = planned._planned.call().scratch_bytes
            assert scratch <= SCRATCH, planned
            largest = max(largest, scratch)
    assert largest > SCRATCH / 8, "these plans come nowhere near the bound"


def test_memory_limit_bounds_the_intermediates():
    subscripts, operands = "ab,ac,ad,bc,bd,cd->", small_integers(*[(60, 60)] * 6)
    expected, peaks = tm.einsum(subscripts, *operands), []
    for limit in None, 10_000:
        tracemalloc.start()
        assert tm.einsum(subscripts, *operands, memory_limit=limit) == expected
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 4 * 8 * 10_000 < 8 * 60**3 <= peaks[0]


def run_out_of_memory():
    a, b = small_integers((700, 600), (600, 800), dtype="e")
    expected, out = (wide(a) @ wide(b)).astype("e").tobytes(), np.empty((700, 800), "e")
    tall, outcomes = np.ones((4000, 1)), set()
    tm.set_num_threads(8)
    for room in 0, 1, 2, 4, 8, 12, 20, 40, 80:  # MiB; a thread's stack takes 8
        out[...] = 7
        allow(room * MIB)
        try:
            tm.matmul(a, b, out)
            outcome = "done"
        except MemoryError:
            outcome = "refused"
        allow(None)
        assert out.tobytes() == expected if outcome == "done" else (out == 7).all()
        outcomes.add(outcome)
    assert outcomes == {"refused", "done"}
    allow(50 * MIB)
    wasteful = "i,j,i,j->", *[tall[:, 0]] * 4
    with pytest.raises(MemoryError):
        tm.matmul(tall, tall.T)
    with pytest.raises(MemoryError):
        tm.einsum(*wasteful, optimize=[(0, 1), (0, 2), (0, 1)], memory_limit=np.inf)
    allow(None)
    assert tm.matmul(a, b).tobytes() == expected


@linux_only
def test_under_a_memory_cap():
    isolated(run_out_of_memory)


def call_on_changing_shapes(count):
    x, resident = np.ones((120, 120)), []
    w = tm.BlockSparse.from_dense(x[:16, :16], 8)
    shapes = itertools.cycle(itertools.product(range(1, 41), repeat=3))
    for _ in range(2):
        peak = 0
        for i, (m, k, n) in enumerate(itertools.islice(shapes, count // 2)):
            a, b = x[:m, :k], x[:k, :n]
            if i % 20 > 1:
                tm.matmul(a, b) if i % 2 else tm.einsum("ij,jk->ki", a, b)
            elif i % 20:
                tm.einsum(a, [i, 0], b, [0, i + 1], b[0], [i + 1])
            else:
                w @ np.ones((m, 16, n))
            peak = max(peak, status("VmRSS")) if i % 500 == 0 else peak
        resident.append(peak)
    assert resident[1] < resident[0] + 4 * MIB, resident


@linux_only
@pytest.mark.parametrize("count", [40_000, pytest.param(300_000, marks=pytest.mark.slow)])
def test_changing_shapes_leave_memory_flat(count):
    isolated(call_on_changing_shapes, count)


def test_calls_keep_no_reference_to_their_arrays():
    a, out = np.ones((5, 5)), np.ones((5, 5))
    before = sys.getrefcount(a), sys.getrefcount(out)
    for _ in range(3):
        tm.matmul(a, a, out)
        tm.matmul(a, a, a, alpha=0)
        tm.einsum("ij,jk,kl", a, a, a, out=out)
        tm.einsum("ij,jk,kl", a, a, a, out=out, memory_limit=9)
        tm.einsum("ij,jk", a, a, out=out, dtype="g", casting="unsafe")
        tm.einsum("ii->i", a)
    assert (sys.getrefcount(a), sys.getrefcount(out)) == before


@pytest.mark.slow
def test_a_result_of_more_than_2_to_the_31_elements():
    a, b = small_integers((50_000, 8), (8, 50_000), dtype=BFLOAT16)
    try:
        result = tm.matmul(a, b)
    except MemoryError:
        pytest.skip("it takes 5 GB")
    for rows, columns in itertools.product([slice(70), slice(-70, None)], repeat=2):
        assert_same(result[rows, columns], wide(a[rows]) @ wide(b[:, columns]), BFLOAT16)


@pytest.mark.parametrize(("rows", "alignment"), [(300, 64), (8200, 2 << 20)])
def test_a_large_result_is_aligned_and_still_an_ordinary_array(rows, alignment):
    column, row = np.arange(float(rows)), np.arange(512.0)
    result = tm.outer(column, row)
    assert result.ctypes.data % alignment == 0
    assert result.flags.owndata
    assert result.base is None
    for kept in rows + 7, 2:
        result.resize((kept, 512), refcheck=False)
        assert np.array_equal(result[:rows], np.outer(column, row)[:kept])
        assert not result[rows:].any()


def test_a_large_result_leaves_numpy_s_allocator_in_force():
    from numpy._core.multiarray import get_handler_name as name

    before = name()
    with pytest.raises(MemoryError):
        tm.outer(*[np.broadcast_to(1.0, 1 << 28)] * 2)
    result = tm.outer(np.ones(1000), np.ones(1000))
    assert name() == name(result + 1) == before != name(result)
