"""NumPy's functions under `accelerate`, against themselves without it."""

import contextlib
import warnings

import numpy as np
from exact import BFLOAT16, assert_same, assert_surroundings_untouched

import tilemul as tm
from fuzz import dense
from tilemul import _native
from tilemul._accelerate._products import NAMES

FUNCTIONS = [name for name in NAMES if hasattr(np, name)]
_UFUNCS = [name for name in FUNCTIONS if isinstance(getattr(np, name), np.ufunc)]


@contextlib.contextmanager
def at_any_size():
    """Accelerated, and with the engine on for calls that it would not win."""
    _native.ignore_sizes(True)
    try:
        with tm.accelerate() as handle:
            yield handle
    finally:
        _native.ignore_sizes(False)


def random_call(draw, name):
    """The operands' shapes, and a function of the operands and the options."""
    function = getattr(np, name)
    if name != "einsum":
        is_matmul = name == "matmul"
        shapes, more = (
            (dense.matmul_shapes(draw), ()) if is_matmul else dense.function_call(draw, name)
        )
        draw.note(arguments=more)
        if name == "dot" and draw.chance(0.3):
            return shapes, lambda a, b, **options: a.dot(b, **options)
        return shapes, lambda *operands, **options: function(*operands, *more, **options)
    terms, output, shapes = dense.labelled_shapes(draw, draw.choice([1, 2, 2, 2, 3, 4]))
    draw.note(terms=terms, output=output)
    if draw.chance(0.8):
        text = dense.spelled(terms, output)
        return shapes, lambda *operands, **options: function(text, *operands, **options)
    return shapes, lambda *operands, **options: function(
        *(x for pair in zip(operands, terms, strict=True) for x in pair), output, **options
    )


def _options(draw, name):
    choices = {}
    if name in (*_UFUNCS, "einsum"):
        choices["dtype"] = [None, *"fdDl", np.float64]
        choices["casting"] = ["no", "safe", "same_kind", "unsafe"]
        choices["order"] = "CFKA"
    options = {key: draw.choice(values) for key, values in choices.items() if draw.chance(0.12)}
    if name == "einsum" and draw.chance(0.4):
        options["optimize"] = draw.choice([True, True, False, "greedy", "optimal"])
    return options


def outcome(call, operands, options, **errors):
    with warnings.catch_warnings(record=True) as caught, np.errstate(**errors):
        warnings.simplefilter("always")
        try:
            result = call(*operands, **options)
        except (ValueError, TypeError, IndexError, FloatingPointError) as error:
            result = error
    return result, {str(warning.message) for warning in caught}


def against_numpy(draw):
    draw.budget = min(draw.budget, 200_000)  # NumPy's own loops are slow
    name = draw.choice([*FUNCTIONS, "matmul", "einsum", "einsum", "einsum"])
    shapes, call = random_call(draw, name)
    if draw.chance(0.04) and (shape := draw.choice(shapes)):
        shape[draw.randrange(len(shape))] = draw.choice([1, 2, 3])
    dtypes = draw.dtypes(len(shapes))
    if name == "einsum" or (BFLOAT16 in dtypes and draw.budget > 300):  # NumPy sums these in halves
        dtypes = [np.dtype("f") if x in (BFLOAT16, np.float16) else x for x in dtypes]
    operands = [draw.operand(*each) for each in zip(shapes, dtypes, strict=True)]
    # NumPy's vecmat ignores the strides of a complex result, and writes beside it.
    takes_any_result = name != "vecmat" or not any(x.kind == "c" for x in dtypes)
    options, our_options = _options(draw, name) if takes_any_result else {}, {}
    if name == "vecmat" and options.get("dtype") == "D":
        del options["dtype"]
    draw.note(function=name, operands=operands, options=options)
    expected, expected_warnings = outcome(call, operands, options)
    if takes_any_result and isinstance(expected, np.ndarray | np.generic) and draw.chance(0.3):
        dtype = draw.choice("efdl") if draw.chance(0.1) else expected.dtype
        ours = draw.empty(expected.shape, dtype)
        theirs = np.ndarray(ours.shape, ours.dtype, ours.base.copy(), *place_of(ours))
        expected, expected_warnings = outcome(call, operands, options | {"out": theirs})
        our_options["out"] = ours
        draw.note(out=ours)
    with at_any_size():
        result, our_warnings = outcome(call, operands, options | our_options)

    assert type(result) is type(expected), f"{result!r}, not {expected!r}"
    assert our_warnings <= expected_warnings
    if isinstance(expected, Exception):
        assert str(result) == str(expected)
        return
    if not hasattr(expected, "dtype"):  # types that promote to object
        assert result == expected
        return
    assert_same(result, expected, expected.dtype)
    if our_options and expected is theirs:
        assert result is ours
        assert_surroundings_untouched(ours)
    elif expected.size:
        assert layout_of(result) == layout_of(expected), f"{result.strides}, not {expected.strides}"


def layout_of(array):
    return [stride for stride, size in zip(array.strides, array.shape, strict=True) if size > 1]


def place_of(array):
    return array.ctypes.data - array.base.ctypes.data, array.strides
