"""`tt.sparsify` with calibration, against plain least squares."""

import copy
import inspect
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tilemul.torch as tt
from tilemul.torch._training import _calibration


def correlated(rows, features, dtype=torch.float32):
    """With a mean, unequal variances, and most of them in a few directions."""
    mixed = torch.randn(rows, 4) @ torch.randn(4, features) + 0.5 * torch.randn(rows, features)
    return (mixed * torch.rand(features).add(0.5) + 3).to(dtype)


def pruned(model, *arguments, **options):
    return tt.sparsify(copy.deepcopy(model), *arguments, **options)


def error(ours, theirs, x):
    return (ours(x) - theirs(x)).square().mean().item()


def least_error(dense, mask, x):
    """That any weights on this mask could have."""
    x, y, total = x.double(), dense(x).double(), 0
    for row, wanted in zip(mask, y.T, strict=True):
        kept = torch.cat([x[:, row], x.new_ones(len(x), int(dense.bias is not None))], 1)
        total += (kept @ torch.linalg.lstsq(kept, wanted).solution - wanted).square().sum()
    return total.item() / y.numel()


@pytest.mark.filterwarnings("ignore:sparsify left outputs")
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    ("block", "density"), [(1, 0.5), (4, 0.3), (4, 0.75), ((8, 3), 0.5), ((2, 16), 0.7)]
)
def test_the_kept_weights_are_refitted(block, density, bias):
    dense, x = nn.Linear(45, 22, bias), correlated(3000, 45)
    layer, by_norm = (pruned(dense, density, block, calibration=c) for c in (x.split(700), None))
    assert layer.layout.nblocks == by_norm.layout.nblocks
    assert error(layer, dense, x) < 1.1 * least_error(dense, layer.to_dense() != 0, x)
    assert error(layer, dense, x) < 0.4 * error(by_norm, dense, x)


def test_blocks_that_others_can_stand_in_for_go_first():
    dense, x = nn.Linear(16, 8), torch.randn(4000, 16)
    x[:, 4:8], x[:, 12:] = x[:, :4], 7
    dense.weight.data[:, 8:12] *= 0.5
    layer = pruned(dense, 0.5, 4, calibration=[x])
    assert error(layer, dense, x) < 1e-3 * dense(x).var(0).mean()
    assert_close(pruned(dense, 1, 4, calibration=x).to_dense(), dense.weight)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_types_and_hard_inputs(dtype):
    dense = nn.Linear(64, 16, dtype=dtype)
    few = correlated(3, 64, dtype)
    for x in few, few[0], 0 * few, few + 1000, few * torch.logspace(-9, 9, 64, dtype=dtype):
        layer = pruned(dense, 0.5, 8, calibration=[x], gated=True)
        assert layer.values.dtype == dtype
        assert (layer(x) - dense(x)).norm() < 0.1 * dense(x).norm()


class Model(nn.Module):
    def __init__(self, depth=3):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(depth))
        self.dropout = nn.Dropout()

    def forward(self, x, attention_mask=None):
        for layer in self.layers:
            x = x + self.dropout(layer(input=x)).tanh()
        return x


def test_kinds_of_batch_and_padding():
    model, x = Model(), correlated(600, 16).view(3, 200, 16)
    padded, mask = torch.cat([x, 100 * x], 1), (torch.arange(400) < 200).expand(3, -1)
    expected = pruned(model, 0.5, 4, calibration=[x])
    assert all(module.training for module in expected.modules())
    for batches in iter([(x,)]), [[x, None]], {"x": padded, "attention_mask": mask}:
        ours = pruned(model, 0.5, 4, calibration=batches)
        assert_close(ours.state_dict(), expected.state_dict(), rtol=0, atol=1e-4)


def test_a_layer_learns_from_pruned_ones_with_few_statistics_alive(monkeypatch):
    alive, counts, means = weakref.WeakSet(), [], []

    class Counted(_calibration.Moments):
        def covariance(self, is_centred):
            counts.append(len(alive)), means.append(self.mean())
            return super().covariance(is_centred)

        def add(self, rows):
            alive.add(self), super().add(rows)

    monkeypatch.setattr(_calibration, "Moments", Counted)
    x = correlated(500, 16)
    model = pruned(Model(9), 0.5, 4, calibration=[x]).eval()
    assert max(counts) == 2
    del model.layers[-1]
    assert_close(means[-1], model(x).mean(0).double(), rtol=0, atol=1e-5)


def test_the_fused_path_of_an_encoder_is_off_meanwhile():
    model = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    x = torch.randn(4, 50, 16)
    tt.sparsify(model, 0.5, 4, filter=lambda name, _: "linear" in name, calibration=x)
    assert model.linear2.layout.density == 0.5
    assert torch.backends.mha.get_fastpath_enabled()


