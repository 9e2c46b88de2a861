"""A differential fuzzer. Run it from tests/: `python -m fuzz --count 100000`."""

import importlib.util
import random

from exact import Draw
from float_modes import MODES

import tilemul as tm
from fuzz import (
    accelerated,
    assignments,
    attention,
    blocks,
    convolution,
    dense,
    derivatives,
    files,
    grammar,
    graphs,
    groups,
    layers,
    modes,
    networks,
    programs,
    scipy_products,
    sparse,
    tensors,
    twins,
)

# Each kind of case, and how often it comes up.
KINDS = {
    dense.einsum: 30,
    dense.matmul: 15,
    dense.functions: 10,
    dense.gram: 2,
    dense.three_products: 0.5,
    dense.narrow_types: 3,
    accelerated.against_numpy: 10,
    programs.against_plain_numpy: 4,
    scipy_products.against_scipy: 8,
    grammar.subscripts: 25,
    graphs.against_eager: 2,
    sparse.product: 10,
    sparse.small_blocks: 6,
    sparse.pairs: 6,
    sparse.sampled: 6,
    sparse.scores: 3,
    attention.forward: 6,
    groups.by_offsets: 5,
    groups.lists: 3,
    convolution.any_plan: 8,
    convolution.same_bits: 1,
    convolution.functions: 4,
    convolution.stand_ins: 4,
    files.saved: 3,
    assignments.between_calls: 2,
}
if MODES:
    KINDS[modes.changing] = 0.5
if importlib.util.find_spec("torch"):
    KINDS[layers.against_a_masked_twin] = 1
    KINDS[tensors.linear] = 5
    KINDS[tensors.quantized_layer] = 4
    KINDS[networks.conv] = 4
    KINDS[networks.against_a_plain_twin] = 1
    KINDS[twins.layers] = 1
    KINDS[blocks.against_a_plain_twin] = 1
    if twins.HAS_TRANSFORMERS:
        KINDS[twins.transformer] = 0.2
    KINDS[attention.backward] = 3
    KINDS[derivatives.against_pytorch] = 5
_BUDGETS = {300: 800, 5_000: 170, 200_000: 27, 5_000_000: 3}


def check(kind, draw):
    """Run one case, and add what it was to any failure."""
    try:
        kind(draw)
    except Exception as error:
        raise AssertionError(f"{kind.__name__}: {error!r}\n{draw.story()}") from error


def run_case(seed, number, kinds=KINDS):
    chooser = random.Random(seed << 40 | number)
    (kind,) = chooser.choices(list(kinds), kinds.values())
    (budget,) = chooser.choices(list(_BUDGETS), _BUDGETS.values())
    tm.set_num_threads(chooser.choice([1, 2, 3, 8]))
    check(kind, Draw(chooser.getrandbits(60), budget, guarded=chooser.random() < 0.2))
