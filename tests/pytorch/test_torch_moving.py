"""What else holds a layer's blocks when they move: state dicts, averages, optimizers, shards."""

import copy
import io
import sys

import pytest
import torch
import torch.distributed as dist
from isolated import isolated
from torch import nn
from torch.optim import swa_utils

import tilemul.torch as tt

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def new_layer(**options):
    return tt.BlockSparseLinear(62, 64, **{"density": 0.25, "block": 4, "gated": True} | options)


def learn(model, optimizer):
    (model(torch.randn(6, 62)) - 1).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def start(model, **options):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    return optimizer, tt.Rewiring(model, optimizer, **{"every": 1} | options)


def stored(layer):
    block = torch.ones(layer.layout.block)
    return torch.kron(torch.tensor(layer.layout.mask), block)[:, : layer.in_features]


@pytest.mark.parametrize("change", ["rewire", "prune", "load", "assign a layout"])
@pytest.mark.parametrize("memory", ["own", "flat", "shared"])
def test_a_held_state_dict_is_the_old_layer_or_the_new(change, memory):
    layer = new_layer()
    if memory == "flat":
        flat = nn.utils.parameters_to_vector(layer.parameters()).detach()
        nn.utils.vector_to_parameters(flat, layer.parameters())
    elif memory == "shared":
        layer.share_memory()
    optimizer, rewiring = start(layer, target_density=0.1 if change == "prune" else None)
    learn(layer, optimizer)
    state, old, address = layer.state_dict(), layer.to_dense(), layer.values.data_ptr()
    moments = optimizer.state_dict()["state"][0]
    objects = layer.state_dict(keep_vars=True)
    old_moment = moments["exp_avg"].clone()
    if change == "load":
        layer.load_state_dict(new_layer().state_dict())
    elif change == "assign a layout":
        layer.layout = new_layer().layout
    else:
        rewiring.step()
    new, restored = layer.to_dense(), new_layer()
    assert not torch.equal(new, old) and torch.equal(moments["exp_avg"], old_moment)
    x = torch.randn(3, 62)
    torch.testing.assert_close(layer(x), x @ new.T + layer.bias)
    stays = memory != "own" and change != "prune"  # where others rely on the address
    assert (layer.values.data_ptr() == address) == stays
    restored.load_state_dict(state)
    assert torch.equal(restored.to_dense(), new if stays else old)
    restored.load_state_dict(objects)
    assert torch.equal(restored.to_dense(), new)


def test_a_state_dict_from_before_the_values_were_flattened():
    layer = new_layer()
    state, old = layer.state_dict(), layer.to_dense()
    flat = nn.utils.parameters_to_vector(layer.parameters()).detach()
    nn.utils.vector_to_parameters(flat, layer.parameters())
    layer.layout = new_layer().layout
    layer.load_state_dict(state)
    assert torch.equal(layer.to_dense(), old)


def test_a_load_mends_a_damaged_index():
    layer = new_layer()
    state, old = copy.deepcopy(layer.state_dict()), layer.to_dense()
    layer.index.zero_()
    layer.load_state_dict(state)
    assert torch.equal(layer.to_dense(), old)


def test_assigning_a_layout():
    layer, layout = new_layer(), new_layer(density=0.5).layout
    old = layer.to_dense()
    layer.layout = layout
    assert layer.layout == layout and torch.equal(layer.to_dense(), old * stored(layer))
    with pytest.raises(ValueError, match="block"):
        layer.layout = new_layer(block=8).layout
    assert layer.layout == layout


@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize("kind", ["mean", "foreach mean", "ema", "by hand"])
@pytest.mark.parametrize("options", [{}, {"target_density": 0.1}, {"fraction": 0}])
def test_an_average_keeps_blocks_in_their_places(kind, use_buffers, options):
    model = nn.Sequential(layer := new_layer(gated=False))
    optimizer, rewiring = start(model, every=2, **options)
    functions = {
        "foreach mean": swa_utils.get_swa_multi_avg_fn(),
        "ema": swa_utils.get_ema_multi_avg_fn(0.9),
    }
    average = swa_utils.AveragedModel(
        model, multi_avg_fn=functions.get(kind), use_buffers=use_buffers
    )
    expected = 0
    for step in range(7):
        learn(model, optimizer)
        rewiring.step()
        weight = 0.1 if step and kind in ("ema", "by hand") else 1 / (step + 1)
        expected = (1 - weight) * expected * stored(layer) + weight * layer.to_dense().detach()
        if kind == "by hand":
            average.module[0].layout = layer.layout
            average.module[0].values.data.lerp_(layer.values.data, weight)
        else:
            average.update_parameters(model)
        torch.testing.assert_close(average.module[0].to_dense(), expected)
    assert average.module[0].geometry.tolist() == layer.geometry.tolist() == [1, 64, 62]


@pytest.mark.parametrize("origin", ["copied", "copied and loaded", "loaded", "a sibling"])
def test_an_average_that_ignores_the_layout_gets_one_warning(origin):
    layer = new_layer()
    average = new_layer() if origin == "loaded" else copy.deepcopy(layer)
    if "loaded" in origin:
        average.load_state_dict(layer.state_dict())
    layer = copy.deepcopy(layer) if origin == "a sibling" else layer
    optimizer, rewiring = start(layer)
    learn(layer, optimizer), rewiring.step()  # the average starts late
    with pytest.warns(UserWarning, match="unrelated blocks") as caught:
        for _ in range(3):
            learn(layer, optimizer)
            average.values.data.lerp_(layer.values.data, 0.1)
            rewiring.step()
    assert [warning.filename for warning in caught] == [__file__]


