"""A rewired layer's values are not in row-major order. All that reads or averages them knows."""

import copy
import io
import pickle

import fuzz
import numpy as np
import pytest
import torch
from exact import Draw
from torch import nn
from torch.optim import swa_utils
from torch.testing import assert_close
from versions import needs_torchscript

import tilemul as tm
import tilemul.torch as tt

UPDATE = swa_utils.AveragedModel.update_parameters


def new_layer():
    return tt.BlockSparseLinear(62, 63, density=0.25, block=4)


def training(layer, steps=7, **options):
    """Pauses after each step."""
    optimizer = torch.optim.AdamW(layer.parameters(), 0.01)
    rewiring = tt.Rewiring(layer, optimizer, every=2, **options)
    for step in range(steps):
        (layer(torch.randn(6, 62)) - 1).square().sum().backward()
        optimizer.step(), optimizer.zero_grad(), rewiring.step()
        yield step


def dense(layout, values):
    matrix = torch.zeros(64, 64)
    for row, col, block in zip(layout.rows, layout.cols, values.detach(), strict=True):
        matrix[4 * row : 4 * row + 4, 4 * col : 4 * col + 4] = block
    return matrix[:63, :62]


@pytest.fixture
def rewired():
    list(training(layer := new_layer(), until=6))
    assert layer.layout.rows.tolist() != sorted(layer.layout.rows)
    return layer


@torch.no_grad()
def test_its_layout_and_values_serve_every_function(rewired, tmp_path):
    layout, values, x = rewired.layout, rewired.values.detach(), torch.randn(5, 62)
    weight, w = dense(layout, values), tm.BlockSparse(layout, values.numpy())
    assert_close(rewired(x), x @ weight.T + rewired.bias)
    for function in tt.sparse_matmul, torch.compile(tt.sparse_matmul, backend="eager"):
        assert_close(function(x, values, layout, transpose=True), x @ weight.T)
    sampled = tt.sampled_matmul(weight, torch.eye(62), layout)
    assert_close(dense(layout, sampled), weight)
    assert np.shares_memory(w.values, values.numpy())
    w.save(tmp_path / "w")
    ordered = tm.Layout(layout.mask, 4, layout.shape)
    assert ordered != layout == pickle.loads(pickle.dumps(layout))
    for same in (
        *(w, w.T.T, w.prune(1), w.with_layout(ordered), (w + w.with_layout(ordered)) / 2),
        *(tm.BlockSparse.load(tmp_path / "w"), copy.deepcopy(w)),
        *(tm.BlockSparse.from_scipy(w.to_scipy()), tm.BlockSparse.from_torch(w.to_torch())),
    ):
        assert np.array_equal(same.to_dense(), weight)
    assert np.array_equal(w.T.to_dense(), weight.T)
    assert np.array_equal(w.diagonal(), weight.diagonal())


@pytest.mark.parametrize("init", ["identity", "orthogonal"])
def test_it_is_initialised_as_an_ordered_one(rewired, init):
    twin = tt.BlockSparseLinear(62, 63, layout=tm.Layout(rewired.layout.mask, 4, (63, 62)))
    for layer in rewired, twin:
        torch.manual_seed(1)
        layer.reset_parameters(init)
    assert torch.equal(rewired.to_dense(), twin.to_dense())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "way", ["export", "strict export", pytest.param("trace", marks=needs_torchscript)]
)
def test_a_saved_program_keeps_the_index_among_its_buffers(rewired, way):
    x, file, other = torch.randn(5, 62), io.BytesIO(), new_layer()
    if way == "trace":
        torch.jit.save(torch.jit.trace(rewired, x), file)
        program = torch.jit.load(io.BytesIO(file.getvalue()))
    else:
        torch.export.save(torch.export.export(rewired, (x,), strict="strict" in way), file)
        program = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert_close(program(x), rewired(x))
    program.load_state_dict(other.state_dict(), strict=False)
    assert_close(program(x), other(x))


