"""Fused blocks in PyTorch's and Hugging Face's transformers, and their caches."""

import copy
import itertools

import pytest
import torch
from fusing import assert_alike, is_fused, replay_of, twins
from torch import nn
from torch.testing import assert_close

import tilemul.torch as tt
from tilemul.torch._fusion._blocks import repeated_blocks

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore")

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 50}
SIZES |= {"num_attention_heads": 4, "initializer_range": 0.15, "pad_token_id": 0}
SIZES |= {"bos_token_id": 1, "eos_token_id": None}


def decoder(name="Llama", **more):
    kind = getattr(transformers, f"{name}ForCausalLM", transformers.GPT2LMHeadModel)
    more = more if name == "GPT2" else {"num_key_value_heads": 2} | more
    return kind(kind.config_class(**SIZES, **more)).eval()


def t5():
    sizes = {"d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 2, "num_heads": 4}
    config = transformers.T5Config(vocab_size=50, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config).eval()


def are_whole_programs(model):
    replays = [replay_of(block) for block in repeated_blocks(model)]
    return {(x.refusal, x.programs, x.operators) for x in replays} == {(None, 1, ())}


@pytest.fixture
def tokens():
    return torch.randint(2, 50, (2, 7))


DECODERS = {
    "llama": decoder,
    "eager attention": lambda: decoder(attn_implementation="eager"),
    "window": lambda: decoder("Mistral", sliding_window=5),
    "gpt2": lambda: decoder("GPT2"),
    "t5": t5,
}
WAYS = {
    "greedy": {},
    "sampling": {"do_sample": True},
    "beams": {"num_beams": 3},
    "static cache": {"cache_implementation": "static"},
    "no cache": {"use_cache": False},
    "hidden states": {"output_hidden_states": True},
}


@pytest.mark.parametrize("name", DECODERS)
def test_generate_gives_the_same_tokens_and_logits(name, tokens, subtests):
    padding = torch.arange(7) >= torch.tensor([[0], [3]])
    common = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
    plain = DECODERS[name]()
    for i, (way, options) in enumerate(WAYS.items()):
        with subtests.test(way):
            pair, results = twins(copy.deepcopy(plain)), []
            for model in pair:
                torch.manual_seed(1)
                mask = (padding | bool(i % 2)).long()
                result = model.generate(tokens, attention_mask=mask, **common, **options)
                results.append({x: y for x, y in result.items() if isinstance(y, tuple)})
                results[-1]["tokens"] = result.sequences
            assert_close(results[1], results[0], rtol=1e-3, atol=1e-4)
            last = repeated_blocks(pair[1])[-1]
            assert is_fused(last), replay_of(last).refusal


def test_a_draft_is_checked_against_a_cache_that_is_cropped(tokens):
    pair, prompt = twins(decoder()), tokens[:1].repeat(1, 2)
    options = {"max_new_tokens": 12, "prompt_lookup_num_tokens": 3, "eos_token_id": 10**6}
    results = [x.generate(prompt, **options) for x in pair]
    assert torch.equal(*results)


def cache_of(result):
    return next(x for x in result.values() if isinstance(x, transformers.Cache))


def step(model, cache, token=3):
    batch = len(cache.layers[0].keys)
    return model(torch.full((batch, 1), token), past_key_values=cache).logits


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ["llama", "window"])
def test_a_step_appends_to_the_cache_in_place(name, mode, tokens):
    plain, fused = twins(DECODERS[name]())
    with mode():
        caches, places = [cache_of(model(tokens)) for model in (plain, fused)], []
        for token in range(45):
            ours, theirs = step(fused, caches[1], token), step(plain, caches[0], token)
            assert_close(ours, theirs, rtol=1e-4, atol=1e-4)  # each cache has its own roundings
            places.append(caches[1].layers[1].keys.untyped_storage().data_ptr())
    assert sum(a != b for a, b in itertools.pairwise(places)) == 1
    assert_close(caches[1].layers[1].values, caches[0].layers[1].values)
    assert are_whole_programs(fused)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "hold",
    [
        lambda x: x,
        lambda x: x[:, :, -1],
        torch.Tensor.detach,
        torch.Tensor.numpy,
        torch.from_dlpack,
    ],
)
def test_what_a_user_holds_of_a_cache_is_never_written_nor_shared(hold, mode, tokens):
    _, fused = twins(decoder())
    with mode():
        cache = cache_of(fused(tokens))
        step(fused, cache)
        held = hold(cache.layers[0].keys)
        before = copy.deepcopy(held)
        cache.crop(-2)
        for token in 8, 9:
            step(fused, cache, token)
        cache.layers[0].keys.zero_()
        assert_close(held, before, rtol=0, atol=0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: [copy.copy(y) for y in x]])
