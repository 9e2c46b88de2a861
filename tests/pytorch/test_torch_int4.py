"""`tt.accelerate(model, weights="int4", calibration=batches)`."""

import copy
from pathlib import Path

import pytest
import torch
from test_torch_int8 import CLOSE, TOKENS, pickled, size_of, tied, with_rounded_weights
from torch import nn
from torch.testing import assert_close

import tilemul.torch as tt

FORMAT_1 = Path(__file__).with_name("format-1")


def int4(model, calibration, **options):
    return tt.accelerate(copy.deepcopy(model), weights="int4", calibration=calibration, **options)


def correlated(rows, features):
    return torch.randn(rows, 12) @ torch.randn(12, features) + 0.3 * torch.randn(rows, features)


def error(model, plain, x):
    return (model(x) - plain(x)).norm() / plain(x).norm()


@pytest.mark.parametrize("inputs", [33, 96, 300])
def test_it_beats_rounding_to_the_nearest(inputs):
    plain, (seen, held_out) = (
        nn.Linear(inputs, 50, bias=False),
        correlated(2000, inputs).split(1000),
    )
    nearest = copy.deepcopy(plain)
    for block in nearest.weight.data.split(32, 1):
        scale = block.abs().amax(1, True) / 7.5
        block.copy_(((block / scale - 0.5).round() + 0.5) * scale)
    assert error(int4(plain, seen), plain, held_out) < 0.55 * error(nearest, plain, held_out)


