"""PEFT's adapters over int8 and sparse models, whichever comes first."""

import copy

import pytest
import torch
from torch.testing import assert_close

import tilemul.torch as tt

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

TOKENS = torch.arange(60).view(4, 15) * 7 % 47 + 3
SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 50}
SIZES |= {"intermediate_size": 40, "pad_token_id": 1, "tie_word_embeddings": True}
LAYERS = "Linear", "Conv1D"
LANGUAGE = {"task_type": "CAUSAL_LM"}


def small(name):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    return kind(kind.config_class(**SIZES)).eval()


def int8(model):
    return tt.accelerate(model, weights="int8")


def run(model):
    return model(input_ids=TOKENS).logits


def trainable(model):
    return {name: x for name, x in model.named_parameters() if x.requires_grad}


def train(model):
    optimizer = torch.optim.SGD(trainable(model).values(), 0.1)
    run(model).sin().mean().backward()
    optimizer.step()
    return model


def test_lora_over_int8():
    model, gradients = int8(small("GPT2LMHeadModel")), []
    for base in tt.densify(copy.deepcopy(model)), model:
        torch.manual_seed(0)
        adapted = peft.get_peft_model(base, peft.LoraConfig(r=4, init_lora_weights=False)).eval()
        adapted(TOKENS, labels=TOKENS).loss.backward()
        gradients.append([each.grad for each in trainable(adapted).values()])
        assert ("has not been accelerated" in tt.report(adapted)) == (base is not model)
    assert_close(*gradients, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "LlamaForCausalLM"])
@pytest.mark.parametrize("weights", ["int8", "int4"])
@pytest.mark.parametrize(("is_safe", "use_dora"), [(False, False), (True, False), (False, True)])
def test_a_merged_model_stays_quantized(name, weights, is_safe, use_dora):
    batches = TOKENS if weights == "int4" else None
    model = tt.accelerate(small(name), weights=weights, calibration=batches)
    before, config = run(model), peft.LoraConfig(target_modules="all-linear", use_dora=use_dora)
    adapted = peft.get_peft_model(model, config).eval()
    for each in trainable(adapted).values():
        each.data += 0.03 * torch.randn_like(each)
    expected = run(adapted)
    merged = adapted.merge_and_unload(safe_merge=is_safe)
    assert (run(merged) - expected).norm() < 0.1 * (before - expected).norm()
    assert {x.weight.format for x in merged.modules() if type(x).__name__ in LAYERS} == {"int8"}


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(r=2, init_lora_weights=False, target_modules="all-linear"),
        peft.LoraConfig(r=2, use_dora=True, modules_to_save=["lm_head", "mlp"], **LANGUAGE),
        peft.PromptEncoderConfig(num_virtual_tokens=3, encoder_hidden_size=8, **LANGUAGE),
    ],
    ids=["lora", "dora_and_whole_modules", "p_tuning"],
)
@pytest.mark.parametrize("convert", [int8, lambda x: tt.sparsify(x, 1, 8)], ids=["int8", "sparse"])
def test_adapters_that_came_first_stay_as_they_are(config, convert, tmp_path):
    if convert is not int8 and getattr(config, "use_dora", False):
        pytest.skip("DoRA reads the dense weight")
    model = peft.get_peft_model(small("LlamaForCausalLM"), copy.deepcopy(config)).eval()
    before = {name: x.clone() for name, x in trainable(model).items()}
    assert_close(trainable(convert(model)), before, rtol=0, atol=0)
    train(model).save_pretrained(tmp_path)
    loaded = convert(peft.PeftModel.from_pretrained(small("LlamaForCausalLM"), tmp_path))
    assert_close(run(loaded), run(model))


@pytest.mark.parametrize(
    ("name", "options", "whole"),
    [
        ("LlamaForSequenceClassification", {"task_type": "SEQ_CLS"}, 1),
        ("RobertaForSequenceClassification", {"task_type": "SEQ_CLS"}, 2),
        ("GPT2LMHeadModel", {"modules_to_save": ["mlp"]}, 2),
        ("LlamaForCausalLM", {"modules_to_save": ["lm_head"]}, 1),
        ("LlamaForCausalLM", {"modules_to_save": ["embed_tokens", "lm_head"]}, 2),
    ],
)
def test_whole_modules_of_an_int8_model_train_and_load(name, options, whole, tmp_path):
    model = peft.get_peft_model(int8(small(name)), peft.LoraConfig(r=2, **options)).eval()
    before = run(model)
    weights = [x for key, x in trainable(train(model)).items() if "modules_to_save" in key]
    assert sum(weight.ndim == 2 and bool(weight.grad.any()) for weight in weights) == whole
    with model.disable_adapter():
        assert_close(run(model), before, rtol=0, atol=1e-3)
    model.save_pretrained(tmp_path)
    assert_close(run(peft.PeftModel.from_pretrained(int8(small(name)), tmp_path)), run(model))
    on_floats = peft.PeftModel.from_pretrained(small(name), tmp_path)
    assert_close(run(on_floats), run(model), rtol=0, atol=0.02)
