"""A quantized weight as a parameter: writing to it, tying it, and asking it to train."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tilemul.torch as tt


@pytest.fixture(params=["int8", "int4"])
def layer(request):
    batches = torch.randn(200, 70) if request.param == "int4" else None
    return tt.accelerate(nn.Linear(70, 20), weights=request.param, calibration=batches)


def add_to_data(weight):
    weight.data += torch.linspace(-1, 1, 70)


def set_data(weight):
    weight.data = torch.linspace(-1, 1, 25 * 70).view(25, 70)[:20]


def through_two_views(weight):
    first, second = weight[:10], weight.T[:, 5:]
    first.mul_(2)
    second.add_(1)
    first[0].neg_()


WRITES = {
    "whole": lambda weight: weight.mul_(3),
    "row": lambda weight: weight[2].zero_(),
    "alias": lambda weight: weight.detach().copy_(torch.ones(20, 70)),
    "out": lambda weight: torch.neg(weight, out=weight),
    "items": lambda weight: weight.data.__setitem__((slice(3), [1, 69]), 0.5),
    "list": lambda weight: torch._foreach_add_([weight], 0.25),
    **{f.__name__: f for f in (add_to_data, set_data, through_two_views)},
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_the_layer_sees_every_write(layer, write):
    model, x = nn.Sequential(layer, nn.Tanh()), torch.eye(70)[:3]
    weight, expected = layer.weight, layer.weight.clone()
    with torch.no_grad():
        tt.accelerate(model)(x)
        write(weight), write(expected)
        assert (layer.weight - expected).abs().max() <= expected.abs().max() / 60
        assert_close(model(x), (x @ weight.clone().T + layer.bias).tanh())
    assert layer.weight is weight
    assert "have int8 weights" in tt.report(model)


def test_what_is_not_changed_keeps_its_bits(layer):
    before, format = layer.weight.clone(), layer.weight.format
    layer.weight.mul_(1).copy_(before)
    layer.weight.data = before
    assert layer.weight.format == format
    layer.weight[3, 40] = 1
    before[3, 32:64] = layer.weight[3, 32:64]
    assert torch.equal(layer.weight, before)
    layer.weight.data = torch.cat([before, before[:3] * 2])
    assert torch.equal(layer.weight[:20], before)


def test_data_that_was_set_aside_comes_back(layer):
    kept, before = layer.weight.data, layer.weight.clone()
    layer.weight.data = torch.zeros(20, 70)
    assert not layer.weight.any()
    layer.weight.data = kept
    assert torch.equal(layer.weight, before)


def test_a_change_far_below_one_step_is_kept_on_average():
    layer = tt.accelerate(nn.Linear(512, 512), weights="int8")
    before = layer.weight.clone()
    change = torch.randn(512, 1).sign() * torch.randn(512).sign() * before.max() / 127 / 20
    layer.weight.add_(change)
    assert ((layer.weight - before) * change).sum() / change.square().sum() == pytest.approx(
        1, abs=0.1
    )


def test_a_write_that_cannot_be_kept_changes_nothing(layer):
    before, row = layer.weight.clone(), layer.weight[0]
    with pytest.raises(ValueError, match="new weight has a NaN"):
        row.fill_(torch.nan)
    with pytest.raises(TypeError, match="cannot become a 1-D"):
        layer.weight.data = torch.ones(3)
    with pytest.raises(RuntimeError, match="cannot reshape"):
        layer.weight.t_()
    assert torch.equal(layer.weight, before)
    assert torch.equal(row, before[0])


def test_a_parameter_that_is_asked_to_train_does(layer):
    parameters, x = list(layer.parameters()), torch.randn(5, 70)
    assert sum(each.numel() for each in parameters) == 71 * 20
    optimizer, before = torch.optim.SGD(parameters, 0.1), layer.weight.clone()
    for each in parameters:
        each.requires_grad = True
    layer(x).sum().backward()
    optimizer.step()
    assert_close(layer.weight, before - 0.1 * x.sum(0))


def test_a_plain_layer_that_is_tied_to_it_saves_and_casts(layer):
    model = nn.ModuleList([layer, nn.Embedding(20, 70)])
    model[1].weight = layer.weight
    other = copy.deepcopy(model).half()
    assert other[0].weight is other[1].weight
    assert not any(key.startswith("1.") for key in model.state_dict())
    assert_close(other[1](torch.arange(20)), layer.weight.half(), rtol=0, atol=0)


def test_it_can_be_replaced(layer):
    layer.weight, x = nn.Parameter(torch.randn(20, 70)), torch.randn(3, 70)
    assert_close(layer(x), x @ layer.weight.T + layer.bias)
    assert list(layer.state_dict()) == ["weight", "bias"]


def test_functional_call(layer):
    other, x = copy.deepcopy(layer), torch.randn(3, 70)
    other.weight.mul_(2)
    found = torch.func.functional_call(layer, dict(other.named_parameters()), x)
    assert torch.equal(found, other(x))
    with pytest.raises(AttributeError, match="named_parameters"):
        torch.func.functional_call(layer, other.state_dict(), x)


def test_a_copy_from_inference_mode_can_be_written_and_trained_over(layer):
    with torch.inference_mode():
        other, x = copy.deepcopy(layer), torch.ones(70)
        other.weight[0] = 0
    x = x.clone().requires_grad_()
    (found,) = torch.autograd.grad(other(x).sum(), x)
    assert_close(found, layer.weight[1:].sum(0))


@pytest.mark.parametrize("outputs", [1, 8, 16])
def test_its_state_has_memory_of_its_own(outputs):
    layer = tt.accelerate(nn.Linear(32, outputs, bias=False), weights="int8")
    before = layer.weight.clone()
    for tensor in layer.state_dict().values():
        assert tensor.zero_().untyped_storage().nbytes() == tensor.nbytes
    assert torch.equal(layer.weight, before)