def test_warnings():
    model = Model()
    model.unused = nn.Linear(16, 16)
    with pytest.warns(UserWarning, match="left unused dense: calibration never ran it.* 3 of 4"):
        tt.sparsify(model, 0.5, 4, calibration=[correlated(50, 16)])
    assert tt.report(model).startswith("3 of 4 layers are block-sparse, at a density of 0.50.")
    dense = nn.Linear(16, 16)
    dense.weight.data[:4] *= 0.01
    with pytest.warns(UserWarning, match="outputs of the model without any weights"):
        pruned(dense, 0.5, 4)


def test_a_failure_leaves_the_model_as_it_was():
    model, x = Model(), correlated(50, 16)
    before = copy.deepcopy(model.state_dict())
    for batches, kind, message in [
        ([], ValueError, "no batches"),
        (["some text"], TypeError, "a tensor, a tuple or a dict, not str"),
        ([x, x * torch.nan], ValueError, r"layers\.0 have a NaN"),
        ([x, (x, x, x)], TypeError, "positional arguments"),
    ]:
        with pytest.raises(kind, match=message):
            tt.sparsify(model, 0.5, 4, calibration=batches)
        assert_close(model.state_dict(), before, rtol=0, atol=0)
        assert all(each.training and "forward" not in vars(each) for each in model.modules())


def weights_of(model, batches, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = pruned(model, 0.5, 4, calibration=batches, **options)
    layers = model.named_modules()
    return {name: x.to_dense() for name, x in layers if isinstance(x, tt.BlockSparseLinear)}


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    ("dtype", "of_inputs", "of_weights"),
    [
        *((torch.float32, x, w) for x, w in [(-100, 0), (120, -9), (0, -100), (-100, 110)]),
        *((torch.float64, x, w) for x, w in [(-900, 0), (1015, -9), (-900, 1000), (0, -900)]),
        *((torch.bfloat16, 100, -110), (torch.float16, 11, -3), (torch.float16, -4, 14)),
    ],
)
def test_scales_do_not_matter(dtype, of_inputs, of_weights, bias):
    dense = nn.Linear(32, 12, bias, dtype=dtype)
    batches = [correlated(100, 32, dtype) * scale for scale in (0.25, 1, 0.5)]
    expected = weights_of(dense, batches)[""]
    dense.weight.data *= 2.0**of_weights
    scaled = weights_of(dense, [x * 2.0**of_inputs for x in batches])[""]
    assert_close(scaled.double() / 2.0**of_weights, expected.double(), rtol=0, atol=2e-3)


def test_rows_of_unlike_scales_and_weights_at_the_limit():
    dense, x = nn.Linear(32, 8), correlated(200, 32)
    expected, scales = weights_of(dense, [x])[""], torch.tensor([1e-25] * 4 + [1e25] * 4)[:, None]
    dense.weight.data *= scales
    assert_close(weights_of(dense, [x])[""] / scales, expected, rtol=0, atol=1e-4)
    nn.init.constant_(dense.half().weight, 65504)
    layer = pruned(dense, 0.5, 4, calibration=[x.half()])
    assert layer.values.isfinite().all() and layer.bias.isfinite().all()


def padded(sequences, length, fill, side="right"):
    """With the mask of what is real."""
    order = slice(None, None, -1 if side == "left" else 1)

    def pad(x, fill):
        return torch.cat([x, x.new_full((length - len(x), *x.shape[1:]), fill)][order])

    masks = [pad(torch.ones(len(x), dtype=torch.int64), 0) for x in sequences]
    return torch.stack([pad(x, fill) for x in sequences]), torch.stack(masks)


def assert_alike(model, batch, alone, **options):
    ours, expected = weights_of(model, [batch], **options), weights_of(model, alone, **options)
    assert expected
    assert_close(ours, expected, rtol=0, atol=1e-5)


LENGTHS = 9, 4, 7, 4, 12, 2
SIZES = {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "num_key_value_heads": 2}
EXPERTS |= {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 16}


