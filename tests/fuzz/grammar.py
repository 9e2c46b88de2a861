"""Subscripts, well formed or not: tilemul and NumPy must agree on the result or the refusal."""

import numpy as np
from exact import assert_same

import tilemul as tm

_LABELS = "abcdAZ"
_NOISE = [*"ab., ->+_(", "...", "->", "..", " "]


def _term(draw):
    tokens = draw.choices(_LABELS, k=draw.randint(0, 3))
    if draw.chance(0.3):
        tokens.insert(draw.randint(0, len(tokens)), "...")
    return tokens


def _shape(draw, term, sizes):
    shape = []
    for token in term:
        shape += [2, 3][draw.randint(0, 2) :] if token == "..." else [sizes[token]]
    return [draw.randint(0, 4) if draw.chance(0.04) else size for size in shape]


def _outcome(einsum, arguments):
    try:
        return einsum(*arguments)
    except ValueError as error:
        return error


def _summing_ellipsis(*arguments):
    if isinstance(arguments[0], str):
        inputs, output = arguments[0].split("->")
        kept = np.einsum(f"{inputs}->...{output}", *arguments[1:])
        named = len(output.replace(" ", ""))
    else:
        kept, named = np.einsum(*arguments[:-1], [..., *arguments[-1]]), len(arguments[-1])
    return kept.sum(tuple(range(kept.ndim - named)))


def subscripts(draw):
    sizes = {label: draw.randint(1, 3) for label in _LABELS}
    terms = [_term(draw) for _ in range(draw.choice([1, 1, 2, 2, 2, 3]))]
    operands = [draw.values(_shape(draw, term, sizes), np.float64) for term in terms]
    used = sorted({token for term in terms for token in term})
    output = [draw.shuffled(x for x in used if draw.chance(0.7))] if draw.chance(0.6) else []
    if draw.chance(0.2):
        lists = [
            [... if token == "..." else 9 * _LABELS.index(token) for token in term]
            for term in terms + output
        ]
        arguments = [x for pair in zip(operands, lists, strict=False) for x in pair]
        arguments += lists[len(terms) :]
    else:
        text = "->".join([",".join(map("".join, terms)), *map("".join, output)])
        while draw.chance(0.25):
            at = draw.randint(0, len(text))
            text = (
                text[:at] + draw.choice(_NOISE) * draw.chance(0.8) + text[at + draw.chance(0.3) :]
            )
        arguments = [text, *operands]
    draw.note(arguments=arguments)

    expected, actual = _outcome(np.einsum, arguments), _outcome(tm.einsum, arguments)
    if "output has more dimensions" in str(expected):  # these are summed, as in PyTorch
        expected = _outcome(_summing_ellipsis, arguments)
    if any(0 in x.shape for x in operands) and "takes a diagonal" in repr(actual):
        return  # NumPy takes one of sizes 0 and n, and reads beyond the array
    assert type(actual) is type(expected), f"{actual!r}, where NumPy gives {expected!r}"
    if not isinstance(expected, ValueError):
        assert_same(actual, expected)
        assert np.may_share_memory(actual, operands[0]) == np.may_share_memory(
            expected, operands[0]
        )
