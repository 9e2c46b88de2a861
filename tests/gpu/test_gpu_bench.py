"""The contestants of `tilemul bench --device cuda` compute the same thing."""

import pytest
import torch

from tilemul._bench import _cuda
from tilemul._bench._cases import Einsum, Matmul, Sparse
from tilemul._bench._race import disagreement

CASES = [
    Matmul("dense", (16, 32), (32, 48), "bfloat16", "b"),
    Einsum("einsum", "adb,cd->cba", ((8, 16, 4), (24, 16)), "bfloat16", "C"),
    *(Sparse("sparse", product, 64, 32, 32, 0.5) for product in ("W@x", "x@W.T", "x.T@dy")),
]


@pytest.mark.filterwarnings("ignore:Sparse .* tensor support")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_contestants_agree(case, draw, monkeypatch):
    monkeypatch.setattr(_cuda, "_DEVICE", draw(1).device.type)
    results = {
        name: _cuda.to_numpy(_cuda.prepare(case, name)()) for name in _cuda.contestants(case)
    }
    if "torch-gather" in results:  # the dense contestants compute the absent blocks too
        layout = case.layout()
        for name in ("torch", "tilemul-dense"):
            results[name] = results[name].reshape(2, 32, 2, 32)[layout.rows, :, layout.cols]
    for result in results.values():
        assert disagreement(result, results["torch"], case.dtype) is None


def test_every_suite_is_in_bfloat16():
    assert {case.dtype for suite in _cuda.SUITES.values() for case in suite()} == {"bfloat16"}


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_missing_gpu_is_named():
    with pytest.raises(RuntimeError, match="no CUDA device"):
        _cuda.describe()
