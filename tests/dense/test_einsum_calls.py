"""einsum's grammar and options."""

import itertools
import string

import numpy as np
import pytest
from exact import assert_same, small_integers

import tilemul as tm

CASES = [
    ("ij,jk", [(3, 4), (4, 5)]),
    (" b a , A b -> a A ", [(3, 4), (5, 3)]),
    ("ba,Ab", [(3, 4), (5, 3)]),
    ("aab,bc->c", [(3, 3, 4), (4, 5)]),
    ("iji,jkk", [(3, 4, 3), (4, 5, 5)]),
    ("ij,jk->ik", [(3, 1), (4, 5)]),
    ("ij,ij->ij", [(3, 1), (1, 5)]),
    ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
    ("i...,i...->...", [(3, 2, 4), (3, 4)]),
    ("a...b,b->...a", [(3, 4), (4,)]),
    (",->", [(), ()]),
    (",ij", [(), (3, 4)]),
    ("", [()]),
    ("ii", [(5, 5)]),
    ("ijk->kj", [(40, 50, 60)]),
    ("ij,kl->", [(30, 40), (50, 60)]),
    ("i,j,k->kij", [(3,), (4,), (5,)]),
    ("ij,jk->ki", [(0, 4), (4, 5)]),
    ("ij,jk,kl", [(3, 0), (0, 5), (5, 2)]),
    ("npij,pni,pnj->p", [(20, 50, 3, 3), (50, 20, 3), (50, 20, 3)]),
    ("kag,kbg->ab", [(8, 24, 300), (8, 24, 300)]),
    ("aged,cbfg->fedcba", [(9, 8, 4, 6), (3, 5, 4, 8)]),
    ("abcdefghijkl,xycj->abxdefghiykl", [(2,) * 12, (2,) * 4]),
]


@pytest.mark.kernels
@pytest.mark.parametrize(("subscripts", "shapes"), CASES, ids=[case[0] for case in CASES])
@pytest.mark.parametrize("dtype", "fDl")
def test_against_numpy(subscripts, shapes, dtype):
    operands = small_integers(*shapes, dtype=dtype)
    expected = np.einsum(subscripts, *(x.astype(np.promote_types(dtype, "d")) for x in operands))
    for optimize in True, False:
        result = tm.einsum(subscripts, *operands, optimize=optimize)
        assert np.isscalar(result) == np.isscalar(expected)
        assert_same(result, expected, dtype)
    out = np.ones(expected.shape, dtype, order="F")
    assert tm.einsum(subscripts, *operands, out=out, alpha=2, beta=3) is out
    assert_same(out, 2 * expected + 3)


@pytest.mark.parametrize(("subscripts", "shapes"), CASES, ids=[case[0] for case in CASES])
def test_orders(subscripts, shapes):
    operands = small_integers(*shapes)
    fortran = [np.array(x, order="F") for x in operands]
    assert tm.einsum(subscripts, *fortran, order="C").flags.c_contiguous
    assert tm.einsum(subscripts, *operands, order="F").flags.f_contiguous
    assert tm.einsum(subscripts, *fortran, order="A").flags.f_contiguous
    fastest = tm.einsum(subscripts, *operands)
    assert fastest.transpose(np.argsort(fastest.strides)).flags.f_contiguous  # it has no gaps


@pytest.mark.parametrize("subscripts", ["ijk->kji", "iij->ji", "iii->i", "i...", "...ii->...i"])
def test_transposes_and_diagonals_are_views(subscripts):
    (x,) = small_integers((3, 3, 3))
    view, expected = tm.einsum(subscripts, x), np.einsum(subscripts, x)
    assert view.__array_interface__ == expected.__array_interface__
    for options in {"alpha": 2}, {"dtype": complex}, {"out": np.empty(view.shape)}:
        result = tm.einsum(subscripts, x, **options)
        assert not np.shares_memory(result, x)
        assert_same(result, options.get("alpha", 1) * expected)
    x.flags.writeable = False
    assert not tm.einsum(subscripts, x).flags.writeable


