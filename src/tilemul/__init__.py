"""Fast dense, contracted and block-sparse matrix products."""

from tilemul import layouts
from tilemul._config import config, get_include, get_library_dir
from tilemul._dense import dot, matmul, tensordot, transpose, vecdot
from tilemul._einsum import einsum, einsum_path
from tilemul._graph import Graph
from tilemul._plan import plan
from tilemul._sparse._layout import Layout
from tilemul._sparse._matrix import BlockSparse
from tilemul._sparse._sampled import sampled_matmul
from tilemul._sparse._scores import block_norms, block_scores
from tilemul._threads import get_num_threads, set_num_threads
from tilemul._tuning._tune import tune
from tilemul._version import __version__

__all__ = [
    "BlockSparse",
    "Graph",
    "Layout",
    "__version__",
    "block_norms",
    "block_scores",
    "config",
    "dot",
    "einsum",
    "einsum_path",
    "get_include",
    "get_library_dir",
    "get_num_threads",
    "layouts",
    "matmul",
    "plan",
    "sampled_matmul",
    "set_num_threads",
    "tensordot",
    "transpose",
    "tune",
    "vecdot",
]
