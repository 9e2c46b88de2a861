"""Programs of row-wise steps, through the binding. tests/native checks the instructions."""

import numpy as np
import pytest

from tilemul import _native
from tilemul._ops._calls import Preplanned

ROWS = ("float32", (32,), 4)
NEGATE = [("load", 4, (0,), 0.0), ("negate", 4, (0,), 0.0), ("store", 4, (1, 0), 0.0)]


def run(program, *operands, alpha=1):
    return _native.CallCache(1 << 16).arrays(None, alpha, 0, Preplanned(program), *operands)


def test_steps_write_parts_of_a_result():
    x = np.arange(24, dtype=np.float32).reshape(3, 8)
    negate = _native.plan_rowwise((3,), [ROWS], [ROWS], NEGATE)
    steps = [
        _native.Step(negate, (0,), 1, offsets=(0, 16)),
        _native.Step(negate, (0,), 1, offsets=(16, 0), after=(0,)),
    ]
    assert steps[1].after == [0]
    program = _native.program(1, [], steps, results=[x])
    np.testing.assert_array_equal(run(program, x), -np.roll(x, 4, axis=1))
    with pytest.raises(ValueError, match="alpha"):
        run(program, x, alpha=2)
    with pytest.raises(ValueError, match="needs `results`"):
        _native.program(1, [], steps)
    with pytest.raises(ValueError, match="an entry for each"):
        _native.program(1, [], steps, results=[x, x])


def test_an_index_out_of_range_raises():
    table = np.arange(24, dtype=np.float32).reshape(3, 8)
    instructions = [("gather", 8, (0, 1), 3.0), ("store", 8, (0, 0), 0.0)]
    gather = _native.plan_rowwise((2,), [ROWS, ("int64", (8,), 0)], [ROWS], instructions)
    program = _native.program(2, [], [_native.Step(gather, (0, 1), 2)], results=[table[:2]])
    np.testing.assert_array_equal(run(program, table, np.array([2, 0])), table[[2, 0]])
    with pytest.raises(IndexError, match="index 3"):
        run(program, table, np.array([2, 3]))


@pytest.mark.parametrize(
    ("array", "first"),
    [
        (("float8", (32,), 4), NEGATE[0]),
        (("float32", (1 << 70,), 4), NEGATE[0]),
        (ROWS, ("fetch", 4, (0,), 0.0)),
        (ROWS, ("load", 65537, (0,), 0.0)),
    ],
)
def test_a_bad_list_is_refused(array, first):
    with pytest.raises(ValueError, match=r"type|integer|instruction"):
        _native.plan_rowwise((3,), [array], [ROWS], [first, *NEGATE[1:]])