@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize("kind", ["mean", "foreach mean", "ema", "foreach ema", "lerp"])
@pytest.mark.parametrize("fraction", [0, 0.3])
def test_an_averaged_model_follows_the_blocks(kind, use_buffers, fraction):
    options = {
        "foreach mean": {"multi_avg_fn": swa_utils.get_swa_multi_avg_fn()},
        "ema": {"avg_fn": swa_utils.get_ema_avg_fn(0.9)},
        "foreach ema": {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.9)},
        "lerp": {"avg_fn": lambda mine, theirs, _: mine.lerp(theirs, 0.1)},
    }.get(kind, {})
    layer, expected, x = new_layer(), 0, torch.randn(5, 62)
    average = swa_utils.AveragedModel(layer, use_buffers=use_buffers, **options)
    for step in training(layer, fraction=fraction):
        share = 0.1 if step and "mean" not in kind else 1 / (step + 1)
        expected = (1 - share) * expected + share * layer.values.detach()
        average.update_parameters(layer)
        assert_close(average(x), x @ dense(layer.layout, expected).T + average.module.bias)
    assert average.module.geometry.tolist() == [1, 63, 62]
    assert swa_utils.AveragedModel.update_parameters is UPDATE


@pytest.mark.parametrize("way", ["copy", "in place", "load", "a dict of its own"])
def test_an_average_of_state_dicts_follows_the_blocks(way):
    layer = new_layer()
    average, expected = copy.deepcopy(layer), layer.values.detach().clone()
    held = copy.deepcopy(layer.state_dict())
    for _ in training(layer):
        expected = 0.9 * expected + 0.1 * layer.values.detach()
        theirs, mine = layer.state_dict(), held if "own" in way else average.state_dict()
        for key in theirs:
            if way == "in place":
                mine[key].mul_(0.9).add_(theirs[key], alpha=0.1)
            elif way == "copy":
                mine[key].copy_(0.9 * mine[key] + 0.1 * theirs[key])
            else:
                mine[key] = 0.1 * theirs[key] + 0.9 * mine[key]
        if way not in ("copy", "in place"):
            average.load_state_dict(mine)
        assert_close(average.to_dense(), dense(layer.layout, expected))


def test_an_average_of_files_needs_equal_blocks():
    layer, states = new_layer(), []
    for _ in training(layer, 4):
        torch.save(layer.state_dict(), file := io.BytesIO())
        states.append(torch.load(io.BytesIO(file.getvalue()), weights_only=True))

    def mean(a, b):
        return {key: 0.3 * a[key] + 0.7 * b[key] for key in a}

    layer.load_state_dict(mean(*states[1:3]))
    assert torch.equal(layer.index, states[1]["index"])
    with pytest.raises(RuntimeError, match="average of states whose blocks differ"):
        layer.load_state_dict(mean(*states[2:]))


def test_arithmetic_on_an_index_is_ordinary():
    index, other = new_layer().index, new_layer().index
    a, b = index.numpy().copy(), other.numpy().copy()
    assert np.array_equal(index * 4 + other / 2, a * 4 + b / 2)
    index += 1
    assert np.array_equal(index.copy_(2 * index), 2 * a + 2)


def test_an_average_of_a_shrinking_layer_needs_its_layout():
    layer, expected = new_layer(), 0
    average, careless = (swa_utils.AveragedModel(layer) for _ in range(2))
    for step in training(layer, target_density=0.1):
        stays = dense(layer.layout, torch.ones_like(layer.values))
        expected = (step * expected * stays + dense(layer.layout, layer.values)) / (step + 1)
        average.module.layout = layer.layout
        average.update_parameters(layer)
        assert_close(average.module.to_dense(), expected)
    with pytest.raises(RuntimeError, match="size"):
        careless.update_parameters(layer)


def test_shadow_tensors_and_a_bare_copy_keep_the_accuracy():
    labels = torch.arange(400) % 10
    x = torch.randn(10, 32)[labels] + torch.randn(400, 32)
    sparse = [tt.BlockSparseLinear(n, 64, density=0.3, block=4) for n in (32, 64)]
    model = nn.Sequential(sparse[0], nn.ReLU(), sparse[1], nn.ReLU(), nn.Linear(64, 10))
    optimizer, average = torch.optim.Adam(model.parameters(), 0.01), copy.deepcopy(model)
    rewiring = tt.Rewiring(model, optimizer, every=50, until=150)
    for _ in range(170):
        nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step(), optimizer.zero_grad(), rewiring.step()
        for mine, theirs in zip(average.parameters(), model.parameters(), strict=True):
            mine.data.lerp_(theirs.data, 0.02)
    with_shadows = torch.func.functional_call(model, dict(average.named_parameters()), x)
    for logits in with_shadows, average(x):
        assert (logits.argmax(1) == labels).float().mean() > 0.95


@pytest.mark.parametrize("seed", range(15))
def test_random_lives(seed):
    fuzz.check(fuzz.layers.against_a_masked_twin, Draw(seed, 5000))
