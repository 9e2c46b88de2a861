"""`tt.accelerate`, `tt.report` and `tt.densify`, against the same model in eager PyTorch."""

import copy
import io
import pickle
from pathlib import Path

import fuzz
import pytest
import torch
from exact import Draw
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close
from versions import KEEPS_CASTS_OF_INFERENCE_MODE, scripted

import tilemul.torch as tt


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 24)
        self.hidden = nn.Sequential(nn.Linear(24, 40), nn.GELU(), nn.Linear(40, 24, bias=False))
        self.output = nn.Linear(24, 50)
        self.output.weight = self.embedding.weight

    def forward(self, tokens):
        return self.output(self.hidden(self.embedding(tokens)))


TOKENS = torch.arange(35).view(5, 7)


def plain_and_accelerated(model):
    return model, tt.accelerate(copy.deepcopy(model))


def operators(call):
    """How often ours ran, and how often one of PyTorch's products."""
    with torch.profiler.profile() as profile:
        call()
    counts = {event.key: event.count for event in profile.key_averages()}
    return counts.get("tilemul::linear", 0), counts.get("aten::mm", 0) + counts.get(
        "aten::addmm", 0
    )


def runs_on_tilemul(model, x=TOKENS):
    ours, theirs = operators(lambda: model(x))
    return ours > 0 and theirs == 0


def train(model, steps=3):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        model(TOKENS).float().square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_inference_and_training(dtype):
    eager, ours = plain_and_accelerated(Tied())
    eager, ours = eager.to(dtype), ours.to(dtype)
    tolerance = dict.fromkeys(["rtol", "atol"], 32 * torch.finfo(dtype).eps)
    with torch.inference_mode():
        assert_close(ours(TOKENS), eager(TOKENS), **tolerance)
    train(eager)
    train(ours)
    assert_close(ours.state_dict(), eager.state_dict(), **tolerance)
    assert operators(lambda: train(ours, 1))[1] == 0
    assert runs_on_tilemul(ours)


def test_layers_parameters_and_hooks_stay_the_same_objects():
    model, seen = Tied(), []
    model.output.register_forward_hook(lambda layer, *_: seen.append(layer))
    before = [*model.named_modules(), *model.named_parameters(remove_duplicate=False)]
    for convert in tt.accelerate, tt.accelerate, tt.densify:
        assert convert(model) is model
        after = [*model.named_modules(), *model.named_parameters(remove_duplicate=False)]
        assert [(name, id(x)) for name, x in after] == [(name, id(x)) for name, x in before]
        assert runs_on_tilemul(model) == (convert is tt.accelerate)
    assert seen == [model.output] * 3
    assert type(model.output) is nn.Linear


def test_weights_are_read_where_they_lie():
    eager, ours = plain_and_accelerated(Tied())
    ours(TOKENS)
    for model in eager, ours:
        model.output.weight.data.mul_(2)
        model.hidden[0].weight = nn.Parameter(torch.full((24, 40), 1 / 32).T)
        prune.l1_unstructured(model.hidden[2], "weight", 0.5)
    assert_close(ours(TOKENS), eager(TOKENS))
    assert runs_on_tilemul(ours)


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    assert b"tilemul.torch._" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), saved_and_loaded]
)
def test_copies_are_accelerated_and_tied(duplicate):
    model = tt.accelerate(Tied())
    twin = duplicate(model)
    assert twin.output.weight is twin.embedding.weight is not model.output.weight
    assert_close(twin(TOKENS), model(TOKENS))
    assert runs_on_tilemul(twin)


def test_a_stored_model_loads():
    model = torch.load(Path(__file__).with_name("format-1") / "accelerated.pt", weights_only=False)
    assert model(torch.ones(2)).tolist() == [1, 5, 9]
    assert runs_on_tilemul(model, torch.ones(2))


def test_compiling_scripting_tracing_and_transforms():
    eager, ours = plain_and_accelerated(Tied())
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    train(eager)
    train(compiled)
    assert runs_on_tilemul(compiled)
    for model in compiled, *scripted(ours), torch.fx.symbolic_trace(ours), torch.vmap(ours):
        assert_close(model(TOKENS), eager(TOKENS))


def test_autocast():
    eager, ours = plain_and_accelerated(Tied())
    with torch.autocast("cpu"):
        assert_close(ours(TOKENS), eager(TOKENS), rtol=0.05, atol=0.05)
        assert runs_on_tilemul(ours)


def test_a_transposed_layer_is_cast_once_under_autocast_as_in_pytorch():
    def results(layer):
        with torch.autocast("cpu"):
            first = layer(torch.ones(3, 8))
            layer.weight.data.neg_()
            return first, layer(torch.ones(3, 8))

    plain = pytest.importorskip("transformers.pytorch_utils").Conv1D(4, 8)
    nn.init.ones_(plain.weight)
    assert_close(results(tt.accelerate(copy.deepcopy(plain))), results(plain))


@pytest.mark.skipif(KEEPS_CASTS_OF_INFERENCE_MODE, reason="the plain twin itself fails")
def test_random_sequences_beside_a_plain_twin():
    for seed in range(60):
        fuzz.check(fuzz.twins.layers, Draw(seed, 300))


@pytest.mark.parametrize("way", ["cast", "autocast", "precision"])
def test_with_amx_many_rows_of_bfloat16_are_pytorchs(way, monkeypatch, request):
    monkeypatch.setattr("tilemul.torch._weights._amx.TYPES", (torch.bfloat16,))
    layer, x = tt.accelerate(nn.Linear(8, 8)), torch.ones(5, 8)
    assert runs_on_tilemul(layer, x)
    if way == "cast":
        layer, x = layer.bfloat16(), x.bfloat16()
    if way == "precision":
        torch.set_float32_matmul_precision("medium")
        request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    with torch.autocast("cpu", enabled=way == "autocast"):
        assert operators(lambda: layer(x)) == (0, 1)
        assert operators(lambda: layer(x[:4]))[0] == 1
        assert tt.report(layer).endswith("which uses AMX.")
        assert_close(torch.compile(layer, backend="eager", fullgraph=True)(x), layer(x))