@pytest.mark.parametrize(
    ("family", "options"), [("OPT", {"ffn_dim": 16}), ("Qwen2Moe", EXPERTS), ("GPT2", {})]
)
def test_padding_has_no_effect_on_a_language_model(family, options):
    hf = pytest.importorskip("transformers")
    config = getattr(hf, f"{family}Config")(**SIZES, **options, tie_word_embeddings=False)
    model = hf.AutoModelForCausalLM.from_config(config).double()
    if family == "Qwen2Moe":
        model.set_experts_implementation("eager")
    texts = [torch.randint(3, 40, (length,)) for length in LENGTHS]
    (ids, mask), (left, lefts_mask) = padded(texts, 12, 1), padded(texts, 15, 2, "left")
    square = mask.bool()[:, None, None] & torch.ones(12, 12, dtype=torch.bool).tril()
    expected = weights_of(model, [text[None] for text in texts])
    mask_place = [*inspect.signature(model.forward).parameters].index("attention_mask")
    for batch in (
        {"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask.bool(), -100)},
        hf.BatchEncoding({"input_ids": left, "attention_mask": lefts_mask}),
        (ids, *[None] * (mask_place - 1), mask),
        *[{"input_ids": ids, "attention_mask": square}] * (family != "OPT"),
    ):
        assert_close(weights_of(model, [batch]), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("family", ["Bart", "T5"])
@pytest.mark.parametrize("targets_by", ["a mask", "labels", "the pad token"])
def test_padding_has_no_effect_on_an_encoder_and_a_decoder(family, targets_by):
    hf = pytest.importorskip("transformers")
    sizes = {"d_ff": 16, "d_kv": 8, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    if family == "Bart":
        sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
        sizes = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in sizes.items()}
    config = getattr(hf, f"{family}Config")(vocab_size=40, d_model=16, **sizes)
    model = hf.AutoModelForSeq2SeqLM.from_config(config).double()
    sources, targets = ([torch.randint(3, 40, (n,)) for n in x] for x in (LENGTHS, LENGTHS[::-1]))
    name = "labels" if targets_by == "labels" else "decoder_input_ids"
    fill = {"a mask": 5, "labels": -100, "the pad token": config.pad_token_id}[targets_by]
    (ids, mask), (target_ids, target_mask) = padded(sources, 12, 7), padded(targets, 12, fill)
    batch = {"input_ids": ids, "attention_mask": mask, name: target_ids}
    if targets_by == "a mask":
        batch["decoder_attention_mask"] = target_mask
    alone = [{"input_ids": a[None], name: b[None]} for a, b in zip(sources, targets, strict=True)]
    assert_alike(model, batch, alone)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("batch_first", [True, False])
def test_padding_has_no_effect_on_pytorchs_transformer(batch_first):
    model = nn.Transformer(8, 2, 1, 1, 16, batch_first=batch_first, dtype=torch.float64)
    lengths = 3, 6, 2, 6, 5, 4  # as many as the longest
    sides = [[torch.randn(n, 8).double() for n in each] for each in (lengths, lengths[::-1])]

    def call(src, tgt):
        causal = torch.ones(tgt.shape[1], tgt.shape[1], dtype=torch.bool).triu(1)
        return *(x if batch_first else x.transpose(0, 1) for x in (src, tgt)), None, causal, None

    (src, real), (tgt, real_targets) = (padded(side, 6, 50) for side in sides)
    hidden = torch.zeros(6, 6).double().masked_fill(real == 0, -torch.inf)
    alone = [call(a[None], b[None]) for a, b in zip(*sides, strict=True)]
    assert_alike(model, (*call(src, tgt), hidden, real_targets == 0, hidden), alone)


class Tagger(nn.Module):
    """It makes its own mask, unless it is given one."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Sequential(nn.Embedding(40, 8), nn.Linear(8, 8))
        self.encoder, self.head = nn.TransformerEncoderLayer(8, 2, 16), nn.Linear(8, 8)

    def forward(self, ids, mask=None):
        hidden = ids == 0 if mask is None else mask == 0
        x = self.encoder(self.embedding(ids).transpose(0, 1), src_key_padding_mask=hidden)
        return self.head(x.flatten(0, 1))


def test_a_mask_that_the_model_makes_or_names_itself():
    model, texts = Tagger().double(), [torch.randint(3, 40, (length,)) for length in LENGTHS]
    for batch in padded(texts, 12, 0)[0], padded(texts, 13, 5, "left"):
        assert_alike(model, batch, [text[None] for text in texts])


@pytest.mark.parametrize("reach", [2, 16])
def test_a_mask_between_positions_is_no_padding(reach):
    class Outer(nn.Sequential):
        def forward(self, x):
            return self[0](x, torch.ones(16, 16).tril().triu(-reach))

    model, x = Model(1), correlated(256, 16).view(16, 16, 16)
    assert_close(*([*weights_of(each, [x]).values()] for each in (Outer(model), model)))


class OfOneLength(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.expert = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x, attention_mask):
        rows = self.first(x.view(6 * 12, 8))
        return self.expert(rows[rows[:, 0] > 0])


def test_a_model_that_takes_only_whole_batches():
    model, rows = OfOneLength().double(), [torch.randn(length, 8).double() for length in LENGTHS]
    ours = weights_of(model, [padded(rows, 12, 50)], filter=lambda name, _: name == "first")
    assert_close(ours["first"], weights_of(model.first, rows)[""])
    with pytest.raises(ValueError, match="which inputs of expert are padding"):
        weights_of(model, [padded(rows, 12, 50)])
