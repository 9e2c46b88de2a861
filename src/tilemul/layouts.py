"""Generators of block layouts.

`shape` is in elements and may be ragged; every other size counts blocks. `seed` is whatever
`numpy.random.default_rng` takes. The fixed patterns ignore it, so that any generator can stand in
for another. None of them builds a mask.
"""

from tilemul._sparse._attention_layouts import bigbird, local_global, strided
from tilemul._sparse._generators import (
    banded,
    barabasi_albert,
    block_diagonal,
    random,
    watts_strogatz,
)

__all__ = [
    "banded",
    "barabasi_albert",
    "bigbird",
    "block_diagonal",
    "local_global",
    "random",
    "strided",
    "watts_strogatz",
]
