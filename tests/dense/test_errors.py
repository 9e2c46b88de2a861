"""Bad input: the exception that NumPy raises, a message that names the cause, and out untouched."""

import numpy as np
import pytest
from numpy import ones

import tilemul as tm

A, B = ones((3, 4)), ones((4, 5))
READ_ONLY = np.broadcast_to(ones((3, 5)), (3, 5))


def huge(*shape):
    return np.broadcast_to(np.float32(1), shape)


# Each is called with `numpy` and with `tilemul`.
AS_IN_NUMPY = {
    "axis 0 of operand 1 has size 3.*axis 1 of operand 0": lambda x: x.matmul(A, A),
    "axis 0 of operand 1 has size 4.*of size 1": lambda x: x.matmul(A[:, :1], B),
    "axis 0 of operand 1, of size 3": lambda x: x.matmul(ones((2, 3, 4)), ones((3, 4, 5))),
    "operand 1 is a scalar": lambda x: x.matmul(A, 2),
    "axis 1 of out has size 4": lambda x: x.matmul(A, B, ones((3, 4))),
    r"out has shape \(5,\)": lambda x: x.matmul(A, B, ones(5)),
    "out is read-only": lambda x: x.matmul(A, B, READ_ONLY),
    "out must be a NumPy array, not list": lambda x: x.matmul(A, B, out=[]),
    "one array, not 2": lambda x: x.matmul(A, B, out=(None, None)),
    "to out from float64 to int64": lambda x: x.matmul(A, B, ones((3, 5), int)),
    "casting must be one of": lambda x: x.matmul(A, B, casting="any"),
    "casting must be a string": lambda x: x.matmul(A, B, casting=[]),
    "order must be one of": lambda x: x.matmul(A, B, order="X"),
    "order must be a string": lambda x: x.matmul(A, B, order=1),
    "not understood": lambda x: x.matmul(A, B, dtype="real"),
    "inhomogeneous": lambda x: x.matmul([[1, 2], [3]], B),
    "dot: axis 0 of operand 1": lambda x: x.dot(A, A),
    "dot: out has type float32": lambda x: x.dot(A, B, ones((3, 5), "f")),
    "inner: axis 1 of operand 1": lambda x: x.inner(A, B),
    "vdot: the operands have 12 and 20 elements": lambda x: x.vdot(A, B),
    "outer: axis 1 of out has size 3": lambda x: x.outer(A, B, ones((12, 3))),
    "tensordot: axis 0 of operand 1": lambda x: x.tensordot(A, A, 1),
    "2 axes of operand 0 are summed with 1": lambda x: x.tensordot(A, A, ([0, 1], [0])),
    "named twice": lambda x: x.tensordot(A, A, ([0, 0], [0, 0])),
    "tensordot: operand 1: axis 2": lambda x: x.tensordot(A, A, (0, 2)),
    "a pair": lambda x: x.tensordot(A, A, (0, 0, 0)),
    "'j' has size 3 in operand 1.*4 in operand 0": lambda x: x.einsum("ij,jk", A, A),
    "'k' has size 3 in operand 2": lambda x: x.einsum("ij,jk,kl", A, B, A),
    "'i' takes a diagonal of operand 0": lambda x: x.einsum("ii->i", A),
    "'i' takes a diagonal of operand 1": lambda x: x.einsum("i,ii", A[:, 0], A[:, :1]),
    "'k' has size 4 in out": lambda x: x.einsum("ij,jk", A, B, out=ones((3, 4))),
    "out has 1 axes": lambda x: x.einsum("ij,jk", A, B, out=ones(3)),
    "'z' of the output is in no operand": lambda x: x.einsum("ij->z", A),
    "'i' is in the output more than once": lambda x: x.einsum("ij->ii", A),
    "invalid label '%'.*operand 1": lambda x: x.einsum("ij,j%", A, B),
    "invalid label '-'.*output": lambda x: x.einsum("ij->i->i", A),
    "operand 0 hold a '.'": lambda x: x.einsum("i..", A),
    "operand 1 has 2 axes": lambda x: x.einsum("ij,jkl", A, B),
    "name 2 operands, but 1": lambda x: x.einsum("ij,jk", A),
    "name 1 operands, but 0": lambda x: x.einsum("i"),
    "needs subscripts": lambda x: x.einsum(),
    r"'...\[-1\]' has size 5": lambda x: x.einsum("i...,j...", A, B),
    "label -1 of operand 0": lambda x: x.einsum(A, [0, -1]),
    "labels of operand 0 must be": lambda x: x.einsum(A, [0, 1.5]),
    "is not a bool, a name": lambda x: x.einsum("ij,jk", A, B, optimize=2.5),
}

