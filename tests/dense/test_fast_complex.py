"""`fast_complex`: when the 3M method runs, and how accurate it is."""

import threading

import numpy as np
import pytest
from exact import bits

import tilemul as tm

pytestmark = pytest.mark.kernels

# The 3M method loses its imaginary part, and an ordinary product keeps it.
FAINT = np.ones((384, 384)) + 1e-20j


def takes_three_products(multiply=tm.matmul):
    return not np.allclose(multiply(FAINT, FAINT.copy()).imag, 768e-20, atol=0)


def normal(rng, shape, dtype):
    return rng.standard_normal((*shape, 2)).view(complex)[..., 0].astype(dtype)


def test_it_is_off_until_asked_for_and_after_its_block():
    assert not takes_three_products()
    with pytest.raises(KeyError), tm.fast_complex():
        assert takes_three_products() and tm.config()["fast_complex"]
        with tm.fast_complex(False):
            assert not takes_three_products()
        assert takes_three_products()
        raise KeyError
    assert not takes_three_products()


def test_as_a_switch_it_holds_in_every_thread():
    found = []
    with tm.fast_complex(False):
        tm.fast_complex()
        thread = threading.Thread(target=lambda: found.append(takes_three_products()))
        thread.start(), thread.join()
    assert found == [True] and not takes_three_products()


def test_blocks_may_end_in_any_order():
    first, second = tm.fast_complex(), tm.fast_complex()
    first.__exit__()
    assert takes_three_products()
    second.__exit__()
    assert not takes_three_products()
    with pytest.raises(RuntimeError, match="has ended"), first:
        pass


def test_a_bad_argument_changes_nothing():
    with pytest.raises(TypeError, match="True or False"):
        tm.fast_complex("no")
    assert not tm.config()["fast_complex"]


def test_plans_networks_and_numpy_follow_it():
    plan = tm.plan("ij,jk->ik", FAINT, FAINT)

    def network(a, b):
        return tm.einsum("ij,jk,kl->il", a, b, np.eye(384, dtype=complex))

    with tm.accelerate():
        for multiply in plan, network, np.matmul:
            with tm.fast_complex():
                assert takes_three_products(multiply)
            assert not takes_three_products(multiply)


@pytest.mark.parametrize("dtype", "FD")
def test_the_error_is_small_by_norm_and_the_same_on_any_threads(rng, dtype):
    a, b = normal(rng, (300, 700), dtype), normal(rng, (700, 260), dtype)
    exact, found = a[:20].astype(np.clongdouble) @ b, set()
    usual = tm.matmul(a, b)
    for threads in 1, 2, 7:
        tm.set_num_threads(threads)
        with tm.fast_complex():
            found.add(bits(fast := tm.matmul(a, b)))
    assert len(found) == 1 and bits(usual) not in found
    assert np.linalg.norm(fast[:20] - exact) < 3 * np.linalg.norm(usual[:20] - exact)


def test_a_gram_matrix_stays_hermitian(rng):
    a = normal(rng, (400, 300), "D")
    with tm.fast_complex():
        gram = tm.einsum("ki,kj->ij", a, a, conj=[True, False])
    assert bits(gram) == bits(tm.einsum("ki,kj->ij", a, a, conj=[True, False]))
