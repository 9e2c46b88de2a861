"""`tt.accelerate(model, weights="int8")`."""

import copy
import io
from pathlib import Path

import fuzz
import pytest
import torch
from exact import Draw
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from versions import HAS_TORCHSCRIPT

import tilemul.torch as tt
from tilemul import _native

FORMAT_1 = Path(__file__).with_name("format-1")
CLOSE = {"rtol": 0, "atol": 3e-4}


def int8(model, **options):
    return tt.accelerate(copy.deepcopy(model), weights="int8", **options)


def with_rounded_weights(model):
    return tt.densify(copy.deepcopy(model))


def size_of(model):
    return sum(tensor.nbytes for tensor in model.state_dict().values())


def tied():
    model = nn.Sequential(nn.Embedding(50, 40), nn.Linear(40, 40), nn.Tanh(), nn.Linear(40, 50))
    model[0].weight = model[3].weight
    return model


TOKENS = torch.arange(21).view(3, 7)


@pytest.mark.kernels
@pytest.mark.parametrize(("budget", "count"), [(300, 100), (200_000, 30)])
def test_random_cases(budget, count):
    for seed in range(count):
        fuzz.check(fuzz.tensors.quantized_layer, Draw(seed, budget))


@pytest.mark.parametrize("inputs", [1, 31, 32, 33, 200])
def test_each_quantization_block_is_rounded_on_its_own_scale(inputs):
    plain = nn.Linear(inputs, 9, bias=False)
    sizes = (10.0 ** torch.randint(-20, 20, (9, 7))).repeat_interleave(32, 1)[:, :inputs]
    plain.weight.data *= sizes
    plain.weight.data[3] = 0
    found = int8(plain)(torch.eye(inputs)).T
    for ours, theirs in zip(found.split(32, 1), plain.weight.split(32, 1), strict=True):
        assert ((ours - theirs).abs() <= theirs.abs().amax(1, True) / 250).all()
    assert torch.equal(found, with_rounded_weights(int8(plain)).weight)


def test_the_size_with_a_tied_embedding():
    model = nn.Sequential(nn.Embedding(300, 100), nn.Linear(100, 100), nn.Linear(100, 300, False))
    model[0].weight = model[2].weight
    assert size_of(int8(model)) < 0.28 * sum(each.nbytes for each in model.parameters())


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("side", [64, 128])
def test_an_input_disturbs_only_its_own_quantization_block_and_row(rows, side):
    plain = nn.Linear(side, side, bias=False)
    plain.weight.data[:, :32] = 0
    layer, x = int8(plain), torch.randn(rows + 1, side)
    expected = layer(x)
    x[:, :32] *= 1e20
    assert torch.equal(layer(x), expected)
    assert_close(layer(x * 2.0**-90) * 2.0**90, expected)
    assert not layer(x * 0).any()
    for bad in torch.nan, torch.inf, -torch.inf:
        x[0, 40] = bad
        assert_close(layer(x)[0], with_rounded_weights(layer)(x)[0], equal_nan=True)
        assert torch.equal(layer(x)[1:], expected[1:])


@pytest.mark.parametrize(("rows", "outputs"), [(2, 128), (20, 127), (20, 8000)])
def test_few_rows_small_layers_and_vocabularies_keep_15_bits(rows, outputs):
    layer, x = int8(nn.Linear(128, outputs)), torch.randn(rows, 128)
    assert_close(layer(x), with_rounded_weights(layer)(x), **CLOSE)


class WithHead(nn.Sequential):
    """It names its head as Hugging Face's models do."""

    def get_output_embeddings(self):
        return self[1]


@pytest.mark.parametrize("restore", [lambda x: x, copy.deepcopy, lambda x: pickled(x)])
@pytest.mark.parametrize("is_tied", [False, True])
def test_a_head_keeps_15_bits_whatever_its_shape(is_tied, restore):
    layers = nn.Embedding(200, 128), nn.Linear(128, 200)
    if is_tied:
        layers[0].weight = layers[1].weight
    model, x = (
        restore(int8((nn.Sequential if is_tied else WithHead)(*layers))),
        torch.randn(20, 128),
    )
    assert_close(model[1](x), with_rounded_weights(model)[1](x), **CLOSE)


