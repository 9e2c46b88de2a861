import copy
import io

import pytest
import torch
from torch import nn

import tilemul as tm
import tilemul.torch as tt


def small(**options):
    return tt.BlockSparseLinear(21, 13, **{"density": 0.5, "block": 4, **options})


@pytest.mark.parametrize("shape", [(21,), (0, 21), (2, 3, 21)])
@pytest.mark.parametrize("normalised", [False, True])
def test_the_layer_equals_its_dense_weight(shape, normalised):
    layer = small(gated=True, dtype=torch.float64)
    with torch.no_grad():
        layer.gate.normal_()[0] = 0
        weight = tm.BlockSparse(layer.layout, (layer.values * layer.gate[:, None, None]).numpy())
    if normalised:
        layer.weight_norm()
    torch.testing.assert_close(layer.to_dense(), torch.from_numpy(weight.to_dense()))
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    results = layer(x), nn.functional.linear(x, layer.to_dense(), layer.bias)
    torch.testing.assert_close(*results)
    inputs = x, *layer.parameters()
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), inputs) for y in results))


def test_weight_norm_fixes_each_outputs_norm():
    layer = small(density=1).weight_norm()
    with torch.no_grad():
        layer.values.mul_(7)
        layer.gain.fill_(2)
    torch.testing.assert_close(layer.to_dense().norm(dim=1), torch.full((13,), 2.0))


def test_initial_values_follow_each_outputs_fan_in():
    layout = tm.Layout([[1, 1, 1], [0, 0, 1], [0, 0, 0]], 64, (192, 144))
    layer = tt.BlockSparseLinear(144, 192, layout=layout)
    for tensor in (layer.to_dense(), layer.bias):
        largest = tensor.detach().abs().view(3, -1).amax(1)
        torch.testing.assert_close(largest, torch.tensor([1 / 12, 1 / 4, 0]), rtol=0.1, atol=0)


def test_identity_and_orthogonal():
    layer = small(density=1, block=(3, 5))
    layer.reset_parameters("identity")
    assert torch.equal(layer.to_dense(), torch.eye(13, 21))
    for layout in (layer.layout, tm.layouts.block_diagonal(22, 2, block=4)):
        layer = tt.BlockSparseLinear(*layout.shape[::-1], layout=layout)
        layer.reset_parameters("orthogonal")
        torch.testing.assert_close(
            layer.to_dense() @ layer.to_dense().T, torch.eye(layout.shape[0])
        )


def test_from_linear_keeps_the_strongest_blocks():
    linear = nn.Linear(10, 7)
    with torch.no_grad():
        linear.weight[4:, 8:] += 10
        linear.weight[:4, :4] -= 10
    layer = tt.BlockSparseLinear.from_linear(linear, density=1 / 3, block=4)
    assert layer.layout.mask.tolist() == [[True, False, False], [False, False, True]]
    assert torch.equal(layer.to_dense(), linear.weight * (linear.weight.abs() > 5))
    x = torch.randn(3, 10)
    torch.testing.assert_close(tt.BlockSparseLinear.from_linear(linear, 1.0, 4)(x), linear(x))


@pytest.mark.parametrize("through", ["weights_only", "safetensors"])
def test_a_state_loads_into_any_layout(through):
    saved, fresh = small(gated=True), small(gated=True, density=0.2, block=8)
    if through == "safetensors":
        safetensors = pytest.importorskip("safetensors.torch")
        state = safetensors.load(safetensors.save(saved.state_dict()))
    else:
        torch.save(saved.state_dict(), file := io.BytesIO())
        state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    x, optimizer = torch.randn(5, 21), torch.optim.SGD(fresh.parameters(), lr=0.1)
    old_graph = fresh(x).sum()
    old_graph.backward()
    fresh.load_state_dict(state)
    assert fresh.layout == saved.layout
    assert torch.equal(fresh(x), saved(x))
    fresh(x).sum().backward()
    optimizer.step()
    assert not torch.equal(fresh.values, saved.values)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"geometry": torch.tensor([1, 13, 22])}, r"\(13, 22\).*\(13, 21\)"),
        ({"geometry": torch.tensor([2, 13, 21])}, "format 2"),
        ({"index": torch.arange(24).view(2, 12)}, "out of range"),
        ({"index": torch.zeros(2, 12, dtype=torch.int64)}, "duplicate"),
        ({"values": torch.zeros(3, 4, 4)}, "12 blocks"),
    ],
)
def test_a_bad_state_changes_nothing(change, message):
    layer = small()
    before = layer.to_dense()
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(small().state_dict() | change)
    assert torch.equal(layer.to_dense(), before)


