"""Fast dense, contracted and block-sparse matrix products."""

from tilemul._system import _command  # noqa: F401

# isort: split
# Not for users: what cotengra asks of a backend beside its products.
from numpy import abs, log10, max, stack  # noqa: F401

from tilemul import layouts
from tilemul._accelerate._handle import (
    accelerate,
    load_ipython_extension,  # noqa: F401
    unload_ipython_extension,  # noqa: F401
)
from tilemul._config import config, get_include, get_library_dir
from tilemul._native import version as __version__
from tilemul._numpy._convolution import convolve, correlate
from tilemul._numpy._dense import (
    dot,
    inner,
    matmul,
    matvec,
    outer,
    tensordot,
    transpose,
    vdot,
    vecdot,
    vecmat,
)
from tilemul._numpy._einsum import einsum, einsum_path
from tilemul._numpy._graph import Graph
from tilemul._numpy._grouped import grouped_matmul
from tilemul._numpy._plan import plan, tune
from tilemul._numpy._scores import block_scores
from tilemul._sparse._attention import attention
from tilemul._sparse._layout import Layout
from tilemul._sparse._matrix import BlockSparse
from tilemul._sparse._norms import block_norms
from tilemul._sparse._sddmm import sampled_matmul
from tilemul._system._fast_complex import fast_complex
from tilemul._system._threads import get_num_threads, set_num_threads

__all__ = [
    "BlockSparse",
    "Graph",
    "Layout",
    "__version__",
    "accelerate",
    "attention",
    "block_norms",
    "block_scores",
    "config",
    "convolve",
    "correlate",
    "dot",
    "einsum",
    "einsum_path",
    "fast_complex",
    "get_include",
    "get_library_dir",
    "get_num_threads",
    "grouped_matmul",
    "inner",
    "layouts",
    "matmul",
    "matvec",
    "outer",
    "plan",
    "sampled_matmul",
    "set_num_threads",
    "tensordot",
    "transpose",
    "tune",
    "vdot",
    "vecdot",
    "vecmat",
]
