"""Hugging Face models that are sparse or quantized: converting, saving and restoring them."""

import copy
import functools
import runpy
import warnings
from pathlib import Path

import pytest
import torch
from isolated import python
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


def int4(model):
    return tt.accelerate(model, weights="int4", calibration=batch_for(model))


def both(model):
    return int8(sparse(model, gated=True, filter=lambda name, _: "att" in name.lower()))


@pytest.mark.parametrize("convert", [int4, both])
@pytest.mark.parametrize("name", MODELS)
def test_a_round_trip(transformers, tmp_path, name, convert):
    plain = small(transformers, name)
    model, kind = convert(copy.deepcopy(plain)), type(plain)
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    for load in kind.from_pretrained, functools.partial(tt.from_pretrained, kind):
        restored, problems = load(tmp_path, output_loading_info=True)
        assert not any(problems.values())
        assert_close(restored.state_dict(), model.state_dict(), rtol=0, atol=0)
        assert_close(run(restored), run(model))

    tt.densify(restored).save_pretrained(tmp_path / "dense")
    assert "tilemul" not in (tmp_path / "dense" / "config.json").read_text()
    assert list(map(type, restored.modules())) == list(map(type, plain.modules()))
    for load in kind.from_pretrained, lambda folder: tt.from_pretrained(kind, folder):
        assert_close(run(load(tmp_path / "dense")), run(model), rtol=0, atol=2e-3)


def test_without_tilemul_a_folder_is_refused(transformers, tmp_path):
    sparse(small(transformers)).save_pretrained(tmp_path / "sparse")
    int4(small(transformers, "MixtralForCausalLM")).save_pretrained(tmp_path / "int4")
    program = f"""if True:
        import pathlib, pytest, transformers
        load = transformers.AutoModel.from_pretrained
        folders = [*pathlib.Path({str(tmp_path)!r}).iterdir()]
        for folder in folders:
            with pytest.raises(RuntimeError, match="mismatch"):
                load(folder)
        import tilemul.torch as tt
        print(*[tt.report(load(folder)) for folder in folders])
    """
    printed = python(program)
    assert "block-sparse" in printed
    assert "have int4 weights" in printed


@pytest.mark.parametrize("name", MODELS)
def test_converting_as_it_loads(transformers, tmp_path, name):
    plain, converted = small(transformers, name), []
    plain.save_pretrained(tmp_path)
    # The model is never whole in floats if no layer is ever given a large floating-point tensor.
    hook = torch.nn.modules.module.register_module_parameter_registration_hook
    with hook(
        lambda layer, key, x: None if x is None or x.is_meta else converted.append((layer, key, x))
    ):
        model = tt.from_pretrained(type(plain), tmp_path, weights="int8")
    assert all(getattr(layer, key) is x for layer, key, x in converted if x.ndim > 1)
    assert tt.report(model) == tt.report(int8(plain))
    assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert torch.equal(run(model), run(plain))


def test_what_cannot_be_converted_as_it_loads(transformers, tmp_path):
    plain = small(transformers)
    plain.transformer.h[0].mlp.c_fc.weight.data[0, 0] = torch.nan
    plain.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="call accelerate with calibration"):
        tt.from_pretrained(type(plain), tmp_path, weights="int4")
    with pytest.raises(ValueError, match=r"c_fc\.weight has a NaN"):
        tt.from_pretrained(type(plain), tmp_path, weights="int8")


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
    save = runpy.run_path(tmp_path / "mock.py", run_name="diffusers.model")["save"]
    model = small(transformers)
    convert(model.transformer)
    del model.config.quantization_config
    with pytest.raises(RuntimeError, match=r"diffusers could not load .*densify"):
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
