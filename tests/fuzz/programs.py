"""One random sequence of NumPy's calls and of writes, with and without `accelerate`."""

import numpy as np

import tilemul as tm
from fuzz import accelerated

_TYPES = "ffddFDil"
_ERRORS = [{}, {}, {"all": "ignore"}, {"over": "raise"}, {"under": "warn"}, {"all": "raise"}]
_MOST_TERMS = 1 << 23  # past every threshold; NumPy's own loops get an eighth


class Tagged(np.ndarray):
    pass


def _twin(array):
    return np.ndarray(array.shape, array.dtype, array.base.copy(), *accelerated.place_of(array))


def _write(draw, count):
    """A function that changes the operands in place, to values whose sums are exact."""
    index, place = draw.randrange(count), draw.random()
    kind = draw.choice(["scale", "scale", "opposite scales", "special", "zero"])
    share = draw.choice([-0.8, -0.6, -0.3, 0.3, 0.6, 0.8])  # of the type's range of exponents
    special = draw.choice([np.inf, -np.inf, np.nan])

    def rescale(x, share):
        x[...] = np.sign(x.real) * 2.0 ** int(share * np.finfo(x.dtype).maxexp)

    def write(operands):
        x = operands[index]
        if kind == "zero" or x.dtype.kind == "i":
            x[(slice(1),) * min(x.ndim, 1)] = 0
        elif kind == "special" and x.size:
            x[np.unravel_index(int(place * x.size), x.shape)] = special
        elif kind == "scale":
            rescale(x, share)
        else:
            for other in operands:
                rescale(other, share if other is x else -0.8 * share)

    draw.notes["steps"].append((kind, index, share, special))
    return write


def _compare(ours, theirs, operands):
    (result, warned), (expected, expected_warnings) = ours, theirs
    # A BLAS also raises flags for lanes that it throws away, and loses those of its other threads.
    is_doubtful = not all(np.isfinite(x).all() for x in operands)
    if is_doubtful and isinstance(expected, FloatingPointError):
        return
    assert type(result) is type(expected), f"{result!r}, not {expected!r}"
    assert warned <= expected_warnings if is_doubtful else warned == expected_warnings
    if isinstance(expected, Exception):
        assert str(result) == str(expected)
        return
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    assert not result.size or accelerated.layout_of(result) == accelerated.layout_of(expected)
    result, expected = np.asarray(result), np.asarray(expected)
    if result.dtype.kind == "i":
        np.testing.assert_array_equal(result, expected)
        return
    if result.dtype.kind == "c":  # which of its parts are NaN depends on the BLAS
        result, expected = (np.where(np.isfinite(x), x, np.nan) for x in (result, expected))
    parts = abs(expected.real), abs(expected.imag)
    largest = max(float(x[np.isfinite(x)].max(initial=0)) for x in parts)
    slack = 1e-4 * largest + float(np.finfo(expected.dtype).tiny)
    np.testing.assert_allclose(result, expected, 0, slack)


def against_plain_numpy(draw):
    name = draw.choice([*accelerated.FUNCTIONS, "matmul", "einsum", "einsum", "einsum"])
    dtype = np.dtype(draw.choice(_TYPES))
    has_blas = name != "einsum" and dtype.kind != "i"
    draw.budget = min(draw.budget * 4, _MOST_TERMS if has_blas else _MOST_TERMS // 8)
    shapes, call = accelerated.random_call(draw, name)
    dtypes = [draw.choice("fdD") if draw.chance(0.1) else dtype for _ in shapes]
    if dtype.kind == "i":
        dtypes = [dtype] * len(shapes)
    theirs = [draw.operand(*each) for each in zip(shapes, dtypes, strict=True)]
    ours = list(map(_twin, theirs))
    if draw.chance(0.03):
        theirs[0], ours[0] = theirs[0].view(Tagged), ours[0].view(Tagged)
    options = {"optimize": True} if name == "einsum" and draw.chance(0.4) else {}
    # NumPy has shortcuts for a single number and along a path, which treat NaN in their own ways.
    may_force = not options and min(x.size for x in theirs) > 1
    forces = may_force and (draw.budget < 10_000 or draw.chance(0.3))
    draw.note(function=name, operands=theirs, options=options, forces=forces, steps=[])
    for step in range(3):
        if step:
            write = _write(draw, len(shapes))
            with np.errstate(all="ignore"):
                write(theirs), write(ours)
        errors = draw.choice(_ERRORS)
        draw.notes["steps"].append(errors)
        expected = accelerated.outcome(call, theirs, options, **errors)
        with accelerated.at_any_size() if forces else tm.accelerate():
            found = accelerated.outcome(call, ours, options, **errors)
        with np.errstate(all="ignore"):
            _compare(found, expected, theirs)