def test_unusual_inputs_are_pytorchs():
    eager, ours = plain_and_accelerated(nn.Linear(4, 3))
    x = torch.randn(2, 4)
    nested = torch.nested.nested_tensor([x, x[:1]])
    assert_close(ours(nested).unbind(), eager(nested).unbind())
    assert_close(ours(x.to_sparse()), eager(x))
    assert_close(ours(input=x[:0]), eager(x[:0]))
    for wrong in x.double(), x.T, x.int(), x.tolist(), x[0, 0]:
        with pytest.raises((RuntimeError, TypeError)) as expected:
            eager(wrong)
        with pytest.raises(expected.type) as raised:
            ours(wrong)
        assert str(raised.value) == str(expected.value)
    assert ours.to("meta")(x.to("meta")).shape == (2, 3)
    assert tt.report(ours).endswith("Not the model: its weight is on meta.")


class Labelled(nn.Linear):
    label = "a subclass that leaves forward alone"


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_the_report_names_what_was_left_and_why():
    model = nn.ModuleDict(
        {
            "plain": nn.Linear(4, 4),
            "labelled": Labelled(4, 4),
            "doubled": Doubled(4, 4),
            "attention": nn.MultiheadAttention(4, 2),
            "lazy": nn.LazyLinear(4),
            "normed": parametrizations.weight_norm(nn.Linear(4, 4)),
            "heads": nn.ModuleList(nn.Linear(4, 4) for _ in range(5)),
        }
    )
    tt.accelerate(model, filter=lambda name, layer: not name.startswith("heads"))
    assert tt.report(model).splitlines() == [
        "2 of 11 dense layers run on tilemul.",
        "Not doubled: it has a forward of its own.",
        "Not attention.out_proj: nn.MultiheadAttention reads the weight directly.",
        "Not lazy: it is lazy and has not run yet.",
        "Not normed: it is parametrized; accelerate it first.",
        "Not heads.0, heads.1, heads.2 and 2 more: it has not been accelerated.",
    ]
    assert repr(model.labelled) == "Labelled(in_features=4, out_features=4, bias=True, on tilemul)"
    assert isinstance(copy.deepcopy(model.labelled), Labelled)


def test_a_layer_can_be_parametrized_afterwards():
    layer, x = parametrizations.weight_norm(tt.accelerate(nn.Linear(4, 3))), torch.randn(2, 4)
    expected = x @ layer.weight.T + layer.bias
    assert_close(layer(x), expected)
    assert runs_on_tilemul(layer, x)
    assert_close(tt.densify(layer)(x), expected)
    assert type(parametrize.remove_parametrizations(layer, "weight")) is nn.Linear


def test_sparsify_takes_accelerated_layers_and_densify_gives_them_back():
    model = tt.sparsify(tt.accelerate(Tied().hidden), 0.5, 8, gated=True)
    x = torch.randn(3, 24)
    assert isinstance(model[0], tt.BlockSparseLinear)
    expected = model(x)
    assert_close(tt.densify(model)(x), expected)
    assert [type(layer) for layer in model] == [nn.Linear, nn.GELU, nn.Linear]
    assert model[0].weight.count_nonzero() < 0.6 * 24 * 40


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"weights must be None or .*int4., not 'int3'"):
        tt.accelerate(Tied(), weights="int3")
    for function in tt.accelerate, tt.densify, tt.report:
        with pytest.raises(TypeError, match=r"must be an nn\.Module, not dict"):
            function({})


@pytest.fixture(params=["GPT2", "Llama"])
def language_model(request):
    transformers = pytest.importorskip("transformers")
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}
    config = getattr(transformers, f"{request.param}Config")(
        vocab_size=50,
        hidden_size=32,
        tie_word_embeddings=True,
        bos_token_id=0,
        eos_token_id=1,
        **sizes,
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def gradients(model):
    model(TOKENS, labels=TOKENS).loss.backward()
    return {name: x.grad for name, x in model.named_parameters() if x.requires_grad}


@pytest.mark.slow
@pytest.mark.skipif(not fuzz.twins.HAS_TRANSFORMERS, reason="needs transformers and peft")
def test_random_sequences_beside_a_plain_transformer():
    for seed in range(30):
        fuzz.check(fuzz.twins.transformer, Draw(seed, 300))


@pytest.mark.slow
def test_a_hugging_face_model(language_model, tmp_path):
    eager, ours = plain_and_accelerated(language_model)
    assert runs_on_tilemul(ours)
    assert "Not" not in tt.report(ours)
    assert_close(gradients(ours), gradients(eager))
    assert runs_on_tilemul(saved_and_loaded(ours))
    ours.save_pretrained(tmp_path)
    assert_close(type(eager).from_pretrained(tmp_path)(TOKENS).logits, eager(TOKENS).logits)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("is_accelerated_first", [True, False])
def test_lora(language_model, is_accelerated_first):
    peft = pytest.importorskip("peft")

    def with_lora(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False))

    ours = copy.deepcopy(language_model)
    ours = tt.accelerate(with_lora(tt.accelerate(ours) if is_accelerated_first else ours))
    eager = with_lora(language_model)
    assert runs_on_tilemul(ours)
    assert_close(gradients(ours), gradients(eager))
    assert_close(ours.merge_and_unload()(TOKENS).logits, eager(TOKENS).logits)
