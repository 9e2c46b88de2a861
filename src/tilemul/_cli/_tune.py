"""`tilemul tune`: tune a contraction of C-order arrays, and store the verdict."""

from __future__ import annotations

import argparse

import numpy as np

from tilemul import _config
from tilemul._cli._arguments import own_problem, subscripts_of
from tilemul._cli._cases import Matmul, as_dtype
from tilemul._tuning import _store
from tilemul._tuning._tune import tune


def run(options: argparse.Namespace) -> int:
    case = own_problem(options.what, options.dtype)
    shapes, order = ((case.a, case.b), "C") if isinstance(case, Matmul) else (case.shapes, "K")
    operands = [np.empty(shape, as_dtype(case.dtype)) for shape in shapes]
    tuned = tune(subscripts_of(case), *operands, order=order, budget=options.budget)
    print(tuned)
    stored = _store.read().get(_config.tuning_device(), {})
    for number, step in enumerate(tuned._steps):
        if step.pair is None or step.pair.key() not in stored:
            return 1  # the store has warned why
        choice, (default, *rivals) = stored[step.pair.key()], step.pair.candidates()
        verdict = "the default stays" if choice == default else f"{choice} beats {default}"
        print(f"step {number}, {1 + len(rivals)} candidates: {verdict}")
    print(f"Stored in {_store.path()}" if tuned._steps else "There is nothing to tune.")
    return 0