def test_copies_and_conversions():
    layer, x = small(), torch.randn(5, 21)
    assert torch.equal(copy.deepcopy(layer)(x), layer(x))
    torch.testing.assert_close(copy.deepcopy(layer).to(torch.float64)(x.double()).float(), layer(x))
    with torch.autocast("cpu", torch.bfloat16):
        half = layer(x)
    torch.testing.assert_close(half, layer(x).bfloat16(), atol=0.02, rtol=0.02)
    half.sum().backward()
    assert layer.values.grad.dtype == torch.float32
    empty = small(device="meta")
    assert empty(x.to("meta")).shape == (5, 13)
    layout = empty.layout
    assert empty.to_empty(device="cpu").layout == layout
    with torch.inference_mode():
        assert torch.equal(copy.deepcopy(layer)(x), layer(x))


def test_one_compiled_graph_serves_a_rewired_model():
    model = nn.Sequential(small(gated=True), nn.ReLU(), tt.BlockSparseLinear(13, 8, block=4))
    optimizer = torch.optim.AdamW(model.parameters())
    rewiring = tt.Rewiring(model, optimizer, every=1)
    compiled, x, layouts = (
        torch.compile(model, fullgraph=True, backend="aot_eager"),
        torch.randn(5, 21),
        [],
    )
    for step in range(3):
        with torch._dynamo.config.patch(error_on_recompile=step > 0):
            loss = compiled(x).square().sum()
        expected = torch.autograd.grad(model(x).square().sum(), model[0].values)[0]
        optimizer.zero_grad()
        loss.backward()
        torch.testing.assert_close(model[0].values.grad, expected)
        optimizer.step()
        rewiring.step()
        layouts.append(model[0].layout)
    assert layouts[0] != layouts[1] != layouts[2]


@pytest.mark.slow
def test_the_default_compiler_accepts_a_layer():
    layer, x = small(bias=False), torch.randn(5, 21, requires_grad=True)
    results = torch.compile(layer, fullgraph=True)(x), layer(x)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(y, (x, layer.values), y) for y in results))


def count_sparse_products(model, *args, **kwargs):
    with torch.no_grad(), torch.profiler.profile() as profile:
        result = model(*args, **kwargs)
    return result, sum(event.name == "tilemul::sparse_matmul" for event in profile.events())


def masked_twin(model, sparse):
    for name, layer in sparse.named_modules():
        if isinstance(layer, tt.BlockSparseLinear):
            model.get_submodule(name).weight.data = layer.to_dense().detach()
    return model


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_sparsify_a_transformer_in_eval_mode():
    model = nn.Transformer(16, 2, 2, 1, 32, batch_first=True).eval()
    with pytest.warns(UserWarning, match="out_proj dense"):
        sparse = tt.sparsify(copy.deepcopy(model), 0.5, block=4)
    x, padding = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]])
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    result, products = count_sparse_products(sparse, x, x, **masks)
    assert products == 6
    torch.testing.assert_close(result, masked_twin(model, sparse)(x, x, **masks))


def test_sparsify_only_a_later_layer_of_an_encoder():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).eval()
    sparse = tt.sparsify(copy.deepcopy(model), 0.5, 4, filter=lambda name, _: "1.linear" in name)
    x, padding = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]])
    result, products = count_sparse_products(sparse, x, src_key_padding_mask=padding)
    assert products == 2
    torch.testing.assert_close(result, masked_twin(model, sparse)(x, src_key_padding_mask=padding))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Bert", "T5"])  # T5 looks at a child's weight
