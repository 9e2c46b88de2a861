"""`tt.sparsify` with calibration, against plain least squares."""

import copy
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tilemul.torch as tt
from tilemul.torch._nn import _calibration


def correlated(rows, features, dtype=torch.float32):
    """With a mean, unequal variances, and most of them in a few directions."""
    mixed = torch.randn(rows, 4) @ torch.randn(4, features) + 0.5 * torch.randn(rows, features)
    return (mixed * torch.rand(features).add(0.5) + 3).to(dtype)


def pruned(model, *arguments, **options):
    return tt.sparsify(copy.deepcopy(model), *arguments, **options)


def error(ours, theirs, x):
    return (ours(x) - theirs(x)).square().mean().item()


def least_error(dense, mask, x):
    """That any weights on this mask could have."""
    x, y, total = x.double(), dense(x).double(), 0
    for row, wanted in zip(mask, y.T, strict=True):
        kept = torch.cat([x[:, row], x.new_ones(len(x), int(dense.bias is not None))], 1)
        total += (kept @ torch.linalg.lstsq(kept, wanted).solution - wanted).square().sum()
    return total.item() / y.numel()


@pytest.mark.filterwarnings("ignore:sparsify left outputs")
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    ("block", "density"), [(1, 0.5), (4, 0.3), (4, 0.75), ((8, 3), 0.5), ((2, 16), 0.7)]
)
def test_the_kept_weights_are_refitted(block, density, bias):
    dense, x = nn.Linear(45, 22, bias), correlated(3000, 45)
    layer, by_norm = (pruned(dense, density, block, calibration=c) for c in (x.split(700), None))
    assert layer.layout.nblocks == by_norm.layout.nblocks
    assert error(layer, dense, x) < 1.1 * least_error(dense, layer.to_dense() != 0, x)
    assert error(layer, dense, x) < 0.4 * error(by_norm, dense, x)


def test_blocks_that_others_can_stand_in_for_go_first():
    dense, x = nn.Linear(16, 8), torch.randn(4000, 16)
    x[:, 4:8], x[:, 12:] = x[:, :4], 7
    dense.weight.data[:, 8:12] *= 0.5
    layer = pruned(dense, 0.5, 4, calibration=[x])
    assert error(layer, dense, x) < 1e-3 * dense(x).var(0).mean()
    assert_close(pruned(dense, 1, 4, calibration=x).to_dense(), dense.weight)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_types_and_hard_inputs(dtype):
    dense = nn.Linear(64, 16, dtype=dtype)
    few = correlated(3, 64, dtype)
    for x in few, few[0], 0 * few, few + 1000, few * torch.logspace(-9, 9, 64, dtype=dtype):
        layer = pruned(dense, 0.5, 8, calibration=[x], gated=True)
        assert layer.values.dtype == dtype
        assert (layer(x) - dense(x)).norm() < 0.1 * dense(x).norm()


class Model(nn.Module):
    def __init__(self, depth=3):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(depth))
        self.dropout = nn.Dropout()

    def forward(self, x, attention_mask=None):
        for layer in self.layers:
            x = x + self.dropout(layer(input=x)).tanh()
        return x


def test_kinds_of_batch_and_padding():
    model, x = Model(), correlated(600, 16).view(3, 200, 16)
    padded, mask = torch.cat([x, 100 * x], 1), (torch.arange(400) < 200).expand(3, -1)
    expected = pruned(model, 0.5, 4, calibration=[x])
    assert all(module.training for module in expected.modules())
    for batches in iter([(x,)]), [[x, None]], {"x": padded, "attention_mask": mask}:
        ours = pruned(model, 0.5, 4, calibration=batches)
        assert_close(ours.state_dict(), expected.state_dict(), rtol=0, atol=1e-4)


def test_a_layer_learns_from_pruned_ones_with_few_statistics_alive(monkeypatch):
    alive, counts, means = weakref.WeakSet(), [], []

    class Counted(_calibration.Moments):
        def covariance(self, is_centred):
            counts.append(len(alive)), means.append(self.mean())
            return super().covariance(is_centred)

        def add(self, rows):
            alive.add(self), super().add(rows)

    monkeypatch.setattr(_calibration, "Moments", Counted)
    x = correlated(500, 16)
    model = pruned(Model(9), 0.5, 4, calibration=[x]).eval()
    assert max(counts) == 2
    del model.layers[-1]
    assert_close(means[-1], model(x).mean(0))


def test_the_fused_path_of_an_encoder_is_off_meanwhile():
    model = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    x = torch.randn(4, 50, 16)
    tt.sparsify(model, 0.5, 4, filter=lambda name, _: "linear" in name, calibration=x)
    assert model.linear2.layout.density == 0.5
    assert torch.backends.mha.get_fastpath_enabled()


def test_warnings():
    model = Model()
    model.unused = nn.Linear(16, 16)
    with pytest.warns(UserWarning, match="left unused dense: calibration never ran it.* 3 of 4"):
        tt.sparsify(model, 0.5, 4, calibration=[correlated(50, 16)])
    assert tt.report(model).startswith("3 of 4 layers are block-sparse, at a density of 0.50.")
    dense = nn.Linear(16, 16)
    dense.weight.data[:4] *= 0.01
    with pytest.warns(UserWarning, match="outputs of the model without any weights"):
        pruned(dense, 0.5, 4)


def test_a_failure_leaves_the_model_as_it_was():
    model, x = Model(), correlated(50, 16)
    before = copy.deepcopy(model.state_dict())
    for batches, kind, message in [
        ([], ValueError, "no batches"),
        (["some text"], TypeError, "a tensor, a tuple or a dict, not str"),
        ([x, x * torch.nan], ValueError, r"layers\.0 have a NaN"),
        ([x, (x, x, x)], TypeError, "positional arguments"),
    ]:
        with pytest.raises(kind, match=message):
            tt.sparsify(model, 0.5, 4, calibration=batches)
        assert_close(model.state_dict(), before, rtol=0, atol=0)
        assert all(each.training and "forward" not in vars(each) for each in model.modules())
