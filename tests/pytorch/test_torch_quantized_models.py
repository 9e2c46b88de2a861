"""Quantized models of transformers: their experts, their memory, and the tools that people use."""

import copy
import sys

import pytest
import torch
from isolated import isolated
from torch import nn
from torch.testing import assert_close

import tilemul.torch as tt

transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

TOKENS = torch.arange(60).view(4, 15) * 7 % 47 + 3
SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 50}
SIZES |= {"intermediate_size": 40, "tie_word_embeddings": True, "pad_token_id": 1}
EXPERTS = {"num_key_value_heads": 1, "num_experts_per_tok": 2}
HUNYUAN = {"num_experts": 4, "moe_topk": 2, "head_dim": 16}  # whose router is an nn.Linear
CLOSE = {"rtol": 0, "atol": 2e-4}
every_format = pytest.mark.parametrize("weights", ["int8", "int4"])


def small(name, **more):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**SIZES, **more)).eval()


def quantized(model, weights):
    batches = TOKENS if weights == "int4" else None
    return tt.accelerate(copy.deepcopy(model), weights=weights, calibration=batches)


@torch.no_grad()
def run(model):
    return model(TOKENS).logits


@every_format
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "BertForMaskedLM"])
def test_counting_tying_and_resizing(name, weights, tmp_path):
    plain = small(name)
    model = quantized(plain, weights)
    expected = run(model)
    assert model.num_parameters() == plain.num_parameters()
    assert {(x.device.type, x.dtype) for x in model.parameters()} == {("cpu", torch.float32)}
    assert "2 of 2 repeated blocks" in tt.report(model)
    model.tie_weights()
    for size in 57, 50:
        model.resize_token_embeddings(size)
        assert model.get_input_embeddings().weight is model.get_output_embeddings().weight
        assert model.get_input_embeddings().weight.format == "int8"
        assert run(model).shape[-1] == size
        assert_close(run(model)[..., :50], expected, **CLOSE)
        model.save_pretrained(tmp_path)
        assert torch.equal(run(type(plain).from_pretrained(tmp_path)), run(model))


@every_format
@pytest.mark.parametrize("way", ["cpu", "disk", "some"])
def test_offloading(weights, way, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model = quantized(small("MixtralForCausalLM", **EXPERTS), weights)
    expected, experts = run(model), model.model.layers[1].mlp.experts
    if way == "cpu":
        accelerate.cpu_offload(model)
    elif way == "disk":
        accelerate.disk_offload(model, tmp_path)
    else:
        parts = (
            "lm_head",
            *(f"model.{x}" for x in ("embed_tokens", "layers.0", "norm", "rotary_emb")),
        )
        places = dict.fromkeys(parts, "cpu") | {"model.layers.1": "disk"}
        accelerate.dispatch_model(model, places, "cpu", offload_dir=tmp_path)
    for _ in range(2):
        assert_close(run(model), expected, **CLOSE)
        assert experts.down_proj.is_meta


class Logits(nn.Sequential):
    def forward(self, tokens):
        return self[0](tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits


@pytest.mark.parametrize(("weights", "dynamo"), [(None, False), ("int4", False), ("int4", True)])
def test_onnx(weights, dynamo, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    model, path = quantized(small("GPT2LMHeadModel"), weights), tmp_path / "model.onnx"
    torch.onnx.export(Logits(model).eval(), (TOKENS,), path, dynamo=dynamo, input_names=["x"])
    (found,) = onnxruntime.InferenceSession(path).run(None, {"x": TOKENS.flip(0).numpy()})
    assert_close(torch.from_numpy(found).flip(0), run(model), **CLOSE)


def test_sentence_transformers(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    small("BertModel").save_pretrained(tmp_path)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdef"]
    transformers.BertTokenizer(dict(zip(words, range(50), strict=False))).save_pretrained(tmp_path)
    model, texts = library.SentenceTransformer(str(tmp_path), device="cpu"), ["a b c", "f e"]
    model.append(library.sentence_transformer.modules.Dense(64, 10))
    expected = model.encode(texts, convert_to_tensor=True)
    found = tt.accelerate(model, weights="int8").encode(texts, convert_to_tensor=True)
    assert_close(found, expected, rtol=0, atol=0.02)
    model.save(str(tmp_path / "saved"), create_model_card=False)
    loaded = library.SentenceTransformer(str(tmp_path / "saved"), device="cpu")
    assert "13 of 14 dense layers have int8 weights" in tt.report(loaded)
    assert_close(loaded.encode(texts, convert_to_tensor=True), found, **CLOSE)


@every_format
@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("MixtralForCausalLM", {}),
        ("GptOssForCausalLM", {"num_local_experts": 30, "head_dim": 16}),  # transposed, with biases
        ("HunYuanMoEV1ForCausalLM", HUNYUAN),
    ],
)
def test_experts(name, more, weights, tmp_path):
    plain = small(name, **EXPERTS, **more)
    model = quantized(plain, weights)
    for key, weight in model.named_parameters():
        if key.endswith(("experts.down_proj", "experts.gate_up_proj")):
            assert weight.format == weights
            assert (weight - plain.get_parameter(key)).norm() < 0.2 * weight.norm()
        if key.endswith(("router.weight", "gate.weight", "wg.weight")):
            assert type(weight) is nn.Parameter
    gradients = []
    for each in model, tt.densify(copy.deepcopy(model)):
        x = plain.get_input_embeddings()(TOKENS)
        logits = each(inputs_embeds=x).logits
        gradients.append((logits, run(each), torch.autograd.grad(logits.sin().mean(), x)))
    assert_close(*gradients, **CLOSE)
    model.save_pretrained(tmp_path)
    assert torch.equal(run(type(plain).from_pretrained(tmp_path)), run(model))


def test_a_state_with_int8_routers_and_plain_experts_as_of_release_0_2_0():
    plain = small("HunYuanMoEV1ForCausalLM", **EXPERTS, **HUNYUAN)
    old = tt.accelerate(
        copy.deepcopy(plain), weights="int8", filter=lambda x, _: "experts" not in x
    )
    tt.accelerate(old.model.layers[1].mlp.gate, weights="int8")
    assert any(key.endswith("gate.wg.int8_values") for key in old.state_dict())
    new = quantized(plain, "int8")
    new.load_state_dict(old.state_dict())
    assert_close(
        [x.clone() for x in new.parameters()], [x.clone() for x in old.parameters()], rtol=0, atol=0
    )


def resident_megabytes(field):
    with open("/proc/self/status") as lines:
        return next(int(line.split()[1]) >> 10 for line in lines if line.startswith(field))


def convert_and_load(folder):
    """Each of its layers is too small for a mapping of its own, which `free` would give back."""
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 24}
    kind, config = transformers.LlamaModel, transformers.LlamaConfig(vocab_size=50, **sizes)
    tt.from_pretrained(transformers.BertModel, folder + "/tiny", weights="int8")
    start = resident_megabytes("VmRSS")
    model = tt.accelerate(kind(config))
    model.save_pretrained(folder)
    size = model.num_parameters() * 4 >> 20
    tt.accelerate(model, weights="int8")
    assert resident_megabytes("VmRSS") - start < 0.5 * size
    start = resident_megabytes("VmRSS")
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # resets the peak
    loaded = tt.from_pretrained(kind, folder, weights="int8")
    assert resident_megabytes("VmHWM") - start < 0.6 * size
    assert loaded.num_parameters() == model.num_parameters()


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_memory_goes_back_to_the_system(tmp_path):
    small("BertModel").save_pretrained(tmp_path / "tiny")
    isolated(convert_and_load, str(tmp_path))