@torch.no_grad()
def test_two_continuations_of_one_cache_stay_apart(duplicate, tokens):
    logits = []
    for model in twins(decoder()):
        first = cache_of(model(tokens))
        step(model, first)
        second = copy.copy(first)
        second.layers = duplicate(first.layers)
        turns = enumerate([first, second, first, second])
        logits.append([step(model, cache, token) for token, cache in turns])
    assert_close(*logits)


@torch.no_grad()
def test_a_concatenation_that_replaces_nothing_is_a_copy():
    class Prefixed(nn.Sequential):
        def forward(self, x):
            self.longer = torch.cat([self.prefix, self[0](x)], 1)
            return self.longer

    plain = Prefixed(nn.Linear(16, 16))
    plain.prefix = torch.randn(2, 3, 16)
    pair = twins(plain)
    assert_alike(pair, torch.randn(2, 4, 16))
    assert is_fused(pair[1])
    assert pair[1].longer.is_contiguous()


@pytest.mark.parametrize(
    ("dtype", "weights", "allowed"),
    [(torch.bfloat16, None, 0.03), (torch.float16, None, 0.004), (torch.float32, "int8", 0.03)],
)
@pytest.mark.parametrize("has_adapter", [False, True])
@torch.no_grad()
def test_half_types_int8_and_lora_are_one_program(dtype, weights, allowed, has_adapter, tokens):
    fused = tt.accelerate(decoder().to(dtype), weights=weights)
    pair = [tt.densify(copy.deepcopy(fused)), fused]
    if has_adapter:
        peft = pytest.importorskip("peft")
        for i, model in enumerate(pair):
            torch.manual_seed(0)
            config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
            config.lora_alpha = 1
            pair[i] = peft.get_peft_model(model, config).eval()
    expected, found = (model(tokens, use_cache=False).logits.float() for model in pair)
    assert (found - expected).norm() < allowed * expected.norm()
    assert are_whole_programs(fused)
    if has_adapter:
        with pair[0].disable_adapter(), pair[1].disable_adapter():
            expected, found = (model(tokens).logits.float() for model in pair)
        assert (found - expected).norm() < allowed * expected.norm()


CAUSAL = nn.Transformer.generate_square_subsequent_mask(6)
PADDING = torch.arange(6) >= torch.tensor([[6], [4]])


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": "gelu"}])
def test_pytorchs_encoder_layer_is_one_program(batch_first, options):
    pair = twins(nn.TransformerEncoderLayer(32, 4, 48, batch_first=batch_first, **options))
    x = torch.randn((2, 6, 32) if batch_first else (6, 2, 32))
    for masks in (
        {},
        {"src_mask": CAUSAL, "is_causal": True},
        {"src_key_padding_mask": PADDING},
        {"src_mask": CAUSAL.isinf(), "src_key_padding_mask": PADDING},
    ):
        assert_alike(pair, x, **masks)
        assert (replay_of(pair[1]).refusal, replay_of(pair[1]).programs) == (None, 1)


@pytest.mark.parametrize("batch_first", [True, False])
def test_pytorchs_attention_and_decoder_layer_are_fused(batch_first):
    x, memory = torch.randn(2, 6, 6, 32)
    pair = twins(nn.MultiheadAttention(32, 4, batch_first=batch_first))
    for options in {}, {"need_weights": False}, {"average_attn_weights": False}:
        for others in (x, x), (memory, memory):
            assert_alike(pair, x, *others, attn_mask=CAUSAL.isinf(), **options)
            assert is_fused(pair[1])
    pair = twins(nn.TransformerDecoderLayer(32, 4, 48, batch_first=batch_first))
    assert_alike(pair, x, memory, CAUSAL)
    assert is_fused(pair[1])


@torch.no_grad()
def test_int8_and_sparse_layers_in_pytorchs_encoder_layer():
    x = torch.randn(2, 6, 64)
    for convert in lambda m: tt.accelerate(m, weights="int8"), lambda m: tt.sparsify(m, 0.5):
        layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval()
        fused = tt.accelerate(convert(layer))
        assert_close(fused(x), tt.densify(copy.deepcopy(fused))(x), rtol=0, atol=0.02)
        assert is_fused(fused), replay_of(fused).refusal
