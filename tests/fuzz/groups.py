"""Grouped products against one product for each group, in a wider type."""

import itertools

import numpy as np
from exact import INTEGERS, assert_same, assert_surroundings_untouched, promoted, wide

import tilemul as tm


def _ends(draw, rows, groups):
    """Even or very uneven, and often with empty groups."""
    power = draw.choice([1, 1, 6])
    return [*sorted(round(rows * draw.random() ** power) for _ in range(groups - 1)), rows]


def by_offsets(draw):
    rows, k, n = draw.sizes(3)
    groups = min(draw.choice([1, 2, 3, 8, 30]), 1 + 2_000_000 // max(k * n, 1))
    dtypes, of_terms = draw.dtypes(2), draw.chance(0.4)
    a = draw.operand((k, rows) if of_terms else (rows, k), dtypes[0])
    b = draw.operand((rows, n) if of_terms else (groups, k, n), dtypes[1])
    dtype = promoted(*dtypes)
    for _ in range(2):  # the second routing finds the call in the cache
        ends = _ends(draw, rows, groups)
        spans = [slice(*pair) for pair in itertools.pairwise([0, *ends])]
        if of_terms:
            expected = np.stack([wide(a[:, span]) @ wide(b[span]) for span in spans])
        else:
            expected = np.concatenate([wide(a[x]) @ wide(b[i]) for i, x in enumerate(spans)])
        kind = draw.choice([x for x in INTEGERS if np.iinfo(x).max >= rows])
        offsets = draw.placed(np.array(ends, kind)) if draw.chance(0.8) else ends
        out = draw.empty(expected.shape, dtype) if draw.chance(0.4) else None
        draw.note(a=a, b=b, ends=ends, offsets=offsets, out=out)
        result = tm.grouped_matmul(a, b, offsets, out)
        assert_same(result, expected, dtype if out is None else None)
        if out is not None:
            assert result is out
            assert_surroundings_untouched(out)


def lists(draw):
    count, dtypes, is_mixed = draw.choice([0, 1, 2, 5, 20]), draw.dtypes(2), draw.chance(0.2)
    draw.budget = max(draw.budget // max(count, 1), 100)
    lefts, rights = [], []
    for _ in range(count):
        (m, k, n), dtypes = draw.sizes(3), draw.dtypes(2) if is_mixed else dtypes
        lefts.append(draw.operand((m, k), dtypes[0]))
        rights.append(draw.operand((k, n), dtypes[1]))
    pairs = list(zip(lefts, rights, strict=True))
    types = [promoted(a.dtype, b.dtype) for a, b in pairs]
    expected = [wide(a) @ wide(b) for a, b in pairs]
    outs = None
    if draw.chance(0.3):
        outs = [draw.empty(x.shape, dtype) for x, dtype in zip(expected, types, strict=True)]
    draw.note(a=lefts, b=rights, out=outs)
    results = tm.grouped_matmul(lefts, rights, out=outs)
    for result, right, dtype in zip(results, expected, types, strict=True):
        assert_same(result, right, dtype if outs is None else None)
    for out in outs or ():
        assert_surroundings_untouched(out)
