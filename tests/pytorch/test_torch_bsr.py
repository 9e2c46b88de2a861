"""Conversion from and to PyTorch's BSR tensors."""

import pytest
import torch

import tilemul as tm

pytestmark = pytest.mark.filterwarnings("ignore:Sparse BSR tensor support")


@pytest.mark.parametrize(
    "name", ["float32", "float64", "float16", "bfloat16", "complex64", "int32"]
)
def test_there_and_back(rng, name):
    mask = (rng.random((5, 4)) < 0.5).repeat(2, 0).repeat(3, 1)
    dense = torch.tensor(rng.integers(1, 9, mask.shape) * mask).to(getattr(torch, name))
    tensor = dense.to_sparse_bsr((2, 3))
    w = tm.BlockSparse.from_torch(tensor)
    tensor.values().zero_()
    assert (w.layout.block, w.dtype.name) == ((2, 3), name)
    assert w.to_dense().astype(complex).tolist() == dense.tolist()
    for view, expected in (w, dense), (w.T, dense.T):
        back = view.to_torch()
        assert (back.layout, back.dtype) == (torch.sparse_bsr, dense.dtype)
        assert torch.equal(back.to_dense(), expected)


def test_ragged_edges_get_smaller_blocks(rng):
    dense = rng.random((10, 9))
    tensor = tm.BlockSparse.from_dense(dense, (4, 6)).to_torch()
    parts = tensor.crow_indices(), tensor.col_indices(), tensor.values()
    torch.sparse_bsr_tensor(*parts, tensor.shape, check_invariants=True)
    assert parts[2].shape[1:] == (2, 3) and tensor.to_dense().tolist() == dense.tolist()


def test_narrow_indices_and_a_gradient():
    indices = (torch.tensor(x, dtype=torch.int32) for x in ([0, 1], [1]))
    blocks = torch.tensor([[[1.0, 2], [3, 4]]]).mT
    tensor = torch.sparse_bsr_tensor(
        *indices, blocks, (2, 4), requires_grad=True, check_invariants=True
    )
    assert tm.BlockSparse.from_torch(tensor).to_dense().tolist() == [[0, 0, 1, 3], [0, 0, 2, 4]]


def test_refusals():
    broken = torch.sparse_bsr_tensor(
        [0, 1], [2], torch.ones(1, 2, 2), (2, 4), check_invariants=False
    )
    for error, words, tensor in [
        (TypeError, "PyTorch tensor", [[1]]),
        (TypeError, "to_sparse_bsr", torch.ones(2, 2)),
        (ValueError, "two-dimensional", torch.ones(3, 2, 2).to_sparse_bsr((2, 2))),
        (ValueError, "index 2 in cols", broken),
    ]:
        with pytest.raises(error, match=words):
            tm.BlockSparse.from_torch(tensor)
