"""Generators of the usual patterns of blocks. Each returns a `Layout`.

`shape` and `block` count elements, and `shape` need not be a multiple of `block`. Every other size
counts blocks. The fixed patterns accept a `seed` and ignore it, so that any generator can stand in
for another. None of them builds a mask, so they suit very large matrices.

Examples:
    >>> tm.layouts.banded((1024, 1024), 1)
    Layout(shape=(1024, 1024), block=(32, 32), nblocks=94, density=0.0918)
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
