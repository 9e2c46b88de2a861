"""Seeded slices of the fuzzer: random subscripts, shapes, strides, types and options."""

import fuzz
import pytest
from exact import Draw
from float_modes import needs_modes
from fuzz import assignments, dense, grammar, graphs, modes
from threadpoolctl import threadpool_limits

import tilemul as tm

# The most terms of a product, and the number of cases.
SIZES = [(300, 150), (20_000, 50), (1_000_000, 10)]


@pytest.fixture(autouse=True, scope="module")
def reference_on_one_thread():
    with threadpool_limits(1, user_api="blas"):
        yield


@pytest.mark.kernels
@pytest.mark.parametrize("kind", [dense.einsum, dense.matmul, dense.functions, dense.narrow_types])
@pytest.mark.parametrize(("budget", "count"), SIZES)
def test_products_between_guard_pages(kind, budget, count):
    for seed in range(count):
        fuzz.check(kind, Draw(seed, budget, guarded=True))


@pytest.mark.kernels
def test_arrays_times_themselves():
    for seed in range(60):
        fuzz.check(dense.gram, Draw(seed, 1_000_000, guarded=seed % 2))


@pytest.mark.kernels
@pytest.mark.parametrize(("budget", "count"), SIZES)
def test_every_candidate(budget, count):
    for seed in range(count // 2):
        fuzz.check(dense.every_candidate, Draw(seed, budget, guarded=seed % 2))


@pytest.mark.threads
@pytest.mark.parametrize(("budget", "count"), SIZES)
def test_graphs_equal_eager_calls_bit_for_bit(budget, count):
    tm.set_num_threads(3)
    for seed in range(count // 2):
        fuzz.check(graphs.against_eager, Draw(seed, budget))


@needs_modes
@pytest.mark.threads
def test_changes_of_floating_point_mode():
    for seed in range(20):
        fuzz.check(modes.changing, Draw(seed))


def test_assignments_between_calls():
    for seed in range(100):
        fuzz.check(assignments.between_calls, Draw(seed, 5000))


def test_subscripts_are_taken_and_refused_as_by_numpy():
    for seed in range(1500):
        fuzz.check(grammar.subscripts, Draw(seed))


@pytest.mark.kernels
@pytest.mark.parametrize("count", [500, pytest.param(1500, marks=pytest.mark.slow)])
def test_the_fuzzers_own_mix(count):
    for number in range(count):
        fuzz.run_case(count, number)
