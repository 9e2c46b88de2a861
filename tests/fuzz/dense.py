"""Dense products against NumPy in a wider type."""

import math
import string

import numpy as np
from exact import (
    DTYPES,
    assert_same,
    assert_surroundings_untouched,
    promoted,
    reference_einsum,
    rounded,
    wide,
)

import tilemul as tm

_MAX_ELEMENTS = 1 << 20  # of one array, or a large budget would go on filling memory


def labelled_shapes(draw, count):
    """The labels of `count` operands and of the output, and the operands' shapes."""
    labels = draw.choice([1, 2, 3, 3, 3, 4, 4, 5, 6, 8, 12]) + count // 3
    terms, output = [[] for _ in range(count)], []
    for label in range(labels):
        owners = draw.sample(terms, min(count, draw.choice([1, 1, 2, 2, 2, 3])))
        for term in owners:
            term += [label] * (2 if draw.chance(0.04) else 1)
        if draw.chance(0.85 if len(owners) == 1 and count > 1 else 0.35):
            output.append(label)
    terms, output = [draw.shuffled(term) for term in terms], draw.shuffled(output)
    sizes = draw.sizes(labels)
    for term in (*terms, output):
        while math.prod(max(sizes[label], 1) for label in term) > _MAX_ELEMENTS:
            largest = max(term, key=sizes.__getitem__)
            sizes[largest] = sizes[largest] // 2 + 1 if sizes[largest] > 2 else 1
    shapes = []
    for term in terms:
        broadcast = draw.choice(term) if term and draw.chance(0.08) else None
        shapes.append([1 if label == broadcast else sizes[label] for label in term])
    return terms, output, shapes


def spelled(terms, output):
    *inputs, result = ("".join(string.ascii_letters[x] for x in term) for term in (*terms, output))
    return f"{','.join(inputs)}->{result}"


class Typed:
    """Operands, options and `out` for one product, and the check of its result."""

    def __init__(self, draw, shapes, dtypes=None, out_widens=False, plain=False, scales=True):
        self.draw, self.options = draw, {}
        dtypes = dtypes or draw.dtypes(len(shapes))
        self.has_out = not plain and draw.chance(0.5)
        self.dtype = self.out_dtype = promoted(*dtypes)
        if not plain and draw.chance(0.1):
            self.dtype = self.out_dtype = self._other_type(self.dtype)
            self.options.update(dtype=self.dtype, casting="unsafe")
        if self.has_out and draw.chance(0.25):
            self.out_dtype = self._other_type(self.dtype)
            self.options.update(casting="unsafe")
            if out_widens and "dtype" not in self.options:
                self.dtype = promoted(*dtypes, self.out_dtype)
        self.alpha, self.beta = draw.factors(self.dtype) if scales else (1, 0)
        self.beta *= self.has_out
        self.wraps = self.dtype.kind in "iu" and self.out_dtype.kind in "iu" and draw.chance(0.5)
        self.operands = [
            draw.operand(shape, dtype, self.wraps)
            for shape, dtype in zip(shapes, dtypes, strict=True)
        ]
        if scales:
            self.options.update(alpha=self.alpha, beta=self.beta)
        draw.note(operands=self.operands, options=self.options)

    def _other_type(self, source):
        """Any type to which C defines the cast: not a float to a narrow or unsigned integer."""
        while True:
            dtype = self.draw.choice(DTYPES)
            if source.kind in "iu" or dtype.kind not in "iu" or dtype.char in "il":
                return dtype

    def widened(self):
        """The operands in a type in which NumPy's product is exact."""
        if self.wraps:
            return [rounded(x, np.int64) for x in self.operands]
        if self.dtype.kind == "u":  # a negative operand becomes too large for a float
            return [rounded(rounded(x, self.dtype), np.int64) for x in self.operands]
        return [wide(rounded(x, self.dtype)) for x in self.operands]

    def check(self, call, product):
        """`call(out)` must give `alpha * product + beta * out`."""
        if self.dtype.kind in "iu":
            product = rounded(product, np.int64)
        with np.errstate(over="ignore"):
            expected = np.multiply(self.alpha, product)
        if self.dtype.kind in "iu":
            expected = rounded(expected, self.dtype)
        if not self.has_out:
            result = np.asarray(call(None))
            if result.base is not None:
                result = result.astype(result.dtype.newbyteorder("="))  # a view may be swapped
            return assert_same(result, expected, self.dtype)
        out = self.draw.target(np.shape(product), self.out_dtype, self.beta)
        self.draw.note(out=out)
        if self.beta:
            is_integral = self.dtype.kind in "iu" and out.dtype.kind in "iu"
            widen = (lambda x: rounded(x, np.int64)) if is_integral else wide
            with np.errstate(over="ignore"):
                expected = widen(expected) + self.beta * widen(out)
        assert call(out) is out
        assert_same(out, expected)
        assert_surroundings_untouched(out)