def test_a_transpose_in_place():
    (x,) = small_integers((70, 70))
    expected = x + x.T
    assert_same(tm.einsum("ij->ji", x, out=x, beta=1), expected)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", "FDG")
def test_conj(dtype):
    operands = small_integers((9, 20), (20, 17), (17, 3), dtype=dtype)
    for subscripts in "ij->ji", "ij->i", "ij,jk->ik", "ij,jk,kl->il":
        count = subscripts.count(",") + 1
        for flags in itertools.product([False, True], repeat=count):
            read = [x.conj() if flag else x for x, flag in zip(operands, flags, strict=False)]
            result = tm.einsum(subscripts, *operands[:count], conj=flags)
            assert_same(result, np.einsum(subscripts, *read), dtype)


def test_interleaved_form():
    a, b = small_integers((2, 3, 4), (4, 5))
    assert_same(tm.einsum(a, [..., 10**20, 7], b, (7, np.int8(0))), np.einsum("xzy,ya->xaz", a, b))
    assert_same(tm.einsum(a, np.arange(3), b, range(2, 4), [3, 0]), np.einsum("abc,cd->da", a, b))


def test_labels_beyond_letters():
    a, b = small_integers((3, 4), (4, 5))
    assert_same(tm.einsum("01,12->20", a, b), (a @ b).T)
    assert_same(tm.einsum("βж,ж中->中β", a, b), (a @ b).T)
    assert_same(tm.einsum("λ😀,😀z", a, b), (a @ b).T)  # implicit output is in code-point order


@pytest.mark.parametrize("count", [60, 300])
@pytest.mark.parametrize("dtype", "dO")
def test_a_chain_of_more_labels_than_letters(count, dtype):
    arguments = [x for i in range(count) for x in (np.array([[1, i], [0, 1]], dtype), [i, i + 1])]
    assert_same(tm.einsum(*arguments), [[1, sum(range(count))], [0, 1]])


def test_rank_26():
    shape = [2] * 14 + [1] * 12
    a, b = small_integers(shape, shape[::-1])
    labels = string.ascii_lowercase
    assert_same(tm.einsum(f"{labels},{labels[::-1]}->{labels}", a, b), a * b.T)
    assert_same(tm.einsum(f"{labels},{labels[::-1]}->a", a, b), (a * b.T).reshape(2, -1).sum(1))


def test_calls_that_differ_in_one_thing_do_not_share_a_plan():
    a, b = small_integers((6, 6), (6, 6), dtype="D")
    for _ in range(2):
        assert_same(tm.einsum("ij,jk", a, b), a @ b)
        assert_same(tm.einsum("ij,kj", a, b), a @ b.T)
        assert_same(tm.einsum("ij,jk", a, b.T), a @ b.T)
        assert_same(tm.einsum("ij,jk", a, b.astype(">c16")), a @ b)
        assert_same(tm.einsum("ij,jk", a, b, conj=[False, True]), a @ b.conj())
        assert_same(tm.einsum("ij,jk", a, b, alpha=1j), 1j * a @ b)
        assert_same(tm.einsum("ij,jk", a.real.copy(), b), a.real @ b)
        assert_same(tm.einsum("ij,jk", a.real.astype("l"), b), a.real @ b)


@pytest.mark.parametrize("optimize", [True, False])
def test_an_ellipsis_that_the_output_lacks_is_summed(optimize):
    x, y = small_integers((2, 3, 5), (3, 4))
    expected = np.einsum("abi,bj->ij", x, y)
    assert_same(tm.einsum("...i,...j->ij", x, y, optimize=optimize), expected)
    assert_same(tm.einsum(x, [..., 0], y, [..., 1], [0, 1], optimize=optimize), expected)
    assert tm.einsum("...->", x, optimize=optimize) == x.sum()