def test_snapshots_and_twins_get_none():
    layer = new_layer()
    snapshot, refreshed, twin, *others = (copy.deepcopy(layer) for _ in range(6))
    others[0].to("meta"), others[1].bfloat16().float(), others[2].reset_parameters()
    first, (optimizer, rewiring) = layer.to_dense(), start(layer)
    twins_optimizer = torch.optim.SGD(twin.parameters(), 0.01)
    snapshot.double()
    for _ in range(3):
        learn(layer, optimizer), learn(twin, twins_optimizer)
        refreshed.load_state_dict(layer.state_dict())
        rewiring.step()
    assert torch.equal(snapshot.float().to_dense(), first)
    torch.save([layer, twin, rewiring], io.BytesIO())


@pytest.mark.parametrize("kind", ["AdamW", "Adafactor", "Adagrad", "Rprop"])
@pytest.mark.parametrize("other", [{"block": 8}, {"block": (2, 4)}, {"density": 0.5}])
def test_a_checkpoint_of_other_blocks_under_a_live_rewiring(kind, other):
    layer, saved = new_layer(), new_layer(**other)
    optimizer = getattr(torch.optim, kind)(layer.parameters(), 0.01)
    rewiring = tt.Rewiring(layer, optimizer, every=2)
    learn(layer, optimizer), rewiring.step()
    stale = rewiring.state_dict()
    layer.load_state_dict(saved.state_dict())
    learn(layer, optimizer), rewiring.step()
    assert layer.layout != saved.layout and layer.values.shape == saved.values.shape
    if "block" in other:
        with pytest.raises(ValueError, match="block size"):
            rewiring.load_state_dict(stale)


@pytest.mark.parametrize("order", ["no optimizer", "optimizer first", "model first"])
def test_moments_stay_with_their_blocks_in_a_rollback(order):
    def moments():
        twin = new_layer(density=None, layout=layer.layout)
        twin.values.data = optimizer.state[layer.values]["exp_avg"]
        return twin.to_dense()

    layer = new_layer()
    optimizer, rewiring = start(layer)
    learn(layer, optimizer), rewiring.step()
    saved, then = copy.deepcopy((layer.state_dict(), optimizer.state_dict())), moments()
    learn(layer, optimizer), rewiring.step()
    now, loads = moments(), list(zip((layer, optimizer), saved, strict=True))
    for target, state in {"no optimizer": loads[:1], "model first": loads}.get(order, loads[::-1]):
        target.load_state_dict(state)
    assert torch.equal(moments(), now * stored(layer) if order == "no optimizer" else then)


def test_training_goes_on_after_changes_in_inference_mode():
    layer, saved = new_layer(), new_layer(block=8).state_dict()
    optimizer, rewiring = start(layer)
    for change in rewiring.step, lambda: layer.load_state_dict(saved), rewiring.step:
        learn(layer, optimizer)
        old = layer.layout
        with torch.inference_mode():
            change()
        assert layer.layout != old
    learn(layer, optimizer)


def test_a_deep_copy_asks_a_subclass_for_its_state():
    class Noted(tt.BlockSparseLinear):
        def __getstate__(self):
            return {**super().__getstate__(), "note": "copied"}

    layer = Noted(4, 4)
    assert copy.deepcopy(layer).note == "copied"
    nn.utils.parametrize.register_parametrization(layer, "bias", nn.Tanh())
    assert torch.equal(copy.deepcopy(layer).bias, layer.bias)


def test_values_that_the_optimizer_has_lost_or_two_layers_share():
    layer = new_layer()
    rewiring = start(layer)[1]
    layer.load_state_dict(new_layer().state_dict(), assign=True)
    with pytest.raises(RuntimeError, match="no longer trains"):
        rewiring.step()
    tied = nn.ModuleList([layer, new_layer(density=None, layout=layer.layout)])
    tied[1].values = layer.values
    with pytest.raises(ValueError, match="shares"):
        start(tied)


def shard(folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
    from torch.distributed.optim import ZeroRedundancyOptimizer

    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=0, world_size=1)
    for wrap in [
        lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (1,))),
        lambda model: FullyShardedDataParallel(model, device_id=torch.device("cpu")),
        lambda model: FullyShardedDataParallel(
            model, device_id=torch.device("cpu"), use_orig_params=True
        ),
    ]:
        plain, x = nn.Sequential(new_layer()), torch.randn(3, 62)
        model = wrap(copy.deepcopy(plain))
        assert "density=0.25" in repr(model)
        torch.testing.assert_close(model(x), plain(x))
        learn(model, torch.optim.AdamW(model.parameters()))
        with pytest.raises(NotImplementedError, match="FSDP"):
            start(model)

    layer, results = new_layer(), []
    for is_sharded in False, True:
        torch.manual_seed(0)
        parameters = (model := copy.deepcopy(layer)).parameters()
        optimizer = (
            torch.optim.AdamW(parameters)
            if not is_sharded
            else ZeroRedundancyOptimizer(
                parameters, torch.optim.AdamW, parameters_as_bucket_view=True, lr=1e-3
            )
        )
        rewiring = tt.Rewiring(model, optimizer, every=2)
        for _ in range(5):
            learn(model, optimizer), rewiring.step()
        results.append(model.to_dense())
    torch.testing.assert_close(*results)
    dist.destroy_process_group()


@pytest.mark.slow
def test_sharded_layers_train_but_cannot_be_rewired(tmp_path):
    isolated(shard, str(tmp_path), GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
