"""A BlockSparse in the places where a matrix is expected."""

import numpy as np
import pytest
from sparse_cases import DTYPES, assert_same, integers, random_matrix

import tilemul as tm


def views(w, dense):
    return [(w, dense), (w.T, dense.T), (w.H, dense.conj().T), (w.H.T, dense.conj())]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(21, 30), (16, 32)])
def test_multiples(rng, dtype, shape):
    for w, dense in views(*random_matrix(rng, shape, dtype=dtype)):
        for ours, expected in (
            (2 * w, 2),
            (w * 0.5, 0.5),
            (w / 2, 0.5),
            (-w, -1),
            (w.astype(dtype), 1),
        ):
            assert_same(ours.to_dense(), expected * dense, dtype)
            assert ours.layout == w.layout and not np.shares_memory(ours.values, w.values)
        assert_same((np.complex128(1j) * w).to_dense(), 1j * dense)
        assert_same(w.astype(complex).to_dense(), dense, complex)


def test_whole_numbers_promote(rng):
    w, dense = random_matrix(rng, dtype=np.int32)
    assert_same((w * 3).to_dense(), 3 * dense, np.int32)
    assert_same((w / 2).to_dense(), dense / 2, np.float64)


@pytest.mark.parametrize("types", ["dd", "fd", "Df", "ii", "ee"])
def test_sums(rng, types):
    for a, left in views(*random_matrix(rng, (21, 21), (4, 4), types[0])):
        b, right = random_matrix(rng, (21, 21), (4, 4), types[1])
        assert_same((a + b).to_dense(), left + right, np.result_type(*types))
        assert_same((a - b).to_dense(), left - right)
        assert_same((a - 3 * a).to_dense(), -2 * left)
        assert np.array_equal((a + b).layout.mask, a.layout.mask | b.layout.mask)


@pytest.mark.parametrize("shape", [(21, 30), (30, 21), (0, 4), (2, 2)])
@pytest.mark.parametrize("block", [(1, 1), (4, 8), (7, 3), (64, 64)])
def test_diagonal(rng, shape, block):
    for w, dense in views(*random_matrix(rng, shape, block, complex, density=0.7)):
        assert_same(w.diagonal(), dense.diagonal(), complex)


def test_dot(rng):
    w, dense = random_matrix(rng)
    for shape in (30,), (30, 4), (2, 3, 30, 4):
        x = integers(rng, shape)
        expected = np.dot(dense, x)
        assert_same(w.dot(x), expected)
        assert_same(
            tm.dot(x.T if x.ndim < 3 else x.swapaxes(2, 3), w.T), np.moveaxis(expected, 0, -1)
        )
        out = np.empty_like(expected)
        assert tm.dot(w, x, out) is out and np.array_equal(out, expected)
    assert_same(w.dot(w.T).to_dense(), dense @ dense.T)
    assert_same(tm.dot(2, w).to_dense(), 2 * dense)
    assert_same(w.dot([1] * 30), dense.sum(1))


SIZES = {"i": 21, "j": 30, "a": 2, "b": 3, "c": 4}


@pytest.mark.parametrize(
    "equation",
    [
        "ij,j", "ij,i->j", "ij,ja->ai", "ij,ajb->bia", "ij,aib->abj", "ij,ajb->ib", "ij,ajja->ia",
        "ij,ab->bia", "ij,->i", "ij,jab->iab",
    ],
)  # fmt: skip
def test_einsum(rng, equation):
    w, dense = random_matrix(rng, dtype=np.complex64)
    labels, arrow, output = equation[3:].partition("->")
    x = integers(rng, [SIZES[label] for label in labels], complex)
    expected = np.einsum(equation, dense, x)
    result = tm.einsum(equation, w, x)
    assert_same(result, expected, complex)
    assert result.flags.c_contiguous
    assert_same(tm.einsum(f"{labels},ji{arrow}{output}", x, w.T), expected)
    assert_same(tm.einsum(equation, w, x, conj=(True, True)), expected.conj())
    assert tm.einsum(equation, w, x, out=result, alpha=2, beta=1) is result
    assert_same(result, 3 * expected)


def test_other_ways_to_write_an_einsum(rng):
    w, dense = random_matrix(rng)
    x = integers(rng, (2, 3, 30))
    assert_same(tm.einsum("ij,...j->...i", w, x), x @ dense.T)
    assert_same(tm.einsum(w, [0, 1], x, [2, 3, 1], [2, 0]), (x @ dense.T).sum(1))
    assert_same(tm.einsum("ij,abj->abi", w, x[..., :1]), x[..., :1] * dense.sum(1))
    assert tm.einsum("ij,abj->abi", w, x, order="F").flags.f_contiguous
    other, twin = random_matrix(rng, (9, 30), (3, 8))
    assert_same(tm.einsum("ij,kj->ik", w, other).to_dense(), dense @ twin.T)
    assert_same(tm.einsum("ji,kj->ki", w.T, other).to_dense(), twin @ dense.T)


def test_refusals(rng):
    w, dense = random_matrix(rng)
    for error, words, call in [
        (TypeError, "`@` is the matrix product", lambda: w * w),
        (TypeError, "`@` is the matrix product", lambda: dense * w),
        (TypeError, "unsupported operand", lambda: w + 1),
        (TypeError, "unsupported operand", lambda: 1 / w),
        (TypeError, "cannot hold bool", lambda: w.astype(bool)),
        (ValueError, "cannot add the shapes", lambda: w + w.T),
        (ValueError, "from_scipy", lambda: w - tm.BlockSparse.from_dense(dense, 3)),
        (ValueError, "out has type", lambda: tm.dot(w, dense[0], np.empty(21, complex))),
        (ValueError, "one label that is summed", lambda: tm.einsum("ij,ij->i", w, dense)),
        (ValueError, "one label that is summed", lambda: tm.einsum("ij,j->ij", w, dense[0])),
        (ValueError, "share a summed label", lambda: tm.einsum("ij,kl->ik", w, w)),
        (ValueError, "label 'j' has size 21", lambda: tm.einsum("ij,jk", w, dense)),
        (TypeError, "two operands, not 3", lambda: tm.einsum("ij,j,i", w, dense[0], dense[:, 0])),
        (TypeError, "cannot cast", lambda: tm.einsum("ij,j", w, dense[0], dtype="f")),
    ]:
        with pytest.raises(error, match=words):
            call()
