"""Recorded graphs. Random ones are compared with eager calls in test_random_cases.py."""

import weakref

import numpy as np
import pytest
from exact import assert_same, bits, small_integers
from python_calls import python_calls

import tilemul as tm

pytestmark = pytest.mark.threads


def dependencies(graph):
    return graph._recording.compiled().after


def program(graph):
    return graph._recording.compiled().program


def test_arrays_are_bound_by_reference_and_nothing_runs_early():
    x, w1, w2 = small_integers((5, 6), (6, 7), (7, 4))
    y, graph = np.zeros((5, 4)), tm.Graph()
    hidden = graph.matmul(x, w1)
    assert graph.matmul(hidden, w2, out=y, beta=1) is y
    assert (hidden.shape, hidden.dtype) == ((5, 7), np.float64) and not y.any()
    graph.run()
    x *= 2
    graph.run()
    assert_same(y, 1.5 * x @ w1 @ w2)
    graph.einsum("ij->ij", y, out=y, alpha=0)  # a step may be added after a run
    graph.run()
    assert not y.any()


def test_dependencies_follow_reads_writes_and_overlaps():
    a, b, c = small_integers((4, 4), (4, 4), (8, 4))
    graph = tm.Graph()
    graph.matmul(a, a, out=c[::2])
    graph.matmul(a, a, out=c[1::2])  # interleaved with the first, but apart from it
    graph.matmul(c[:4], a, out=b)  # reads what both wrote
    graph.matmul(b, b, out=a)  # overwrites what all three read
    graph.matmul(np.eye(4), np.eye(4))
    assert dependencies(graph) == [[], [], [0, 1], [0, 1, 2], []]


def test_independent_steps_share_a_wave():
    graph, stack = tm.Graph(), np.ones((6, 16, 16))
    for out in np.empty_like(stack):
        graph.matmul(stack[0], stack[1], out=out)
    assert program(graph).waves() == [list(range(6))]


def test_the_printout():
    x, graph = np.ones((8, 8)), tm.Graph()
    graph.matmul(graph.matmul(x, x), x, out=np.empty((8, 8)))
    for part in "2 steps", "no dependencies", "after 0", "temporaries: 512 bytes":
        assert part in repr(graph)


def test_temporaries_are_recycled():
    x, y, graph = np.ones((64, 64)), np.empty((64, 64)), tm.Graph()
    hidden = x
    for _ in range(20):
        hidden = graph.matmul(hidden, x, alpha=1 / 64)
    graph.einsum("ij->ij", hidden, out=y)
    graph.run()
    assert (y == 1).all() and program(graph).workspace_bytes == 2 * x.nbytes


@pytest.mark.parametrize("threads", [1, 2, 8])
@pytest.mark.parametrize("side", [24, 150])
def test_many_branches_equal_eager_calls(rng, threads, side):
    x, weights = rng.standard_normal((side, side)), rng.standard_normal((12, side, side))

    def play(library):
        total = np.zeros((side, side))
        for w in weights:
            library.einsum("ij,jk,lk->li", library.matmul(x, w), w, x, out=total, beta=0.5)
        return total

    expected, graph = play(tm), tm.Graph()
    tm.set_num_threads(threads)
    total = play(graph)
    for _ in range(3):
        total[...] = 0
        graph.run()
        assert bits(total) == bits(expected)


def test_views_scalars_and_empty_steps():
    (x,), graph = small_integers((4, 4)), tm.Graph()
    y, nothing = np.empty(4), np.empty((0, 4))
    trace, diagonal = graph.einsum("ii", x), graph.einsum("ii->i", graph.matmul(x, x))
    graph.einsum(",i->i", trace, diagonal, out=y)
    graph.matmul(graph.matmul(nothing, x).T, nothing, out=(x,))
    expected = np.trace(x) * (x @ x).diagonal()
    graph.run()
    assert_same(y, expected)
    assert not x.any()
    tm.Graph().run()


