"""Convolutions on arrays: every plan against the definition, and the filters against NumPy's and
SciPy's own."""

import math
import warnings

import numpy as np
from exact import (
    BFLOAT16,
    FLOATS,
    assert_same,
    assert_surroundings_untouched,
    bits,
    promoted,
    wide,
)
from scipy import ndimage, signal

import tilemul as tm
from fuzz.accelerated import at_any_size
from fuzz.scipy_products import contents
from tilemul import _native
from tilemul._ops._calls import CACHE, Preplanned

_PAD_MODES = {"nearest": "edge", "wrap": "wrap", "reflect": "symmetric", "mirror": "reflect"}


class Layer:
    """Random shapes and options, with about as many terms as the budget."""

    def __init__(self, draw):
        rank = draw.choice([1, 2, 2, 2, 3])
        self.taps = [draw.choice([1, 2, 3, 3, 3, 5, 7][: 7 - rank]) for _ in range(rank)]
        if rank == 1 and draw.chance(0.3):
            self.taps = [draw.randint(8, 700 if draw.budget > 100_000 else 40)]
        budget, draw.budget = draw.budget, max(draw.budget // math.prod(self.taps), 30)
        sizes = [max(size, 1) for size in draw.sizes(3 + rank)]
        draw.budget = budget
        images, self.inputs, self.outputs, *sizes = sizes
        self.images, self.groups = min(images, 9), 1
        if draw.chance(0.4):
            self.groups = min(self.inputs * self.outputs, 100)
            self.inputs, self.outputs = draw.choice([(1, 1), (1, 1), (1, 2), (3, 1), (4, 4)])
        self.stride = [draw.choice([1, 1, 1, 2, 2, 3]) for _ in sizes]
        self.dilation = [draw.choice([1, 1, 1, 1, 2, 3]) for _ in sizes]
        spans = [(k - 1) * gap + 1 for k, gap in zip(self.taps, self.dilation, strict=True)]
        self.padding = [draw.choice([0, n // 2, n // 2, draw.randint(0, n + 1)]) for n in spans]
        rooms = zip(sizes, spans, self.padding, strict=True)
        self.sizes = [max(n, span - 2 * padding) for n, span, padding in rooms]
        axes = zip(self.sizes, self.padding, spans, self.stride, strict=True)
        results = [(n + 2 * padding - span) // step + 1 for n, padding, span, step in axes]
        self.x = self.images, self.groups * self.inputs, *self.sizes
        self.w = self.groups * self.outputs, self.inputs, *self.taps
        self.y = self.images, self.groups * self.outputs, *results
        self.options = self.stride, self.padding, self.dilation, self.groups
        draw.note(options=self.options)

    def by_definition(self, x, w, y, border, fill):
        """The output, and for the gradient y those of x and w."""
        pads = [(0, 0)] * 2 + [(n, n) for n in self.padding]
        mode = {"mode": _PAD_MODES[border]} if border in _PAD_MODES else {"constant_values": fill}
        x, y = (
            a.reshape(len(a), self.groups, -1, *a.shape[2:]) for a in (np.pad(x, pads, **mode), y)
        )
        w = w.reshape(self.groups, -1, *w.shape[1:])
        kind = np.result_type(x, w, y)
        of_x, of_w, of_y = (np.zeros(a.shape, kind) for a in (x, w, y))
        for tap in np.ndindex(*self.taps):
            axes = zip(tap, self.dilation, self.y[2:], self.stride, strict=True)
            seen = ..., *[slice(t * gap, t * gap + (n - 1) * s + 1, s) for t, gap, n, s in axes]
            window, weights = x[seen].reshape(*x.shape[:3], -1), w[(..., *tap)]
            flat = y.reshape(*y.shape[:3], -1)
            of_y += (weights @ window).reshape(y.shape)
            of_x[seen] += (weights.swapaxes(1, 2) @ flat).reshape(x[seen].shape)
            of_w[(..., *tap)] = (flat @ window.swapaxes(2, 3)).sum(0)
        inside = [slice(n, n + size) for n, size in zip(self.padding, self.sizes, strict=True)]
        return of_y.reshape(self.y), of_x[(..., *inside)].reshape(self.x), of_w.reshape(self.w)


def _array(draw, shape, dtype, may_repeat):
    """Mostly in one of PyTorch's two formats."""
    values = draw.values(shape, dtype)
    while draw.chance(0.5):
        if (array := draw.placed(values, may_repeat)).dtype.isnative:
            return array
    return np.moveaxis(np.moveaxis(values, 1, -1).copy(), -1, 1) if draw.chance(0.3) else values


def any_plan(draw):
    layer, kind = Layer(draw), draw.choice([0, 0, 1, 2])  # the output, or a gradient
    dtype = np.dtype(draw.choice([*"ffffddeFDil", BFLOAT16]))
    out_index = (2, 0, 1)[kind]
    arrays = [
        _array(draw, shape, dtype, i != out_index)
        for i, shape in enumerate((layer.x, layer.w, layer.y))
    ]
    border = draw.choice(["constant"] * 4 + [*_PAD_MODES] * (kind == 0))
    fill = draw.choice([0, 0, 2]) if kind == 0 and dtype in FLOATS else 0
    flips, candidate = kind == 0 and draw.chance(0.2), draw.choice([0, draw.randrange(100)])
    x, w, y = map(wide, arrays)
    w = np.flip(w, range(2, w.ndim)) if flips else w
    expected = layer.by_definition(x, w, y, border, fill)[kind]
    options = {"result": [*_native.ConvolutionResult][kind], "candidate": candidate}
    options |= {"border": _native.Border[border], "fill": fill, "flips": flips}
    call = _native.plan_convolution(*arrays, dtype, *layer.options, **options)
    draw.note(arrays=arrays, plan=call.describe(), **options)
    out, operands = arrays[out_index], [arrays[i] for i in ((0, 1), (2, 1), (0, 2))[kind]]
    out[...] = 77
    assert_same(CACHE.arrays(out, 1, 0, Preplanned(call), *operands), expected)
    if out.base is not None and out.base.dtype == np.uint8:
        assert_surroundings_untouched(out)


def same_bits(draw):
    """On any number of threads."""
    layer, kind = Layer(draw), draw.randrange(3)
    rng = np.random.default_rng(draw.getrandbits(32))
    arrays = [rng.standard_normal(shape, "f") for shape in (layer.x, layer.w, layer.y)]
    operands = [arrays[i] for i in ((0, 1), (2, 1), (0, 2))[kind]]
    options = {"result": [*_native.ConvolutionResult][kind], "candidate": draw.randrange(6)}
    results = set()
    for threads in 1, 2, 7:
        tm.set_num_threads(threads)
        call = _native.plan_convolution(*arrays, np.dtype("f"), *layer.options, **options)
        draw.note(**{f"on {threads}": call.describe()})
        results.add(bits(CACHE.arrays(None, 1, 0, Preplanned(call), *operands)))
    assert len(results) == 1


def _signals(draw, rank, dtypes):
    """Either may be the larger. Now and then they hold a NaN or an infinity."""
    sizes = [max(size, 1) for size in draw.sizes(2 * rank)]
    pairs = [sorted(sizes[2 * i : 2 * i + 2], reverse=draw.chance(0.9)) for i in range(rank)]
    arrays = []
    for shape, dtype in zip(zip(*pairs, strict=True), dtypes, strict=True):
        values = draw.values(shape, dtype)
        if values.dtype.kind == "f" and draw.chance(0.1):
            values.flat[draw.randrange(values.size)] = draw.choice([np.nan, np.inf, -np.inf])
        arrays.append(draw.placed(values, may_repeat=True) if draw.chance(0.3) else values)
    draw.note(arrays=arrays)
    return arrays


def _outcome(call):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return contents(call())
    except (ValueError, TypeError, RuntimeError) as error:
        return type(error)


def functions(draw):
    draw.budget = min(draw.budget, 200_000)
    rank, name = draw.choice([1, 1, 2, 2, 3, 4]), draw.choice(["convolve", "correlate"])
    a, v = _signals(draw, rank, draw.dtypes(2))
    mode = draw.choice(["full", "same", "valid"])
    draw.note(name=name, mode=mode)
    x, w = wide(a), wide(v)
    if rank > 1 and not (np.isfinite(x).all() and np.isfinite(w).all()):
        return  # SciPy multiplies its padding by them
    theirs = getattr(np if rank == 1 else signal, name)
    try:
        with np.errstate(all="ignore"):
            expected = theirs(x, w, mode, **({"method": "direct"} if rank > 1 else {}))
    except ValueError:
        assert _outcome(lambda: getattr(tm, name)(a, v, mode)) is ValueError
        return
    result, is_number = getattr(tm, name)(a, v, mode), np.isfinite(expected)
    assert (np.isfinite(wide(result)) == is_number).all() or result.dtype == np.float16
    assert_same(
        result[is_number], expected[is_number], promoted(a.dtype, v.dtype).newbyteorder("=")
    )
    if result.dtype.kind == "f":
        np.testing.assert_array_equal(result[~is_number], expected[~is_number])


def _image_filter(draw, x, w):
    x = x if any(x.strides) else x.copy()  # SciPy's own result is wrong if all strides are 0
    mode = draw.choice([*_PAD_MODES, "constant", "constant", "grid-wrap", "grid-constant"])
    options = {"mode": mode, "cval": draw.choice([0, 0, 2.5, np.nan])}
    name, output = (
        draw.choice(["correlate", "convolve"]),
        draw.choice([None, None, "f", "d", "own"]),
    )
    if draw.chance(0.5):
        axis = draw.randrange(x.ndim)
        w = np.moveaxis(w, axis, -1)[(0,) * (x.ndim - 1)]
        if draw.chance(0.4):
            w = np.concatenate(
                [w, w[:1], draw.choice([1, -1]) * w[::-1].astype(np.promote_types(w.dtype, "h"))]
            )
        name, options["axis"] = f"{name}1d", axis
    origins = [draw.choice([0, draw.randint(-(n // 2), (n - 1) // 2)]) for n in w.shape]
    options["origin"] = origins[0] if "axis" in options else origins
    if any(np.greater(w.shape, x.shape)) and "axis" not in options:
        options["mode"] = "nearest"  # SciPy's other borders then read beyond the array
    draw.note(name=name, output=output, **options)

    def call():
        image = x.copy() if output == "own" else x
        return getattr(ndimage, name)(
            image, w, output=image if output == "own" else output, **options
        )

    return call


def stand_ins(draw):
    draw.budget = min(draw.budget, 200_000)
    library = draw.choice(["numpy", "signal", "2d", "image", "image"])
    rank = {"numpy": 1, "2d": 2}.get(library) or draw.randint(1, 3)
    first = draw.choice([*"ddddfffFDlibB?e"])
    x, w = _signals(draw, rank, [first, draw.choice([first, first, "d", "l", "f", "D"])])
    name, mode = draw.choice(["convolve", "correlate"]), draw.choice(["full", "same", "valid"])
    border = draw.choice(["fill", "fill", "wrap", "symm"]), draw.choice([0, 0, 3, 0.5, np.nan])
    draw.note(library=library, name=name, mode=mode, border=border)
    call = {
        "numpy": lambda: getattr(np, name)(x, w, mode),
        "signal": lambda: getattr(signal, name)(x, w, mode, method="direct"),
        "2d": lambda: getattr(signal, f"{name}2d")(x, w, mode, *border),
    }.get(library) or _image_filter(draw, x, w)
    expected = _outcome(call)
    with at_any_size():
        assert _outcome(call) == expected
