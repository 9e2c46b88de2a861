import numpy as np
import pytest

from tilemul import BlockSparse, layouts

SEEDED = [
    (layouts.random, (0.2,)),
    (layouts.barabasi_albert, (2,)),
    (layouts.watts_strogatz, (4, 0.3)),
]
FIXED = [(layouts.banded, (1,)), (layouts.block_diagonal, (3,))]


@pytest.mark.parametrize(("generate", "arguments"), SEEDED + FIXED)
@pytest.mark.parametrize("shape", [(160, 80), (61, 150), (300, 21)])
def test_shapes_and_seeds(generate, arguments, shape):
    first, again, other = (generate(shape, *arguments, block=(8, 4), seed=s) for s in (1, 1, 2))
    assert (first.shape, first.block) == (shape, (8, 4))
    assert first == again
    assert (first == other) == ((generate, arguments) in FIXED)
    assert np.array_equal([first.rows, first.cols], first.mask.nonzero())


@pytest.mark.parametrize("density", [0, 0.1, 0.5, 1])
def test_random_meets_the_density(density):
    assert layouts.random((640, 320), density, seed=0).density == density


def test_random_builds_no_mask():
    assert layouts.random((2**27, 2**27), 2**-44, block=1, seed=0).nblocks == 1024


@pytest.mark.parametrize("grid", [(7, 7), (3, 9), (9, 3)])
@pytest.mark.parametrize("width", [0, 2, 10**30])
def test_banded(grid, width):
    rows, cols = np.indices(grid)
    expected = abs(rows - cols) <= min(width, 100)
    assert np.array_equal(layouts.banded(grid, width, block=1).mask, expected)


def test_block_diagonal():
    expected = np.kron(np.eye(3), np.ones((2, 4)))
    assert np.array_equal(layouts.block_diagonal((6, 12), 3, block=1).mask, expected)
    uneven = layouts.block_diagonal((8, 8), 3, block=1).mask
    assert np.array_equal(uneven, uneven.T)
    assert uneven.sum(axis=1).tolist() == [3, 3, 3, 3, 3, 3, 2, 2]


def test_barabasi_albert_has_hubs():
    mask = layouts.barabasi_albert((500, 500), 3, block=1, seed=0).mask
    assert np.array_equal(mask, mask.T) and mask.diagonal().all()
    assert (np.tril(mask, -1).sum(axis=1)[4:] == 3).all()
    # Attachment without preference gives a largest degree near 3 * (1 + ln(500 / 3)) = 18.
    assert mask.sum(axis=1).max() > 40


@pytest.mark.parametrize("p", [0, 0.25, 1])
def test_watts_strogatz_rewires_a_ring(p):
    mask = layouts.watts_strogatz((200, 200), 6, p, block=1, seed=0).mask
    rows, cols = np.indices(mask.shape)
    ring = np.minimum((rows - cols) % 200, (cols - rows) % 200) <= 3
    assert np.array_equal(mask, mask.T) and mask.diagonal().all()
    assert mask.sum() == ring.sum()
    assert (mask & ~ring).sum() / (200 * 6) == pytest.approx(p, rel=0.2)


@pytest.mark.parametrize("nodes", [1, 2, 3, 4, 5])
def test_watts_strogatz_on_a_full_graph(nodes):
    assert layouts.watts_strogatz((nodes, nodes), nodes, 1, block=1, seed=0).density == 1


@pytest.mark.parametrize(
    ("generate", "arguments", "cause"),
    [
        (layouts.random, (1.5,), "density"),
        (layouts.random, (float("nan"),), "density"),
        (layouts.banded, (-1,), "width"),
        (layouts.block_diagonal, (0,), "groups"),
        (layouts.block_diagonal, (5,), "groups can be at most 4"),
        (layouts.barabasi_albert, (4,), "m can be at most 3"),
        (layouts.watts_strogatz, (6, 0.1), "k can be at most 4"),
        (layouts.watts_strogatz, (2, -0.1), "p must"),
    ],
)
def test_bad_arguments(generate, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        generate((128, 128), *arguments)


def test_empty_rows_cost_nothing():
    assert layouts.banded((2**28, 2), 1, block=1).rows.tolist() == [0, 0, 1, 1, 2]
    assert BlockSparse.from_dense(np.empty((2**28, 0)), 1).layout.nblocks == 0
