"""Hugging Face models that are sparse or int8: converting, saving and restoring them."""

import copy
import runpy
import warnings
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import tilemul.torch as tt

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:sparsify left")]

FORMAT_1 = Path(__file__).with_name("format-1")
TOKENS = torch.arange(60).view(4, 15) * 7 % 47 + 3
SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 50}
MODELS = {
    "GPT2LMHeadModel": {"n_positions": 16},  # Conv1D, and a tied head
    "BertForMaskedLM": {"intermediate_size": 40},  # a tied head with a bias
    "T5ForConditionalGeneration": {"d_kv": 8, "d_ff": 40},  # reads its children's weights
    "MixtralForCausalLM": {"intermediate_size": 8, "num_key_value_heads": 1},  # renames keys
    "NomicBertForMaskedLM": {"intermediate_size": 40},  # saves three layers as one
}


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def small(transformers, name="GPT2LMHeadModel"):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**SIZES, **MODELS[name])).eval()


def batch_for(model):
    more = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    return {"input_ids": TOKENS, **more}


def run(model):
    return model(**batch_for(model))[0]


def sparse(model, **options):
    return tt.sparsify(model, 0.75, 8, calibration=[batch_for(model)], **options)


def int8(model):
    return tt.accelerate(model, weights="int8")


def both(model):
    return int8(sparse(model, gated=True, filter=lambda name, _: "att" in name.lower()))


@pytest.mark.parametrize("convert", [sparse, int8, both])
@pytest.mark.parametrize("name", MODELS)
def test_a_round_trip(transformers, tmp_path, name, convert):
    plain = small(transformers, name)
    model, kind = convert(copy.deepcopy(plain)), type(plain)
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    with pytest.raises(RuntimeError, match="mismatch"):
        kind.from_pretrained(tmp_path)
    restored, problems = tt.from_pretrained(kind, tmp_path, output_loading_info=True)
    assert not any(problems.values())
    assert_close(restored.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert_close(run(restored), run(model))

    tt.densify(restored).save_pretrained(tmp_path / "dense")
    assert list(map(type, restored.modules())) == list(map(type, plain.modules()))
    for load in kind.from_pretrained, lambda folder: tt.from_pretrained(kind, folder):
        assert_close(run(load(tmp_path / "dense")), run(model), rtol=0, atol=2e-3)


@pytest.mark.parametrize("convert", [sparse, int8])
def test_other_classes_and_options(transformers, tmp_path, convert):
    model = convert(small(transformers))
    model.save_pretrained(tmp_path / "inner", variant="small")
    options = {"subfolder": "inner", "variant": "small", "dtype": torch.bfloat16}
    base = tt.from_pretrained(transformers.AutoModel, tmp_path, **options)
    assert_close(run(base), run(model.transformer).bfloat16(), rtol=0, atol=0.1)
    base.float().save_pretrained(tmp_path / "base")
    whole = tt.from_pretrained(transformers.AutoModelForCausalLM, tmp_path / "base")
    whole.tie_weights()
    assert_close(run(whole), run(model), rtol=0, atol=0.02)
    with pytest.raises(ValueError, match=r"cannot load .* has shape"):
        tt.from_pretrained(transformers.AutoModel, tmp_path / "base", n_embd=16)


def test_a_part_of_a_model_is_refused_too(transformers, tmp_path):
    model = small(transformers)
    tt.sparsify(model.transformer.h[0].mlp, 0.75, 8, filter=lambda _, layer: layer.in_features > 32)
    model.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatch"):
        type(model).from_pretrained(tmp_path)
    assert torch.equal(run(tt.from_pretrained(type(model), tmp_path)), run(model))


@pytest.mark.parametrize("sparse_layers", ["none", "q_proj", "v_proj"])
def test_unequal_layers_that_are_saved_as_one(transformers, tmp_path, sparse_layers):
    sizes = {"intermediate_size": 8, "num_key_value_heads": 1, "head_dim": 16, **SIZES}
    kind = transformers.AutoModelForCausalLM
    model = kind.from_config(transformers.Param2MoeConfig(**sizes)).eval()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        int8(sparse(model, filter=lambda name, _: name.endswith(sparse_layers)))
    model.save_pretrained(tmp_path)
    assert torch.equal(run(tt.from_pretrained(kind, tmp_path)), run(model))


@pytest.mark.parametrize("kind", ["sparse", "int8"])
@pytest.mark.parametrize("path", ["cls.predictions.decoder", "bert.encoder.layer.0.output.dense"])
@pytest.mark.parametrize("passes_state", [False, True])
def test_a_layer_that_was_placed_by_hand(transformers, tmp_path, kind, path, passes_state):
    model = small(transformers, "BertForMaskedLM")
    old = model.get_submodule(path)
    new = int8(old) if kind == "int8" else tt.BlockSparseLinear.from_linear(old, 0.9, 8)
    model.set_submodule(path, new)
    assert "weight" not in new.state_dict()
    model.save_pretrained(tmp_path, state_dict=model.state_dict() if passes_state else None)
    with pytest.raises(RuntimeError, match="mismatch"):
        type(model).from_pretrained(tmp_path)
    assert torch.equal(run(tt.from_pretrained(type(model), tmp_path)), run(model))


def test_a_class_that_builds_its_own_sparse_layers(transformers, tmp_path):
    class Own(transformers.BertForMaskedLM):
        def __init__(self, config):
            super().__init__(config)
            self.cls.predictions.transform.dense = tt.BlockSparseLinear(
                32, 32, density=0.5, block=8
            )

    model = Own(small(transformers, "BertForMaskedLM").config).eval()
    model.save_pretrained(tmp_path)
    for load in Own.from_pretrained, lambda folder: tt.from_pretrained(Own, folder):
        assert torch.equal(run(load(tmp_path)), run(model))


@pytest.mark.parametrize("convert", [sparse, int8])
def test_a_library_that_could_not_load_it_cannot_save_it(transformers, tmp_path, convert):
    (tmp_path / "mock.py").write_text("def save(model, folder): model.save_pretrained(folder)")
    save = runpy.run_path(tmp_path / "mock.py", run_name="sentence_transformers.model")["save"]
    model = convert(small(transformers))
    with pytest.raises(RuntimeError, match=r"sentence_transformers could not load .*densify"):
        save(model, tmp_path)
    save(tt.densify(model), tmp_path)
    assert torch.equal(run(type(model).from_pretrained(tmp_path)), run(model))


def test_a_folder_without_labels_as_of_release_0_1_0(transformers, tmp_path):
    model = sparse(small(transformers, "BertForMaskedLM"))
    newer = torch.uint8, torch.bfloat16
    state = {key: x for key, x in model.state_dict().items() if x.dtype not in newer}
    model.save_pretrained(tmp_path, state_dict=state)
    assert torch.equal(run(tt.from_pretrained(type(model), tmp_path)), run(model))


def test_a_stored_folder(transformers):
    model = tt.from_pretrained(transformers.AutoModelForCausalLM, FORMAT_1 / "pretrained")
    expected = torch.load(FORMAT_1 / "pretrained" / "logits.pt")
    assert_close(run(model)[0], expected, rtol=0, atol=1e-4)


def test_warnings(transformers, tmp_path):
    model = small(transformers, "MixtralForCausalLM")
    model.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="experts dense: it is a stack of experts"):
        sparse(model)
    with pytest.warns(UserWarning, match="pretrained model without calibration"):
        tt.sparsify(type(model).from_pretrained(tmp_path), 0.9, 8)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*without calibration")
        sparse(type(model).from_pretrained(tmp_path))
        tt.sparsify(small(transformers), 0.9, 8)
