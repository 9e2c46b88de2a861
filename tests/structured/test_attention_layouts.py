import numpy as np
import pytest

from tilemul import layouts

ROWS, COLUMNS = np.indices((12, 12))
NEAR, GLOBAL = abs(ROWS - COLUMNS) <= 1, (ROWS < 2) | (COLUMNS < 2)


def test_local_global():
    assert np.array_equal(layouts.local_global(90, 1, 2, block=8).mask, NEAR | GLOBAL)
    assert layouts.local_global(90, 1, 0, block=8) == layouts.banded(90, 1, block=8)
    assert layouts.local_global(90, 10**30, 10**30, block=8).density == 1


def test_strided():
    expected = NEAR | ((ROWS - COLUMNS) % 5 == 0)
    assert np.array_equal(layouts.strided(90, 1, 5, block=8).mask, expected)
    assert layouts.strided(90, 1, 10**30, block=8) == layouts.banded(90, 1, block=8)


def test_bigbird():
    first, again, other = (layouts.bigbird(90, 1, 2, 3, block=8, seed=seed) for seed in (0, 0, 1))
    assert first == again != other
    assert first.mask[NEAR | GLOBAL].all()
    assert (first.mask & ~(NEAR | GLOBAL)).sum(1).tolist() == [0, 0] + [3] * 10
    assert layouts.bigbird(90, 1, 2, 50, block=8).density == 1


@pytest.mark.parametrize("shape", [(1, 100), (37, 100), (100, 37), (0, 9), (9, 0)])
@pytest.mark.parametrize("block", [8, (4, 16), (16, 3)])
def test_each_query_sees_its_own_position(shape, block):
    queries = np.arange(max(shape[0] - shape[1], 0), shape[0])
    for layout in (
        layouts.local_global(shape, 0, 0, block=block),
        layouts.strided(shape, 0, 3, block=block),
        layouts.bigbird(shape, 0, 0, 1, block=block, seed=0),
    ):
        keys = queries + shape[1] - shape[0]
        assert layout.shape == shape
        assert layout.mask[queries // layout.block[0], keys // layout.block[1]].all()


def test_the_last_queries_get_the_last_rows_of_the_square_pattern():
    for generate in layouts.local_global, layouts.strided:
        square, part = (generate((queries, 96), 1, 3, block=8) for queries in (96, 24))
        assert np.array_equal(part.mask, square.mask[-3:])


def test_no_mask_is_built():
    assert layouts.local_global(2**18, 0, 1, block=1).nblocks == 3 * 2**18 - 2


def test_bad_counts():
    with pytest.raises(ValueError, match="stride must be at least 1"):
        layouts.strided(64, 1, 0)
    with pytest.raises(TypeError, match="random_blocks must be an integer"):
        layouts.bigbird(64, 1, 1, 0.5)