def test_sparsify_hugging_face_models(family):
    transformers = pytest.importorskip("transformers")
    if family == "Bert":
        sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
        model = transformers.BertModel(
            transformers.BertConfig(vocab_size=50, hidden_size=16, **sizes)
        )
    else:
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
        model = transformers.T5EncoderModel(transformers.T5Config(vocab_size=50, **sizes))
    sparse = tt.sparsify(
        copy.deepcopy(model.eval()), 0.5, 4, filter=lambda name, _: "pooler" not in name
    )
    tokens = torch.randint(50, (2, 7))
    result, products = count_sparse_products(sparse, tokens)
    assert products == 6
    torch.testing.assert_close(result[0], masked_twin(model, sparse)(tokens)[0])


def test_sparsify_keeps_sharing():
    shared, embedding, head = nn.Linear(8, 8), nn.Embedding(9, 8), nn.Linear(8, 9)
    head.weight = embedding.weight
    model = nn.Sequential(embedding, shared, shared, head)
    with pytest.warns(UserWarning, match="3 dense.*tied"):
        assert tt.sparsify(model, 0.5, 4) is model
    assert isinstance(model[1], tt.BlockSparseLinear)
    assert model[1] is model[2]
    assert model[3] is head


def test_sparsify_leaves_a_hooked_layer():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].register_forward_hook(lambda layer, inputs, output: 2 * output)
    with pytest.warns(UserWarning, match="1 dense.*hooks"):
        tt.sparsify(model, 0.5, 4)
    assert [type(layer) for layer in model] == [tt.BlockSparseLinear, nn.Linear]


def test_a_parent_that_reads_the_weight():
    layer, x = small(), torch.randn(5, 21)
    assert torch.equal(nn.functional.linear(x, layer.weight, layer.bias), layer(x))
    assert (layer.weight.shape, layer.weight.dtype) == ((13, 21), torch.float32)
    with pytest.raises(RuntimeError, match="to_dense"):
        torch.matmul(layer.weight, x.T)


def test_errors_name_both_sides():
    with pytest.raises(ValueError, match=r"20 features.*takes 21"):
        small()(torch.ones(20))
    with pytest.raises(ValueError, match=r"\(13, 21\).*\(21, 13\)"):
        tt.BlockSparseLinear(13, 21, layout=small().layout)
    with pytest.raises(ValueError, match="not both"):
        small(layout=small().layout)
    with pytest.raises(ValueError, match="density"):
        small(density=2)


@pytest.mark.parametrize("third", [0.1, 1.0, 32, (8, 8), "bias", tm.Layout([[1]], 64)])
def test_the_third_argument_is_bias(third):
    with pytest.raises(TypeError, match="bias"):
        tt.BlockSparseLinear(64, 64, third)
    biases = [tt.BlockSparseLinear(4, 4, flag).bias for flag in (True, 1, False, 0, None)]
    assert [bias is not None for bias in biases] == [True, True, False, False, False]


@pytest.mark.parametrize("scale", [2.0**-80, 2.0**70])
def test_weight_norm_where_squares_vanish_or_overflow(scale):
    layer = tt.BlockSparseLinear(32, 32, density=0.5, block=4)
    norms = layer.to_dense().norm(dim=1)
    layer.values.data *= scale
    torch.testing.assert_close(layer.weight_norm().gain / scale, norms)


@pytest.mark.parametrize("block", [1, (4, 1), 3, 8, 16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_bias_with_small_blocks_and_few_inputs(block, dtype):
    layer = tt.BlockSparseLinear(50, 70, density=0.4, block=block, dtype=dtype)
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.random_(-2, 3)
        weight = torch.tensor(
            tm.BlockSparse(layer.layout, layer.values.double().numpy()).to_dense()
        )
        for rows in 1, 2, 9:
            x = torch.randint(-2, 3, (rows, 50))
            expected = x.double() @ weight.T + layer.bias.double()
            assert torch.equal(layer(x.to(dtype)), expected.to(dtype))