@pytest.mark.parametrize("inputs", [1, 31, 64, 77])
def test_its_state_is_as_the_manual_says(inputs):
    layer = int4(nn.Linear(inputs, 19), torch.randn(99, inputs))
    state = layer.state_dict()
    assert state["int4_format"].tolist() == [1]
    assert state["int4_values"].shape == (19, (inputs + 1) // 2)
    expected = [
        [((row[i // 2] >> 4 * (i % 2) & 15) - 8) * scales[i // 32] for i in range(inputs)]
        for row, scales in zip(
            state["int4_values"].tolist(), state["int4_scales"].tolist(), strict=True
        )
    ]
    assert (
        layer(torch.eye(inputs))
        .T.sub(layer.bias[:, None])
        .allclose(torch.tensor(expected), atol=1e-6)
    )
    assert layer.weight.tolist() == expected


def test_its_size():
    plain = nn.Linear(256, 100, bias=False)
    assert size_of(int4(plain, torch.randn(9, 256))) < 0.142 * size_of(plain)


def test_vocabularies_and_layers_that_never_run_get_int8():
    class Partly(nn.Sequential):
        def forward(self, tokens):
            return self[3](self[1](self[0](tokens)))

    model = int4(Partly(*tied(), nn.Linear(9, 9)), TOKENS)
    assert [model[i].weight.format for i in (0, 1, 3, 4)] == ["int8", "int4", "int8", "int8"]
    assert model[0].weight is model[3].weight
    assert "1 of 3 dense layers have int4 weights.\n2 of 3 dense" in tt.report(model)


@pytest.mark.parametrize("of_inputs", [2.0**-68, 1, 2.0**62])
@pytest.mark.parametrize("of_weights", [2.0**-90, 2.0**100])
def test_the_scale_of_the_numbers_does_not_matter(of_inputs, of_weights):
    plain, x = nn.Linear(70, 30, bias=False), correlated(200, 70)
    expected = int4(plain, x).weight * of_weights
    plain.weight.data *= of_weights
    assert torch.equal(int4(plain, x * of_inputs).weight, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_zeros_and_the_largest_weights(dtype):
    plain = nn.Linear(64, 3, bias=False, dtype=dtype)
    largest = min(torch.finfo(dtype).max, 1e37)
    plain.weight.data[0], plain.weight.data[1, :32], plain.weight.data[2, 5] = 0, 0, largest
    for x in torch.zeros(1, 64), torch.randn(40, 64):
        weight = int4(plain, x.to(dtype)).weight.double()
        assert not weight[0].any()
        assert not weight[1, :32].any()
        assert weight[2, 5].item() == pytest.approx(largest, rel=0.02)


def by_state(model):
    other = tt.accelerate(tied(), weights="int8")
    other.load_state_dict(pickled(model.state_dict()))
    return other


@pytest.mark.parametrize("restore", [copy.deepcopy, pickled, by_state])
def test_it_comes_back_exactly(restore):
    model = int4(tied(), TOKENS)
    other = restore(model)
    assert torch.equal(other(TOKENS), model(TOKENS))
    assert tt.report(other) == tt.report(model)
    assert_close(with_rounded_weights(other)(TOKENS), model(TOKENS), **CLOSE)


def test_stored_files_load():
    saved = torch.load(FORMAT_1 / "int4.pt", weights_only=False)
    fresh = tt.accelerate(tied(), weights="int8")
    fresh.load_state_dict(saved["state"])
    for model in fresh, saved["model"]:
        assert model[1].weight.format == "int4"
        assert_close(model(TOKENS), saved["result"], **CLOSE)


def test_tracers():
    model = int4(tied(), TOKENS)
    assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(TOKENS), model(TOKENS))
    assert_close(torch.export.export(model, (TOKENS,)).module()(TOKENS), model(TOKENS))


def test_bad_calibration_leaves_the_model_as_it_was():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), torch.randn(5, 8)
    model[0].bias.data[0] = torch.inf
    for options, message in [
        ({"weights": "int4"}, "needs calibration"),
        ({"weights": "int4", "calibration": []}, "no batches"),
        ({"weights": "int8", "calibration": x}, "serves only"),
        ({"weights": "int4", "calibration": x}, "inputs of 1 have a NaN or an infinity"),
    ]:
        with pytest.raises(ValueError, match=message):
            tt.accelerate(model, **options)
        assert tt.report(model).startswith("0 of 2")
        assert model.training


@pytest.mark.parametrize("convert", [int4, lambda model, x: tt.sparsify(model, 0.5, calibration=x)])
def test_a_layer_too_wide_for_the_memory_is_refused(convert):
    model = nn.Sequential(nn.Linear(1 << 20, 1))
    with pytest.raises(MemoryError, match="1,048,576 inputs of 0 takes at least 17,592 GB"):
        convert(model, torch.ones(1, 1 << 20))


class Block(nn.Module):
    calls = 0

    def __init__(self):
        super().__init__()
        self.first, self.twin, self.last = (nn.Linear(32, 32) for _ in range(3))

    def forward(self, x, notes):
        Block.calls += 1
        notes.append(x.mean())
        return x + self.last(self.first(x).tanh() * self.twin(x))


class Stack(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.blocks, self.between = nn.ModuleList(Block() for _ in range(8)), between

    def forward(self, x):
        results, notes = [], []
        for block in self.blocks:
            results.append(x := block(x, notes))
            x = self.between(x, results, notes)
        return x


@pytest.mark.parametrize(
    ("between", "most_calls"),
    [
        (lambda x, results, notes: x, 50),
        (lambda x, results, notes: x.mul_(0.9), 50),
        (lambda x, results, notes: x + results[1] if len(results) == 5 else x, 120),
        (lambda x, results, notes: x + sum(notes), 120),
    ],
    ids=["chain", "in place", "skip connection", "side effects"],
)
def test_skipping_finished_blocks_changes_nothing(between, most_calls, monkeypatch):
    model, x, Block.calls = Stack(between), torch.randn(100, 32), 0
    found = int4(model, x).state_dict()
    assert Block.calls < most_calls
    monkeypatch.setattr("tilemul.torch._fusion._blocks.repeated_blocks", lambda model: [])
    monkeypatch.setattr(
        "tilemul.torch._training._calibration.Calibration._note_twin", lambda *_: None
    )
    assert_close(found, int4(model, x).state_dict(), rtol=0, atol=0)
