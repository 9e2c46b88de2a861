"""A cheap score for every block of a product, to decide where to grow."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilemul._numpy._dense import matmul
from tilemul._ops._block_norms import check_norm, norm_type
from tilemul._ops._block_sparse import grid_of_scores
from tilemul._rules._blocks import PairLike, as_block
from tilemul._rules._geometry import check_out
from tilemul._sparse._norms import block_norms
from tilemul._sparse._sddmm import Matrices, as_terms


def block_scores(
    a: Matrices,
    b: Matrices,
    block: PairLike = (32, 32),
    norm: str = "max",
    out: NDArray[Any] | None = None,
    alpha: float = 1,
    beta: float = 0,
) -> NDArray[Any]:
    """Estimate how large each block of `a @ b` can be, without computing the product.

    The score of block `(i, j)` is the sum over `n` of the norm of `a[rows of block i, n]` times the
    norm of `b[n, columns of block j]`. It is an upper bound on the same norm of that block of
    `a @ b`, and costs one product that is smaller than `a @ b` by the area of a block. Use it to
    choose the blocks that a sparse matrix should gain.

    Args:
        a: A matrix of shape `(M, K)`, or a list of matrices whose scores are summed.
        b: A matrix of shape `(K, N)`, or a list as long as `a`.
        block: The shape of a block. One number means a square.
        norm: `"max"` for the largest magnitude, or `"l2"` for the Euclidean norm.
        out: An array to write `alpha * scores + beta * out` to.
        alpha: A factor on the scores. With 0, they are not computed.
        beta: A factor on what `out` holds.

    Returns:
        A matrix with one score for each block, in float32, or float64 for double-precision input.

    Examples:
        >>> a, b = np.array([[1.0], [-2.0], [0.0], [3.0]]), np.array([[1.0, 1.0, 0.0, 10.0]])
        >>> tm.block_scores(a, b, block=2).tolist()
        [[2.0, 20.0], [3.0, 30.0]]
    """
    rows, columns = as_block(block)
    check_norm(norm)
    lefts, rights, product_shape = as_terms(a, b)
    shape = grid_of_scores(product_shape, (rows, columns))
    dtype = norm_type(*(matrix.dtype for matrix in (*lefts, *rights)))
    if isinstance(out, np.ndarray):
        check_out("block_scores", out.shape, shape)
    if alpha == 0:
        left, right = np.empty((shape[0], 0), dtype), np.empty((0, shape[1]), dtype)
    else:
        left = np.concatenate([block_norms(x, rows, 0, norm) for x in lefts], axis=1)
        right = np.concatenate([block_norms(x, columns, 1, norm) for x in rights], axis=0)
    scores: NDArray[Any] = matmul(left, right, out, alpha=alpha, beta=beta, dtype=dtype)
    return scores