def test_a_refused_step_leaves_the_graph_as_it_was():
    x, y, graph = np.ones((3, 3)), np.zeros((3, 3)), tm.Graph()
    graph.matmul(x, x, out=y)
    before = repr(graph)
    for error, cause, record in [
        (ValueError, "operand 1", lambda: graph.matmul(x, x[:2])),
        (ValueError, "'k'", lambda: graph.einsum("ij,jk,kl", x, x, x[:2])),
        (ValueError, "needs out", lambda: graph.einsum("ij,jk,kl", x, x, x, beta=1)),
        (ValueError, "read-only", lambda: graph.matmul(x, x, np.broadcast_to(y, (3, 3)))),
        (ValueError, "another graph", lambda: graph.matmul(tm.Graph().matmul(x, x), x)),
        (TypeError, "alpha", lambda: graph.einsum("ij,jk,kl", x, x, x, alpha=1j, memory_limit=1)),
        (TypeError, "alpha", lambda: graph.matmul(x, x, y, alpha=1j)),
        (TypeError, "out must be", lambda: graph.matmul(x, x, y.tolist())),
        (TypeError, "bool", lambda: graph.matmul(x > 0, x > 0)),
        (TypeError, "out=", lambda: tm.matmul(tm.Graph().matmul(x, x), x)),
    ]:
        with pytest.raises(error, match=cause):
            record()
    graph.run()
    assert repr(graph) == before and (y == 3).all()


# The parts of one array that step t reads and writes.
WALKS = {
    "columns": lambda x, t: (x[:, t], x[:, t + 1]),
    "rows": lambda x, t: (x.reshape(-1, 3, 4)[t], x.reshape(-1, 3, 4)[t + 1]),
    "all before": lambda x, t: (x[:, : t + 1], x[:, t + 1]),
    "the whole": lambda x, t: (x, x[:, t + 1]),
    "independent": lambda x, t: (x[:, 0], x[:, t + 1]),
}


def walk(library, name, x):
    w = np.roll(np.eye(4), 1, 0)
    for t in range(x.shape[1] - 1):
        source, target = WALKS[name](x, t)
        library.einsum("i...j,jk->ik", source, w, out=target, alpha=0.5 * 3 * 4 / source.size)


@pytest.mark.parametrize("name", WALKS)
def test_recording_grows_as_the_steps_do(rng, name):
    costs = []
    for steps in 500, 2000:
        eager = rng.random((3, steps + 1, 4))
        recorded, graph = eager.copy(), tm.Graph()
        with python_calls() as calls:
            walk(graph, name, recorded)
            graph.run()
        walk(tm, name, eager)
        assert bits(recorded) == bits(eager)
        costs.append(len(calls))
        assert max(map(len, dependencies(graph))) < 300
    assert costs[1] < 4.1 * costs[0]


def test_many_independent_steps_on_one_array_still_share_waves():
    graph = tm.Graph()
    walk(graph, "independent", np.ones((3, 2001, 4)))
    assert len(program(graph).waves()) < 40


@pytest.mark.usefixtures("without_collector")
def test_graphs_plans_and_matrices_are_freed_without_the_collector():
    x, graph = np.ones((8, 8)), tm.Graph()
    w = tm.BlockSparse(tm.Layout([[1]], 8), x[None])
    graph.matmul(graph.matmul(w.T, x), x, out=x)
    graph.einsum("ij,jk,kl", x, x[:, :4], x[:4], out=x, memory_limit=4)
    graph.run()
    planned = tm.plan("ij,jk,kl", x, x, x, memory_limit=4)
    planned(x, x, x), tm.einsum("ij,jk,kl", x, x, x, memory_limit=4), w @ x, repr(graph)
    references = list(map(weakref.ref, (x, w, w.layout, graph, planned)))
    del x, w, graph, planned
    assert [reference() for reference in references] == [None] * 5


def test_assigned_values_are_seen_or_refused():
    x, first, second = small_integers((4, 4), (1, 4, 4), (1, 4, 4), dtype="f")
    w, y, graph = tm.BlockSparse(tm.Layout([[1]], 4), first), np.zeros((1, 4, 4), "f"), tm.Graph()
    graph.matmul(x, x, out=second[0])
    graph.matmul(graph.matmul(w, x), first[0], out=y[0])
    graph.matmul(w.T, x, out=(z := np.zeros((1, 4, 4), "f"))[0])
    w.values = second  # which the first step writes, and so the next must now wait for
    graph.run()
    assert_same(y[0], x @ x @ x @ first[0])
    assert dependencies(graph)[1] == [0]
    for values, error, cause in (z, ValueError, "overlap"), (z.astype("d"), TypeError, "float64"):
        w.values = values
        with pytest.raises(error, match=cause):
            graph.run()
    w.values = first
    graph.run()
    assert_same(z[0], first[0].T @ x)
