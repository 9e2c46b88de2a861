"""Seeded cases of the fuzzer. `python -m fuzz --gpu` runs more."""

import fuzz
import pytest
from exact import Draw
from fuzz import gpu


@pytest.mark.parametrize("seed", range(8 if gpu.device() == "cuda" else 3))
@pytest.mark.parametrize("kind", gpu.KINDS, ids=lambda kind: kind.__name__)
def test_against_float64(kind, seed):
    fuzz.check(kind, Draw(seed))
