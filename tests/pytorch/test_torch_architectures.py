"""Tiny random models of transformers' architectures, beside what tilemul makes of them.

CI takes a sample. `make architectures` takes them all.
"""

import copy
import os

import pytest
import torch

import tilemul.torch as tt
from tilemul.torch._fusion._blocks import entry_of, repeated_blocks
from tilemul.torch._transformers import _in_place_of_sdpa

pytest.importorskip("transformers")
import architectures
from fusing import is_fused

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

# Eager attention in all or in part, fused checkpoints, scaled embeddings, windows, experts.
SAMPLE = [
    *("bart", "blip_2", "clvp", "falcon", "gemma3", "gpt2", "groupvit"),
    *("modernbert", "nomic_bert", "qwen2_moe", "t5"),
]
PARTLY_FUSED = ["groupvit"]  # which draws random numbers


def error(found, expected):
    return ((found - expected).double().norm() / expected.double().norm()).item()


def check_accelerated(model, inputs, expected, build, folder):
    ours = tt.accelerate(copy.deepcopy(model), fuse=False)
    assert error(architectures.run(ours, inputs), expected) < 1e-3


def check_fused(model, inputs, expected, build, folder):
    """Returns whether each repeated block that has run is fused."""
    ours = tt.accelerate(copy.deepcopy(model))
    assert error(architectures.run(ours, inputs), expected) < 1e-3
    blocks = [x for x in repeated_blocks(ours) if (entry := entry_of(x)) and entry.latest]
    fused = [is_fused(block) for block in blocks]
    # The traces meet another batch and length.
    others = {name: x[:1, :-2] if x.ndim == 2 else x[:1] for name, x in inputs.items()}
    try:
        expected = architectures.run(model, others)
    except Exception:
        return fused
    assert error(architectures.run(ours, others), expected) < 1e-3 or not expected.isfinite().all()
    return fused


def check_by_name(model, inputs, expected, build, folder):
    try:
        ours = build("tilemul")
        found = architectures.run(ours, inputs)
    except (NotImplementedError, KeyError, ValueError) as refusal:
        assert "tilemul" in str(refusal)
        return
    # In a few models, transformers' own implementations disagree.
    eager = architectures.run(build("eager"), inputs)
    assert min(error(found, expected), error(found, eager)) < 1e-3


def check_int8(model, inputs, expected, build, folder):
    ours = tt.accelerate(copy.deepcopy(model), weights="int8")
    found = architectures.run(ours, inputs)
    # GroupViT assigns each patch to a group by argmax, and one of its tiny model's is nearly a tie.
    limit = 0.15 if "groupvit" in model.config.model_type else 0.05
    assert error(found, architectures.run(tt.densify(copy.deepcopy(ours)), inputs)) < limit
    try:
        model.save_pretrained(folder / "plain")
        again = type(model).from_pretrained(folder / "plain")
        torch.testing.assert_close(architectures.run(again, inputs), expected)
        torch.testing.assert_close(again.state_dict(), model.state_dict())
    except Exception:
        return  # transformers cannot restore even the plain model
    permutes_rows = model.config.model_type in ("kimi_k25", "mistral_large4")
    if permutes_rows:
        with pytest.raises(RuntimeError):
            ours.save_pretrained(folder / "int8")
    ours.save_pretrained(folder / "int8", save_original_format=not permutes_rows)
    restored = tt.from_pretrained(type(model), folder / "int8")
    torch.testing.assert_close(restored.state_dict(), ours.state_dict(), rtol=0, atol=0)
    # In a deep model, rounding the inputs magnifies the low bits that alignment changes.
    assert error(architectures.run(restored, inputs), found) < limit


@pytest.mark.parametrize(
    "package", architectures.packages() if os.environ.get("ALL_ARCHITECTURES") else SAMPLE
)
def test_an_architecture(package, tmp_path, monkeypatch, subtests, record_property):
    monkeypatch.setattr(_in_place_of_sdpa, "_LEAST_UNMASKED_ELEMENTS", 0)
    cases = [
        case for kind in architectures.classes_of(package) if (case := architectures.case_of(kind))
    ]
    if not cases and package not in SAMPLE:
        pytest.skip("no tiny model of it runs")
    assert cases
    for case in cases:
        name = type(case.model).__name__
        with subtests.test(f"{name} check_fused"):
            fused = check_fused(*case, tmp_path / name)
            record_property("fused blocks", fused)
            assert all(fused) or package not in SAMPLE or package in PARTLY_FUSED
        for check in check_accelerated, check_by_name, check_int8:
            with subtests.test(f"{name} {check.__name__}"):
                check(*case, tmp_path / name)
