"""tm.plan and tm.config."""

import gc
import weakref

import numpy as np
import pytest
from exact import assert_same, bits, small_integers
from isolated import python

import tilemul as tm


def test_a_plan_equals_einsum_bit_for_bit(rng):
    operands = [rng.standard_normal(shape) for shape in [(9, 20, 30), (30, 40), (40, 7)]]
    for subscripts, count in ("abc->b", 1), ("abc,cd->dba", 2), ("abc,cd,de->eba", 3):
        ours = tm.plan(subscripts, *operands[:count])(*operands[:count])
        eager = tm.einsum(subscripts, *operands[:count])
        assert bits(ours) == bits(eager) and ours.strides == eager.strides


def test_other_strides_are_planned_anew():
    a, b = small_integers((20, 30), (30, 10))
    planned = tm.plan("ij,jk->ik", a, b)
    assert_same(planned(np.asfortranarray(a), b[::-1]), a @ b[::-1])
    for out in np.empty((20, 10)), np.empty((10, 40)).T[::2], np.empty((20, 10), complex):
        assert planned(a, b, out=out) is out
        assert_same(out, a @ b)


def test_other_shapes_and_types_are_refused():
    a, b = small_integers((2, 3), (3, 4))
    planned = tm.plan("ij,jk->ik", a, b)
    with pytest.raises(ValueError, match=r"operand 1 has shape \(3, 2\)"):
        planned(a, b[:, :2])
    with pytest.raises(TypeError, match="operand 0 has type float32"):
        planned(a.astype("f"), b)
    with pytest.raises(ValueError, match="takes 2 operands"):
        planned(a)
    with pytest.raises(ValueError, match="'k'"):
        planned(a, b, out=np.empty((2, 5)))


def test_options_are_kept_and_factors_can_be_overridden():
    a, b = small_integers((2, 3), (3, 4), dtype="F")
    planned = tm.plan("ij,jk->ik", a, b, alpha=2, conj=[True, False], dtype="D", order="F")
    assert_same(planned(a, b), 2 * a.conj() @ b, "D")
    assert planned(a, b).flags.f_contiguous
    assert_same(planned(a, b, out=np.ones((2, 4), "D"), alpha=1, beta=1), a.conj() @ b + 1)


@pytest.mark.parametrize("factor", [{"alpha": 1j}, {"beta": "1"}])
def test_a_bad_factor_is_refused_when_planning(factor):
    with pytest.raises(TypeError, match=next(iter(factor))):
        tm.plan("i,i", np.ones(3), np.ones(3), **factor)


def test_a_plan_reads_no_data_and_holds_no_array():
    huge = np.lib.stride_tricks.as_strided(np.zeros(1), (10**5, 10**5), (8 * 10**5, 8))
    planned, alive = tm.plan("ij,jk->ik", huge, huge), weakref.ref(huge)
    del huge
    gc.collect()
    assert alive() is None and "2e+15" in repr(planned)


def test_the_printout():
    operands = [np.empty(shape) for shape in [(50, 20), (20, 50), (50, 2)]]
    text = str(tm.plan("ij,jk,kl->il", *operands))
    for part in "path: [(1, 2), (0, 1)]", "step 1", "kernel", "tile", "packing", "flops", "scratch":
        assert part in text


@pytest.mark.parametrize(
    ("subscripts", "dtype", "limit", "said"),
    [("ij->ji", "d", None, "view"), ("ij,jk", "O", None, "NumPy"), ("ij,jk,kl", "O", 2, "NumPy")],
)
def test_plans_without_steps(subscripts, dtype, limit, said):
    operands = small_integers(*[(3, 3)] * (subscripts.count(",") + 1), dtype=dtype)
    planned = tm.plan(subscripts, *operands, memory_limit=limit, candidate=0)
    assert said in repr(planned) and len(planned.candidates) == 1
    assert_same(planned(*operands), np.einsum(subscripts, *operands))


def test_the_instruction_set_can_be_named():
    isa = tm.config()["isa"]
    assert isa in ("generic", "avx2", "avx512", "neon")
    assert python("import tilemul; print(tilemul.config()['isa'])", TILEMUL_ISA=isa) == isa
    with pytest.raises(AssertionError, match=f"TILEMUL_ISA is 'mmx', but this CPU runs.*{isa}"):
        python("import tilemul", TILEMUL_ISA="mmx")


def test_dot_product_instructions_can_be_disabled():
    program = "import tilemul; print(*tilemul.config()['dot_products'])"
    features = "avx_vnni,avx512_vnni, avx512_bf16 asimddp,bf16,i8mm,"
    left = python(program, TILEMUL_DISABLE_CPU_FEATURES=features).split()
    assert set(left) <= {"vpmaddubsw", "vpmaddwd"}
    with pytest.raises(AssertionError, match=r"has 'vnni', which is none of: .*avx_vnni"):
        python(program, TILEMUL_DISABLE_CPU_FEATURES="bf16,vnni")


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
@pytest.mark.parametrize(("rows", "columns"), [(16, 16), (21, 37), (48, 70)])
def test_every_candidate_transposes_rows_that_are_pages_apart(dtype, rows, columns):
    a, b = small_integers((rows, 38), (columns, 38), dtype=dtype)
    expected = np.zeros((rows, 4096), dtype)
    expected[:, 1 : 1 + columns] = a @ b.T
    whole = np.zeros_like(expected)
    out = whole[:, 1 : 1 + columns]
    for candidate in range(len(tm.plan("ik,jk->ij", a, b, out=out).candidates)):
        whole[...] = 0
        tm.plan("ik,jk->ij", a, b, out=out, candidate=candidate)(a, b, out=out)
        assert_same(whole, expected)