def check_einsum(draw, terms, output, shapes, dtypes=None, every_candidate=False):
    case = Typed(draw, shapes, dtypes, out_widens=True)
    options, subscripts, widened = case.options, spelled(terms, output), case.widened()
    if draw.chance(0.3):
        options["conj"] = [draw.chance(0.5) for _ in terms]
        widened = [x.conj() if c else x for x, c in zip(widened, options["conj"], strict=True)]
    if draw.chance(0.3):
        options["order"] = draw.choice("CFA")
    if len(terms) > 2 and draw.chance(0.4):
        options["optimize"] = draw.choice([False, "greedy", "optimal", "dp"])
    if len(terms) > 2 and draw.chance(0.2):
        options["memory_limit"] = max(draw.budget // draw.choice([10, 100]), 8)
    draw.note(subscripts=subscripts)
    product = reference_einsum(terms, output, widened)

    def planned(out, candidate=None):
        return tm.plan(subscripts, *case.operands, out=out, candidate=candidate, **options)

    def run(out, pick):
        """The candidates depend on the strides of `out`, so `pick` wraps round."""
        names = planned(out).candidates
        draw.note(candidate=(pick % len(names), names[pick % len(names)]))
        return planned(out, pick % len(names))(*case.operands, out=out)

    if every_candidate:
        state, count = draw.getstate(), []
        case.check(lambda out: count.extend(planned(out).candidates) or run(out, 0), product)
        for pick in range(1, len(count)):
            draw.setstate(state)  # for the same `out`
            case.check(lambda out, pick=pick: run(out, pick), product)
    elif draw.chance(0.4):
        case.check(lambda out: run(out, draw.randrange(1000)), product)
    else:
        case.check(lambda out: tm.einsum(subscripts, *case.operands, out=out, **options), product)


def einsum(draw):
    check_einsum(draw, *labelled_shapes(draw, draw.choice([1, 2, 2, 2, 2, 2, 2, 3, 4])))


def every_candidate(draw):
    check_einsum(draw, *labelled_shapes(draw, draw.choice([1, 2, 2, 2, 2, 3])), None, True)


def matmul_shapes(draw):
    draw.budget = min(draw.budget, 4 * _MAX_ELEMENTS)
    *stack, m, k, n = draw.sizes(3 + draw.choice([0, 0, 0, 1, 1, 2, 3]))

    def shape(matrix):
        if draw.chance(0.15):
            return [k]
        own = stack[draw.randrange(len(stack) + 1) if draw.chance(0.3) else 0 :]
        return [1 if draw.chance(0.2) else size for size in own] + matrix

    return [shape([m, k]), shape([k, n])]


def matmul(draw):
    case = Typed(draw, matmul_shapes(draw))
    if draw.chance(0.3):
        case.options["order"] = draw.choice("CFA")
    product = np.matmul(*case.widened())
    case.check(lambda out: tm.matmul(*case.operands, out, **case.options), product)


def gram(draw):
    """An array times itself, at a size where half is computed; then times another like it."""
    stack, side = (
        [draw.randint(1, 3)] * draw.chance(0.3),
        draw.randint(24, 60 + draw.budget // 20_000),
    )
    shape = [*stack, draw.randint(96, 400), side]
    case = Typed(draw, [shape, shape], draw.dtypes(1) * 2, out_widens=True)
    a, other = case.operands
    conj = [draw.chance(0.3), draw.chance(0.3)]
    for b in a, other:
        case.operands = [a, b]
        x, y = (x.conj() if c else x for x, c in zip(case.widened(), conj, strict=True))
        case.check(
            lambda out: tm.einsum(
                "...ki,...kj->...ij", *case.operands, out=out, conj=conj, **case.options
            ),
            np.matmul(x.swapaxes(-1, -2), y),
        )


def three_products(draw):
    """Complex operands of the sizes that `fast_complex` takes. On small integers it is exact."""
    terms, output, sizes = [[], []], [], []
    owners = [terms[0], output], [terms[1], output], terms, [*terms, output]
    for arrays, total in zip(owners, [*(draw.randint(64, 180) for _ in range(3)), 1], strict=True):
        first = draw.choice([1, 1, 1, 2, 3, 8]) if total > 1 else draw.choice([1, 1, 2])
        for size in {first, -(-total // first)} - {1}:
            for labels in arrays:
                labels.append(len(sizes))
            sizes.append(size)
    terms, output = [draw.shuffled(term) for term in terms], draw.shuffled(output)
    shapes = [[sizes[label] for label in term] for term in terms]
    with tm.fast_complex():
        check_einsum(draw, terms, output, shapes, [np.dtype(draw.choice("FD"))] * 2)


def narrow_types(draw):
    """Integers of any value, or of seven bits, with a sum that dot-product instructions take."""
    draw.budget = min(max(draw.budget, 100_000), 4 * _MAX_ELEMENTS)
    m, k, n = draw.sizes(3)
    k = -(-k // 4) * draw.choice([2, 4, 4])
    a, b = (draw.values(shape, draw.choice("bbBBh"), True) for shape in [(m, k), (k, n)])
    a, b = (draw.placed(x & 127 if draw.chance(0.3) else x) for x in (a, b))
    dtype = draw.choice([np.int32, np.int32, np.result_type(a, b)])
    draw.note(operands=[a, b], dtype=dtype)
    assert_same(tm.matmul(a, b, dtype=dtype), np.matmul(wide(a), wide(b)), dtype)


_REFERENCES = {  # NumPy 1 lacks these
    "vecdot": lambda a, b: (a.conj() * b).sum(-1),
    "matvec": lambda a, b: np.matmul(a, b[..., None])[..., 0],
    "vecmat": lambda a, b: np.matmul(a.conj()[..., None, :], b)[..., 0, :],
}


def function_call(draw, name):
    """The shapes of two operands for the function of this name, and its further arguments."""
    draw.budget = min(draw.budget, _MAX_ELEMENTS)
    sizes = draw.sizes(draw.randint(1 + (name in ("matvec", "vecmat")), 5))
    k, cut = sizes.pop(), draw.randint(0, len(sizes))

    def stack(full):
        return [1 if draw.chance(0.2) else n for n in full[draw.choice([0, 0, cut]) :]]

    if name == "dot":
        return ([*sizes[:cut], k], [*sizes[cut:-1], k, *sizes[cut:][-1:]]), ()
    if name == "inner":
        return ([*sizes[:cut], k], [*sizes[cut:], k]), ()
    if name == "outer":
        return (sizes[:cut], [*sizes[cut:], k]), ()
    if name == "vdot":
        return ([*sizes, k], draw.shuffled([*sizes, k]) if draw.chance(0.3) else [*sizes, k]), ()
    if name == "vecdot":
        return ([*stack(sizes), k], [*stack(sizes), k]), ()
    if name == "matvec":
        return ([*stack(sizes[1:]), sizes[0], k], [*stack(sizes[1:]), k]), ()
    if name == "vecmat":
        return ([*stack(sizes[1:]), k], [*stack(sizes[1:]), k, sizes[0]]), ()
    sizes.append(k)
    summed = draw.sample(range(len(sizes)), draw.randint(0, len(sizes)))
    free = [x for x in range(len(sizes)) if x not in summed]
    terms = draw.shuffled(summed + free[:cut]), draw.shuffled(summed + free[cut:])
    axes = [[term.index(x) - len(term) * draw.chance(0.3) for x in summed] for term in terms]
    return [[sizes[x] for x in term] for term in terms], (axes,)


def functions(draw):
    name = draw.choice(["dot", "tensordot", "inner", "outer", "vdot", *_REFERENCES])
    shapes, arguments = function_call(draw, name)
    draw.note(function=name, arguments=arguments)
    case = Typed(draw, shapes, plain=name not in _REFERENCES, scales=False)
    product = (_REFERENCES.get(name) or getattr(np, name))(*case.widened(), *arguments)

    def call(out):
        options = case.options if out is None else case.options | {"out": out}
        return getattr(tm, name)(*case.operands, *arguments, **options)

    case.check(call, product)
