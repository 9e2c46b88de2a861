"""Arrays whose products are exact, in awkward places in memory, and a reference for them."""

import math
import mmap
import random

import ml_dtypes
import numpy as np
from systems import forbid_page

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = [*map(np.dtype, "fdFDe"), BFLOAT16]
INTEGERS = [np.dtype(f"{kind}{size}") for size in (1, 2, 4, 8) for kind in "iu"]
DTYPES = FLOATS + INTEGERS

_POISON = 0xFF  # NaN in every floating-point type
_STOCK = 1 << 20
_SMALL = np.random.default_rng(0).integers(-2, 3, 2 * _STOCK, np.int8)
_BYTES = np.random.default_rng(1).integers(0, 256, 2 * _STOCK, np.uint8)


def guarded_bytes(count, at_end):
    """Bytes that begin, or end, at a page that cannot be touched."""
    page = mmap.PAGESIZE
    inner = -(-count // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    for offset in (0, page + inner):
        forbid_page(memory.ctypes.data + offset)
    start = page + inner - count if at_end else page
    return memory[start : start + count]


def guarded_copy(array, at_end, order="C"):
    copy = np.ndarray(array.shape, array.dtype, guarded_bytes(array.nbytes, at_end), order=order)
    copy[...] = array
    return copy


def small_integers(*shapes, dtype=np.float64):
    """An array of each shape. Their products are exact."""
    draw = Draw(len(shapes))
    return [draw.values(shape, dtype) for shape in shapes]


def shaped(shape, dtype):
    """A C-order array with no memory behind it, to plan for."""
    first = np.empty(1, dtype)
    strides = [first.itemsize * math.prod(shape[i + 1 :]) for i in range(len(shape))]
    return np.lib.stride_tricks.as_strided(first, shape, strides)


def wide(array):
    array = np.asarray(array)
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def rounded(values, dtype):
    """As a cast in C: integers wrap, and floats round once."""
    values, dtype = np.asarray(values), np.dtype(dtype)
    if dtype.kind not in "cbO":
        values = values.real
    if dtype.kind in "iu" and values.dtype.kind == "f":
        values = values.astype(np.int64)
    with np.errstate(over="ignore"):
        return values.astype(dtype)


def promoted(*dtypes):
    """NumPy's result type; bfloat16 counts as float32 beside any other type."""
    if all(dtype == BFLOAT16 for dtype in dtypes):
        return BFLOAT16
    return np.result_type(*(np.float32 if dtype == BFLOAT16 else dtype for dtype in dtypes))


def assert_same(actual, expected, dtype=None):
    """`actual` is `expected`, rounded to its type."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape, f"shape {actual.shape}, not {expected.shape}"
    assert dtype is None or actual.dtype == dtype, f"type {actual.dtype}, not {dtype}"
    expected = rounded(expected, actual.dtype)
    wrong = actual != expected
    if wrong.any():
        first = tuple(np.argwhere(wrong)[0].tolist())
        raise AssertionError(
            f"{wrong.sum()} of {wrong.size} differ; at {first}: {actual[first]}, "
            f"not {expected[first]}"
        )


def bits(array):
    array = np.asarray(array)
    return array.dtype, array.shape, array.tobytes()


def reference_einsum(terms, output, operands):
    """NumPy's einsum, in the operands' own type. Terms are lists of integers."""
    sizes = {}
    for term, operand in zip(terms, operands, strict=True):
        sizes.update((x, n) for x, n in zip(term, operand.shape, strict=True) if n != 1)
    arguments = [x for pair in zip(operands, terms, strict=True) for x in pair]
    return np.einsum(*arguments, output, optimize=math.prod(sizes.values()) > 30_000)


class Draw(random.Random):
    """The choices of one case. `budget` is roughly the most terms that a product may have."""

    def __new__(cls, *_, **__):
        return super().__new__(cls)

    def __init__(self, seed, budget=300, guarded=False):
        super().__init__(seed)
        self.budget, self.guarded = budget, guarded
        self.notes = {}

    def chance(self, probability):
        return self.random() < probability

    def shuffled(self, items):
        items = list(items)
        self.shuffle(items)
        return items

    def sizes(self, count):
        """Often lopsided, often next to a power of two, and now and then 0 or 1."""
        weights = [self.random() ** 2 + 0.02 for _ in range(count)]
        total = math.log(self.budget) * self.uniform(0.7, 1) / sum(weights or [1])
        sizes = [min(round(math.exp(total * weight) + 0.4), 200_000) for weight in weights]
        for i, size in enumerate(sizes):
            if size > 6 and self.chance(0.3):
                sizes[i] = 2 ** int(math.log2(size)) + self.choice([-1, 0, 0, 1])
            elif self.budget < 10_000 and self.chance(0.06):
                sizes[i] = self.choice([0, 1, 1, 1])
        return sizes

    def _stock(self, source, count):
        start = self.randrange(_STOCK)
        return (
            source[start : start + count] if count <= _STOCK else np.resize(source[start:], count)
        )

    def values(self, shape, dtype, full_range=False):
        """Small integers; with `full_range`, any value of an integer type."""
        dtype, count = np.dtype(dtype), math.prod(shape)
        if full_range and dtype.kind in "iu":
            return self._stock(_BYTES, count * dtype.itemsize).copy().view(dtype).reshape(shape)
        values = self._stock(_SMALL, count)
        if dtype.kind == "c":
            values = values + np.complex64(1j) * self._stock(_SMALL, count)
        return (abs(values) if dtype.kind == "u" else values).astype(dtype).reshape(shape)

    def _strides(self, shape, itemsize, may_repeat):
        order, style = list(range(len(shape))), self.random()
        if style > 0.5:
            self.shuffle(order)
        elif style > 0.1:
            order.reverse()
        strides, size, gaps = [0] * len(shape), itemsize, 0
        for axis in order:
            twist = self.random() if style > 0.7 or 0.4 < style < 0.5 else 1
            if twist < 0.25 and gaps < 2:
                size = self.choice([2 * size, size + itemsize, size + 1])
                gaps += 1
            strides[axis] = -size if 0.2 < twist < 0.4 else size
            if may_repeat and 0.4 < twist < 0.47:  # a broadcast
                strides[axis] = 0
            elif may_repeat and 0.47 < twist < 0.5:  # a sliding window
                gaps = 2
            else:
                size *= max(shape[axis], 1)
        return strides

    def empty(self, shape, dtype, may_repeat=False):
        """An array at random strides. It, and all around it in its `base`, is poison."""
        dtype = np.dtype(dtype)
        if self.chance(0.03) and dtype != BFLOAT16:
            dtype = dtype.newbyteorder()
        strides = self._strides(shape, dtype.itemsize, may_repeat)
        reaches = [stride * max(n - 1, 0) for stride, n in zip(strides, shape, strict=True)]
        offset, count = -sum(x for x in reaches if x < 0), sum(map(abs, reaches)) + dtype.itemsize
        if self.guarded:
            memory = guarded_bytes(count, self.chance(0.5))
        else:
            offset += (margin := self.choice([64, 64, 80, 65]))
            memory = np.empty(count + 2 * margin, np.uint8)
        memory.fill(_POISON)
        # Through a memoryview, or NumPy would make the whole mapping the base.
        return np.ndarray(shape, dtype, np.asarray(memory.data), offset, strides)

    def placed(self, values, may_repeat=False):
        array = self.empty(values.shape, values.dtype, may_repeat)
        array[...] = values
        return array

    def operand(self, shape, dtype, full_range=False):
        return self.placed(self.values(shape, dtype, full_range), may_repeat=True)

    def target(self, shape, dtype, beta):
        """An `out`, full of poison unless `beta` reads it."""
        return self.placed(self.values(shape, dtype)) if beta else self.empty(shape, dtype)

    def factors(self, dtype):
        """An alpha and a beta that keep a product of this type exact."""
        choices = [1, 1, 2, 3] + [-1] * (dtype.kind != "u") + [0.5] * (dtype.kind not in "iu")
        choices += [1j, 1 - 2j] * (dtype.kind == "c")
        return self.choice([*choices, 1, 1, 1, 0]), self.choice([*choices, 0, 0, 0, 0])

    def dtypes(self, count):
        first = self.choice(FLOATS if self.chance(0.75) else INTEGERS)
        is_mixed = self.chance(0.25)
        return [first] + [self.choice(DTYPES) if is_mixed else first for _ in range(count - 1)]

    def note(self, **facts):
        self.notes.update(facts)

    def story(self):
        """What has been noted, for the report on a failure."""

        def told(fact):
            if isinstance(fact, np.ndarray):
                return f"<{fact.dtype} {fact.shape} strides {fact.strides}>"
            if isinstance(fact, list):
                return f"[{', '.join(map(told, fact))}]"
            if isinstance(fact, dict):
                return ", ".join(f"{name}={told(value)}" for name, value in fact.items())
            return repr(fact)

        return "\n".join(f"  {name}: {told(fact)}" for name, fact in self.notes.items())


def assert_surroundings_untouched(out):
    """For an array from `Draw.empty`; it is poison again afterwards."""
    out.view(f"V{out.itemsize}")[...] = np.void(bytes([_POISON]) * out.itemsize)
    assert out.base.min() == _POISON, "memory beside out was written"
