"""The PyTorch examples, at small sizes and with nothing downloaded."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
pytest.importorskip("tqdm")

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(script, *arguments):
    command = [sys.executable, EXAMPLES / script, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_the_language_models_are_of_one_size_and_learn():
    table = run("sparse_language_model.py", "--steps", "40", "--seeds", "1")
    sizes, bits = zip(*re.findall(r"([\d,]+)  (\S+) \(", table), strict=True)
    sizes = [int(size.replace(",", "")) for size in sizes]
    assert len(sizes) == 4
    assert max(sizes) < 1.01 * min(sizes)
    assert max(map(float, bits)) < 5.5  # guessing costs 7


def test_the_long_context_models_learn_alike():
    printout = run("long_context.py", "--tokens", "330", "--steps", "8")
    (first, ours), (_, theirs) = re.findall(r"(\S+) at first, (\S+) at last", printout)
    assert float(ours) == pytest.approx(float(theirs), abs=0.01)
    assert float(ours) < float(first) - 1


@pytest.fixture
def words(tmp_path):
    """Of a tokenizer in that folder."""
    letters = [start + letter for start in ("", "##") for letter in "abcdefghijklmnopqrstuvwxyz"]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    return words


def test_an_accelerated_model_writes_the_same_text(tmp_path, words):
    transformers = pytest.importorskip("transformers")
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    config = transformers.BertConfig(
        vocab_size=len(words), hidden_size=32, is_decoder=True, **sizes
    )
    transformers.BertLMHeadModel(config).save_pretrained(tmp_path)
    printout = run("accelerate_model.py", "--model", tmp_path, "--tokens", "8")
    plain, accelerated = re.findall(r" s: (.+)", printout)
    assert accelerated == plain
    assert "8 of 8 dense layers" in printout


def test_the_chat_answers_each_question_and_tells_its_speed(tmp_path, words):
    transformers = pytest.importorskip("transformers")
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    config = transformers.LlamaConfig(
        vocab_size=len(words), hidden_size=32, eos_token_id=None, **sizes
    )
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    tokenizer = transformers.BertTokenizer.from_pretrained(tmp_path)
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    tokenizer.save_pretrained(tmp_path)
    printout = run("chat.py", "--model", tmp_path, "--tokens", "5", "hello", "and then")
    assert len(re.findall(r"then [1-9]\d* tokens a second", printout)) == 2


def test_quantized_models_are_smallest_and_keep_the_perplexity(tmp_path, words):
    transformers = pytest.importorskip("transformers")
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 2048}
    config = transformers.BertConfig(
        vocab_size=len(words), hidden_size=128, is_decoder=True, **sizes
    )
    transformers.BertLMHeadModel(config).save_pretrained(tmp_path)
    options = "--model", tmp_path, "--densities", "0.5", "--blocks", "32", "--passages", "8"
    rows = re.findall(r"([\d.]+) +(\d+) +\S+x +\S+x", run("smaller_model.py", *options))
    dense, int8, int4, calibrated, by_norm = [tuple(map(float, row)) for row in rows]
    assert int8[0] == pytest.approx(dense[0], rel=0.01)
    assert int4[0] == pytest.approx(dense[0], rel=0.03)
    assert int4[1] <= int8[1] < calibrated[1] == by_norm[1] < dense[1]
