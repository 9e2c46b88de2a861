"""The order of contraction, memory_limit, and opt_einsum."""

import math

import numpy as np
import opt_einsum.testing
import pytest
from exact import assert_same, small_integers
from isolated import isolated

import tilemul as tm

RING = "ab,bc,cd,de,ea->"
RING_SHAPES = [(3, 20), (20, 2), (2, 30), (30, 5), (5, 3)]
PLAQUETTE = "abx,bcy,cdz,daw->xyzw"


def flops(*arguments, **options):
    return tm.plan(*arguments, **options)._planned.call().flops


@pytest.mark.parametrize(
    "optimize",
    [
        *(True, False, None, np.True_),
        *("greedy", "optimal", "dp", "auto", "auto-hq", "branch-2", "random-greedy"),
        ("greedy", 1000),
        [(3, 4), (1, 0), (0, 2), (0, 1)],
        ["einsum_path", (0, 2, 4), (0, 1, 2)],
        ["einsum_path", (0,), (0, 1, 2, 3, 4)],
        np.array([(0, 1)] * 4),
        opt_einsum.DynamicProgramming(),
        opt_einsum.paths.greedy,
    ],
)
def test_each_form_of_optimize(optimize):
    operands = small_integers(*RING_SHAPES)
    assert tm.einsum(RING, *operands, optimize=optimize) == np.einsum(RING, *operands)


def test_a_given_path_is_followed():
    chain = "ij,jk,kl->il", np.ones((50, 2)), np.ones((2, 50)), np.ones((50, 2))
    assert flops(*chain, optimize=[(0, 1), (0, 1)]) == 2 * (5000 + 5000)
    assert flops(*chain, optimize=[(1, 2), (0, 1)]) == flops(*chain) == 2 * (200 + 200)


def test_an_optimizer_object_is_asked_once():
    class LastFirst:
        """Unhashable, as an object that defines __eq__ is."""

        __hash__, calls = None, 0

        def __call__(self, inputs, output, sizes, memory_limit=None):
            self.calls += 1
            shapes = [sorted(sizes[label] for label in term) for term in inputs]
            assert shapes == [*map(sorted, RING_SHAPES)] and not output
            return [(i - 1, i) for i in range(len(inputs) - 1, 0, -1)]

    optimizer, operands = LastFirst(), small_integers(*RING_SHAPES)
    for dtype in "ddD":
        result = tm.einsum(RING, *operands, optimize=optimizer, dtype=dtype)
        assert result == np.einsum(RING, *operands)
    assert optimizer.calls == 1


@pytest.mark.filterwarnings("ignore")
def test_cotengra():
    cotengra = pytest.importorskip("cotengra")
    operands = small_integers(*RING_SHAPES)
    for optimizer in (
        cotengra.HyperOptimizer(["greedy"], max_repeats=2, parallel=False, optlib="random"),
        cotengra.GreedyOptimizer(),
        cotengra.OptimalOptimizer(),
    ):
        assert tm.einsum(RING, *operands, optimize=optimizer) == np.einsum(RING, *operands)


def test_intermediates_may_outgrow_every_operand():
    operands = small_integers(*[(16, 16, 4)] * 4)
    assert flops(PLAQUETTE, *operands) < 16**4 * 4**4 / 10
    assert_same(tm.einsum(PLAQUETTE, *operands), opt_einsum.contract(PLAQUETTE, *operands))


def test_no_more_arithmetic_than_the_plain_loop():
    shapes = (200, 500, 3, 3), (500, 200, 3), (500, 200, 3)
    operands = [np.empty(shape, complex) for shape in shapes]
    assert flops("npij,pni,pnj->p", *operands) <= 2 * 8 * math.prod(shapes[0])


def test_einsum_path_is_interchangeable_with_numpys():
    operands = small_integers(*RING_SHAPES)
    (ours, report), (theirs, _) = (x.einsum_path(RING, *operands) for x in (tm, np))
    assert ours[0] == "einsum_path" and RING in report
    assert np.einsum(RING, *operands, optimize=ours) == tm.einsum(RING, *operands, optimize=theirs)


@pytest.mark.parametrize("limit", [0, 30, 500, "max_input"])
@pytest.mark.parametrize("dtype", "dbO?")
def test_memory_limit_does_not_change_the_result(limit, dtype):
    operands = small_integers(*[(3, 3, 2)] * 4, dtype=dtype)
    expected = np.einsum(PLAQUETTE, *operands)
    assert_same(tm.einsum(PLAQUETTE, *operands, memory_limit=limit), expected, dtype)
    out = expected.copy()
    tm.einsum(PLAQUETTE, *operands, memory_limit=limit, out=out, beta=1)
    assert_same(out, expected + expected)


def test_a_tiny_limit_does_not_mean_millions_of_slices():
    assert tm.einsum("ab,ac,ad,bc,bd,cd->", *[np.ones((40, 40))] * 6, memory_limit=0) == 40**4


def print_paths():
    for seed, optimize in enumerate([True, "greedy", "dp", "auto", "branch-2"] * 3):
        subscripts, shapes = opt_einsum.testing.rand_equation(9, 3, seed=seed, d_min=3, d_max=3)
        print(tm.einsum_path(subscripts, *map(np.empty, shapes), optimize=optimize)[0])


def test_every_process_finds_the_same_path():
    assert isolated(print_paths, PYTHONHASHSEED="1") == isolated(print_paths, PYTHONHASHSEED="2")


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [(RING, RING_SHAPES), ("bij,bjk,kl->lbi", [(2, 3, 4), (2, 4, 5), (5, 6)]), ("ii", [(4, 4)])],
)
def test_as_a_backend_of_opt_einsum(subscripts, shapes):
    operands = small_integers(*shapes)
    expected = np.einsum(subscripts, *operands)
    assert_same(opt_einsum.contract(subscripts, *operands, backend="tilemul"), expected)
    expression = opt_einsum.contract_expression(subscripts, *shapes)
    assert_same(expression(*operands, backend="tilemul"), expected)


@pytest.mark.parametrize("strip", [False, True])
@pytest.mark.parametrize("sliced", ["", "x", "ax"])
def test_as_a_backend_of_cotengra(strip, sliced):
    cotengra = pytest.importorskip("cotengra")
    operands = small_integers(*[(3, 3, 2)] * 4)
    tree = cotengra.einsum_tree(PLAQUETTE, *[x.shape for x in operands], canonicalize=False)
    for label in sliced:
        tree.remove_ind_(label)
    result = tree.contract(operands, backend="tilemul", strip_exponent=strip)
    result = result[0] * 10 ** result[1] if strip else result
    np.testing.assert_allclose(result, np.einsum(PLAQUETTE, *operands), atol=1e-9)


@pytest.mark.parametrize("optimize", ["greedy", True])
def test_two_matrices_are_not_multiplied_for_a_vector(optimize):
    a, v = np.ones((300, 300)), np.ones(300)
    assert tm.einsum_path("ij,jk,k->i", a, a, v, optimize=optimize)[0][1] == (1, 2)