@pytest.mark.parametrize("activation", [None, "relu", "gelu", "silu"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_linear_applies_an_activation_without_a_floating_point_weight(activation, dtype):
    layer, x = int8(nn.Linear(100, 300, dtype=dtype)), torch.randn(6, 100, dtype=dtype)

    def ours(x):
        return tt.linear(x, layer.weight, layer.bias, activation=activation)

    def theirs(x):
        y = functional.linear(x, layer.weight.clone(), layer.bias)
        return getattr(functional, activation)(y) if activation else y

    for function in ours, torch.compile(ours, backend="eager", fullgraph=True):
        with torch.no_grad(), torch.profiler.profile(profile_memory=True) as profile:
            found = function(x)
        assert_close(found, theirs(x), **CLOSE)
        largest = max(event.self_cpu_memory_usage for event in profile.events())
        assert (largest < 100 * 300) == (dtype is torch.float32)
    slopes = [torch.autograd.grad(f(x.requires_grad_()).square().sum(), x) for f in (ours, theirs)]
    assert_close(*slopes, rtol=0, atol=3e-3)


def worst_row(layer, x):
    expected = with_rounded_weights(layer).double()(x.double())
    return ((layer(x) - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


@pytest.mark.kernels
@pytest.mark.parametrize("outlier", [8, 15, 100, 1000, 3e4])
@pytest.mark.parametrize(("inputs", "outputs"), [(128, 128), (2100, 300), (40, 20), (160, 8000)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_each_row_stays_close_beside_outliers(outlier, inputs, outputs, dtype):
    plain = nn.Linear(inputs, outputs, bias=False, dtype=dtype)
    plain.weight.data[:, ::32] /= outlier
    layer = int8(plain)
    for rows in 1, 4, 5, 37:
        x = torch.randn(rows, inputs, dtype=dtype)
        x[::2, ::32] = outlier
        assert worst_row(layer, x) < 0.03


@pytest.mark.parametrize("rows", [1, 20])
def test_a_sum_that_cancels_stays_close(rows):
    plain = nn.Linear(256, 128, bias=False)
    plain.weight.data[:, 1::2] = -plain.weight.data[:, ::2]
    for mean in 30, 3000:
        assert worst_row(int8(plain), mean + torch.randn(rows, 256)) < 0.03


@pytest.mark.kernels
@pytest.mark.parametrize("size", [2e38, 1e33, 1e-36])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 9])
def test_extreme_inputs(size, dtype, rows):
    layer = int8(nn.Linear(128, 128, bias=False, dtype=dtype))
    assert worst_row(layer, (size * (torch.rand(rows, 128) - 0.5)).to(dtype)) < 0.03


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("is_cast_later", [False, True])
def test_the_largest_weights_stay_finite(dtype, is_cast_later):
    plain = nn.Linear(1, 40, bias=False, dtype=torch.float32 if is_cast_later else dtype)
    weights = torch.finfo(dtype).max * torch.linspace(-1, -0.99, 40, dtype=torch.float64)[:, None]
    plain.weight.data.copy_(weights.to(dtype))
    layer = int8(plain).to(dtype)
    for found in layer(torch.ones(1, 1, dtype=dtype)).T, with_rounded_weights(layer).weight:
        assert_close(found.double(), plain.weight.double(), rtol=1 / 125, atol=0)


@pytest.mark.parametrize("size", [1e-60, 1e60])
def test_weights_beyond_the_scales_are_refused(size):
    plain = nn.Linear(4, 4, dtype=torch.float64)
    plain.weight.data *= size
    with pytest.raises(ValueError, match="beyond the range"):
        int8(plain)


def test_the_bits_do_not_depend_on_the_threads():
    layer, x, threads = int8(nn.Linear(300, 200)), torch.randn(100, 300), torch.get_num_threads()
    x[::3, 5] = torch.logspace(0, 6, 34)
    layer.weight[:, 5] = 0

    def both(count):
        torch.set_num_threads(count)
        y = layer(x.requires_grad_())
        return torch.cat([y, *torch.autograd.grad(y, x, y)], 1)

    try:
        results = [both(count) for count in (1, 2, 5)]
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_a_cast_leaves_the_weights_alone(dtype):
    model = int8(tied())
    cast = copy.deepcopy(model).to(dtype)
    assert cast(TOKENS).dtype == cast[0].weight.dtype == dtype
    assert_close(cast(TOKENS).float(), model(TOKENS), rtol=0, atol=0.02)
    assert torch.equal(cast.float()[1].weight, model[1].weight)


@pytest.mark.kernels
@pytest.mark.parametrize("kind", ["usual", "outliers", "uneven rows", "cancels"])
@pytest.mark.parametrize(("inputs", "outputs"), [(130, 200), (256, 2100)])
def test_each_row_of_the_gradient_stays_within_two_percent(kind, inputs, outputs):
    plain, upstream = nn.Linear(inputs, outputs), torch.randn(70, outputs)
    if kind == "outliers":  # which the weights ignore
        plain.weight.data[::32] /= 1000
        upstream[::2, ::32] *= torch.logspace(0, 3, 35)[:, None]
    elif kind == "uneven rows":  # the large weights get no gradient
        plain.weight.data[::32] *= 12
        upstream[::2, ::32] = 0
    elif kind == "cancels":
        plain.weight.data[1::2] = -plain.weight.data[::2]
        upstream += torch.logspace(-1, 2, 70)[:, None]
    layer, x = int8(plain), torch.zeros(70, inputs, requires_grad=True)
    (found,), expected = torch.autograd.grad(layer(x), x, upstream), upstream @ layer.weight
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < 0.02
    if kind == "usual" and {"vpmaddubsw", "vpdpbusd", "sdot"} & set(_native.dot_products()):
        assert errors.min() > 0.002 or _native.isa == "avx512"  # which may lack VNNI


def test_an_adapter_trains_over_it():
    layer, x = int8(nn.Linear(40, 30)), torch.randn(2, 3, 40)
    assert [name for name, x in layer.named_parameters() if x.requires_grad] == ["bias"]
    gradients = []
    for base in layer, with_rounded_weights(layer):
        adapter = torch.eye(40, requires_grad=True)
        (slope,) = torch.autograd.grad(base(x @ adapter).tanh().sum(), adapter, create_graph=True)
        gradients.append([slope, *torch.autograd.grad(slope.square().mean(), [adapter, base.bias])])
    assert_close(*gradients, rtol=0, atol=3e-3)


def test_transforms_tracers_and_autocast():
    model, x = int8(tied()), torch.randn(5, 40)
    layer, expected = model[1], model(TOKENS)
    for jacobian in torch.func.jacfwd, torch.func.jacrev:
        assert_close(jacobian(layer)(x[0]), layer.weight.clone())
    assert_close(torch.vmap(layer, 1)(x.T), layer(x))
    assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(TOKENS), expected)
    assert_close(torch.export.export(model, (TOKENS,)).module()(TOKENS), expected)
    for convert in (
        (torch.jit.script, lambda module: torch.jit.trace(module, x)) if HAS_TORCHSCRIPT else ()
    ):
        with pytest.raises(RuntimeError, match="TorchScript cannot hold"):
            convert(layer)
    values, scales, _ = (layer.state_dict()[f"int8_{x}"] for x in ("values", "scales", "format"))
    arguments = x.requires_grad_(), values, scales, layer.bias, False
    assert torch.equal(torch.ops.tilemul.int8_linear(*arguments), layer(x))
    torch.library.opcheck(torch.ops.tilemul.int8_linear, arguments)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(model(TOKENS), expected.bfloat16(), rtol=0, atol=0.02)


class Scaled(nn.Embedding):
    def forward(self, tokens):
        return 2 * super().forward(tokens)


class Reads(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.table, self.head = kind(1024, 64), nn.Linear(64, 1024)
        self.head.weight = self.table.weight

    def forward(self, tokens):
        weight = self.head.weight
        assert isinstance(weight, torch.Tensor)
        x = self.table(tokens) + functional.embedding(tokens, weight)
        return functional.linear(x.to(weight.dtype), weight) + self.head(x) / weight.shape[1]


@pytest.mark.parametrize("kind", [nn.Embedding, Scaled])
@pytest.mark.parametrize("way", ["compile", "export"])
def test_a_traced_model_widens_only_the_rows_that_it_reads(kind, way):
    model, token = int8(Reads(kind)), torch.tensor([5])
    if way == "compile":
        traced = torch.compile(model, backend="eager", fullgraph=True)
    else:
        traced = torch.export.export(model, (token,)).module()
    assert_close(traced(token), model(token))
    with torch.profiler.profile(profile_memory=True) as profile:
        traced(token)
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 1024 * 64


def test_a_traced_parent_may_use_the_weight_in_any_way():
    class Parent(nn.Sequential):
        def forward(self, x):
            return (
                x @ self[0].weight.T
                + (2 * self[0].weight)[:, 0]
                + torch.cat([self[0].weight])[0, 0]
            )

    model, x = int8(Parent(nn.Linear(40, 8))), torch.randn(3, 40)
    assert_close(torch.compile(model, backend="aot_eager", fullgraph=True)(x), model(x))
    assert_close(torch.export.export(model, (x,)).module()(x), model(x))


def test_a_compiled_parent_holds_the_weight_across_a_break_but_cannot_write_it():
    layer, x = int8(nn.Linear(40, 8)), torch.randn(3, 40)

    def read(x):
        weight = layer.weight
        torch._dynamo.graph_break()
        return x @ weight.T

    assert_close(torch.compile(read, backend="aot_eager")(x), read(x))
    with pytest.raises(RuntimeError, match="cannot be written in compiled code"):
        torch.compile(lambda: layer.weight.div_(2), backend="eager", fullgraph=True)()


def test_layers_that_train_in_a_frozen_model_stay_as_they_are():
    model = nn.Sequential(nn.Linear(40, 40), nn.Linear(40, 2, False), nn.Linear(2, 40, False))
    model[0].requires_grad_(False)
    assert tt.report(int8(model)).splitlines()[1:] == [
        "1 of 3 dense layers have int8 weights.",
        "Not 1, 2: it trains, and most other layers are frozen.",
    ]
    model.requires_grad_(True)[1].requires_grad_(False)
    assert tt.report(int8(model)).endswith("3 of 3 dense layers have int8 weights.")


def test_a_layer_that_is_asked_to_train_gets_a_weight_that_does():
    model = int8(tied())
    expected = model(TOKENS)
    model[1].requires_grad_()
    assert_close(model(TOKENS), expected, **CLOSE)
    model(TOKENS).sum().backward()
    assert model[1].weight.grad.any()
    assert "1 of 2 dense layers have int8 weights." in tt.report(model)


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def by_state(model, **options):
    other = int8(tied())
    other.load_state_dict(pickled(model.state_dict()), **options)
    return other


def onto_meta(model):
    with torch.device("meta"):
        other = int8(tied())
    other.to_empty(device="cpu").load_state_dict(model.state_dict())
    return other


@pytest.mark.parametrize(
    "restore", [copy.deepcopy, pickled, by_state, onto_meta, lambda x: by_state(x, assign=True)]
)
def test_it_comes_back_exactly_and_tied(restore):
    model = int8(tied())
    other = restore(model)
    assert torch.equal(other(TOKENS), model(TOKENS))
    assert tt.densify(other)[0].weight is other[3].weight
    assert_close(other(TOKENS), model(TOKENS), **CLOSE)
    assert [type(layer) for layer in other] == [type(layer) for layer in tied()]
    assert list(other.state_dict()) == list(tied().state_dict())


@pytest.mark.parametrize("widen", [tt.densify, nn.Module.requires_grad_])
def test_tied_layers_are_widened_together(widen):
    model = int8(tied())
    expected, weight = model(TOKENS), model[0].weight
    widen(model[3])
    assert model[0].weight is model[3].weight is weight
    assert type(weight) is nn.Parameter
    assert_close(model(TOKENS), expected, **CLOSE)
    assert type(tt.densify(model)[0]) is nn.Embedding


def test_stored_files_load():
    saved = torch.load(FORMAT_1 / "int8.pt", weights_only=False)
    fresh = int8(tied())
    fresh.load_state_dict(saved["state"])
    for model in fresh, saved["model"]:
        assert_close(model(TOKENS), saved["result"], **CLOSE)


def test_states_that_do_not_fit():
    layer = int8(nn.Linear(40, 8))
    before, state = layer.weight.clone(), int8(nn.Linear(40, 8)).state_dict()
    for bad, message in [
        ({**state, "int8_format": torch.tensor([2])}, r"format \[2\]"),
        ({"int8_values": state["int8_values"]}, "needs all of"),
        (nn.Linear(40, 8).state_dict(), "load it, then accelerate"),
        (int8(nn.Linear(41, 8)).state_dict(), r"shape \(8, 41\)"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(bad, strict=False)
        assert torch.equal(layer.weight, before)


def test_a_parent_reads_the_weight():
    layer, x = int8(nn.Linear(40, 8)), torch.randn(3, 40)
    weight = layer.weight
    assert (weight.shape, weight.dtype, weight.requires_grad) == ((8, 40), torch.float32, False)
    assert torch.equal(functional.linear(x, weight, layer.bias), layer(x))
    assert_close(x @ weight.T + layer.bias, layer(x), **CLOSE)
    assert weight.numpy().tolist() == weight.tolist() == weight.clone().tolist()
    for view in weight, weight[1:]:
        with pytest.raises(ValueError, match="read-only"):
            view.numpy()[0] = 0
    assert not weight.requires_grad_(False).requires_grad


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_the_fused_path_of_an_encoder_gives_way():
    plain = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).eval()
    model, x = int8(plain, filter=lambda name, _: "1.linear" in name), torch.randn(2, 5, 16)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    expected = with_rounded_weights(model)(x, src_key_padding_mask=padding)
    with torch.no_grad():
        assert_close(model(x, src_key_padding_mask=padding)[~padding], expected[~padding], **CLOSE)


def test_what_stays_as_it_is():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(5)), nn.Embedding(4, 4, max_norm=1))
    model[2].weight, model[4].weight = model[1].weight, model[5].weight
    tt.accelerate(model, weights="int8", filter=lambda name, _: name != "2")
    assert tt.report(tt.accelerate(model)).splitlines() == [
        "5 of 5 dense layers run on tilemul.",
        "2 of 5 dense layers have int8 weights.",
        "Not 1, 2: it was not chosen.",
        "Not 4: its weight is tied to a module that cannot read a quantized one.",
    ]


def test_bad_weights_and_inputs():
    model = tied()
    model[1].weight.data[3, 3] = torch.inf
    with pytest.raises(ValueError, match="weight of 1 has a NaN or an infinity"):
        tt.accelerate(model, weights="int8")
    assert tt.report(model).startswith("0 of 2")
    layer = int8(nn.Linear(40, 8))
    assert layer(torch.ones(2, 0, 40)).shape == (2, 0, 8)
    with pytest.raises(ValueError, match=r"shape \(3, 41\), but needs 40 features"):
        layer(torch.ones(3, 41))
    with pytest.raises(TypeError, match=r"input is torch\.int64"):
        layer(torch.ones(3, 40, dtype=torch.int64))
    for token in -1, 50:
        with pytest.raises(IndexError):
            int8(tied())(torch.tensor([token]))