OURS = {
    "non-zero beta needs out": (ValueError, {"beta": 1, "out": None}),
    "conj has 1 flags for 3": (ValueError, {"conj": [True]}),
    "one bool for each operand": (TypeError, {"conj": True}),
    "'best' names no strategy": (ValueError, {"optimize": "best"}),
    r"step \(0, 3\) of the path": (ValueError, {"optimize": [(0, 3), (0, 1)]}),
    "path leaves 2 operands": (RuntimeError, {"optimize": [(0, 1)]}),
    "list of tuples": (TypeError, {"optimize": [0, 1]}),
    "memory_limit cannot be -5": (ValueError, {"memory_limit": -5}),
    "memory_limit must be a number": (TypeError, {"memory_limit": "1 GB"}),
    "alpha=1j does not fit": (TypeError, {"alpha": 1j}),
    "alpha=2j does not fit": (TypeError, {"alpha": 2j, "memory_limit": 1}),
}


@pytest.mark.parametrize("cause", AS_IN_NUMPY)
def test_numpys_exception_with_the_cause(cause):
    with pytest.raises((ValueError, TypeError, IndexError)) as theirs:
        AS_IN_NUMPY[cause](np)
    kind = next(x for x in (IndexError, TypeError, ValueError) if isinstance(theirs.value, x))
    with pytest.raises(kind, match=cause):
        AS_IN_NUMPY[cause](tm)


@pytest.mark.parametrize(
    ("cause", "call"),
    [
        ("matvec: operand 0 has shape .4,., but needs two axes", lambda: tm.matvec(A[0], A[0])),
        ("matvec: axis 1 of operand 1 has size 5", lambda: tm.matvec(A, B)),
        ("vecmat: axis 0 of operand 1 has size 3", lambda: tm.vecmat(A[0], A)),
        ("vecdot: axis 0 of out has size 4", lambda: tm.vecdot(A, A, out=ones(4))),
    ],
)
def test_what_numpy_1_lacks_names_the_cause_too(cause, call):
    with pytest.raises(ValueError, match=cause):
        call()


@pytest.mark.parametrize("cause", OURS)
def test_bad_options_leave_out_untouched(cause):
    kind, options = OURS[cause]
    out = np.full((3, 4), 7.0)
    with pytest.raises(kind, match=cause):
        tm.einsum("ij,jk,lk", A, B, B, **{"out": out} | options)
    assert (out == 7).all()


@pytest.mark.parametrize(
    "call",
    [
        lambda: tm.matmul(huge(10**7, 1), huge(1, 10**7)),
        lambda: tm.matmul(huge(2**40, 1), huge(1, 2**40)),
        lambda: tm.matmul(np.empty((2**31, 0)), np.empty((0, 2**31))),
        lambda: tm.einsum("i,j,k->ijk", *[huge(10**5)] * 3),
        lambda: tm.einsum("i,j,i,j->", *[huge(10**7)] * 4, optimize=[(0, 1), (0, 2), (0, 1)]),
        lambda: tm.einsum("ij,jk->ik", huge(2**21, 2**21), huge(2**21, 2**21)),
    ],
)
def test_what_is_too_large_is_refused(call):
    with pytest.raises((MemoryError, ValueError), match=r"too large|allocate"):
        call()


def test_limits():
    with pytest.raises(ValueError, match="at most 10000 operands"):
        tm.einsum("," * 10_000, *[1.0] * 10_001)
    with pytest.raises(ValueError, match="longer than 1000000 characters"):
        tm.einsum(" " * 1_000_001, 1.0)
    vectors = [x for label in range(65) for x in (ones(1), [label])]
    with pytest.raises(ValueError, match="65 axes"):
        tm.einsum(*vectors)
    with pytest.raises(ValueError, match="too large"):
        wide = [x for label in range(70) for x in (ones(2), [label])]
        tm.einsum(*wide, *wide, [], optimize=[(0, 1)] + [(0, i) for i in range(138, 0, -1)])


def test_the_highest_rank():
    rank = 64 if np.lib.NumpyVersion(np.__version__) >= "2.0.0" else 32
    x = np.arange(4.0).reshape([1] * (rank - 2) + [2, 2])
    assert tm.matmul(x, x).ravel().tolist() == [2, 3, 6, 11]
    assert tm.einsum(x, range(rank), x, range(rank, 2 * rank), []) == 36
    with pytest.raises(ValueError, match=r"at most|dimensions"):
        tm.tensordot(x, x, 0)


@pytest.mark.slow
def test_the_most_operands():
    arguments = [x for i in range(10_000) for x in (np.array([[1.0, 1], [0, 1]]), [i, i + 1])]
    assert tm.einsum(*arguments).tolist() == [[1, 10_000], [0, 1]]
