"""What the fuzzer seldom meets of `linear`, int8 weights, groups and attention."""

import gc
import weakref

import pytest
import torch
from isolated import isolated
from softmax import reference
from triton.runtime.errors import InterpreterError

import tilemul as tm
import tilemul.torch as tt
from tilemul.torch._dispatch import compute
from tilemul.torch._ops._quantized import QuantizedLinear

F = torch.nn.functional


def test_bias_and_activation_need_no_launch_of_their_own(draw, check, launches):
    x, weight, bias = draw(40, 64), draw(48, 64), draw(48)
    expected = F.linear(x.double(), weight.double(), bias.double()).relu()
    check(tt.linear(x, weight, bias, activation="relu"), expected)
    assert len(launches) == 1


def test_a_split_sum_gets_its_bias_and_activation_once(draw, check, launches):
    ours = [x.requires_grad_() for x in (draw(16, 6000), draw(24, 6000), draw(24))]
    wide = [x.detach().double().requires_grad_() for x in ours]
    result, expected = tt.linear(*ours, activation="relu"), F.linear(*wide).relu()
    assert len(launches) == 2
    check(result, expected)
    check(torch.autograd.grad(result.sum(), ours[2])[0], (expected > 0).sum(0))


@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu"])
def test_activations_far_from_zero(draw, activation):
    x = draw(6, 1, dtype=torch.float32)
    x[:, 0] = torch.tensor([-1e30, -200, 200, 1e30, torch.inf, torch.nan])
    result = tt.linear(x, torch.ones_like(x[:1]), activation=activation)
    torch.testing.assert_close(result, x.relu(), equal_nan=True)


@pytest.mark.parametrize("rows", [1, 70])
def test_an_int8_layer(draw, check, launches, rows):
    x = draw(rows, 96, dtype=torch.float32).requires_grad_()
    layer = torch.nn.Linear(96, 80, device=x.device)
    weight = tt.accelerate(layer, weights="int8").weight.double()
    result = layer(x)
    torch.testing.assert_close(result, F.linear(x.double(), weight, layer.bias.double()).float())
    result.sum().backward()
    torch.testing.assert_close(x.grad, weight.sum(0).float().expand(rows, -1))
    assert [leading[0].dtype for _, leading in launches] == [torch.int8] * 2


def test_int8_weights_fuse_an_activation(draw, check, launches):
    x, values, scales = draw(8, 64), draw(40, 64, dtype=torch.int8), draw(40, 2).bfloat16()
    bias, weight = draw(40), values * scales.double().repeat_interleave(32, 1)
    expected = F.linear(x.double(), weight, bias.double()).relu()
    result = compute(
        QuantizedLinear("int8", values.shape, "relu", 8), (x.requires_grad_(), values, scales, bias)
    )
    assert len(launches) == 1
    check(result, expected)
    check(torch.autograd.grad(result.sum(), x)[0], (expected > 0).double() @ weight)


def test_more_groups_than_a_program_reads_at_once(draw, check):
    counts = torch.randint(0, 40, (140,)) // 13
    a, b = draw(int(counts.sum()), 16), draw(140, 16, 16)
    expected = torch.cat([x @ w for x, w in zip(a.split(counts.tolist()), b, strict=True)])
    check(tt.grouped_matmul(a, b, counts.cumsum(0).to(a.device)), expected)


@pytest.mark.parametrize("ends", [[30, 20, 50], [10, 20, 40], [-5, 20, 50], [10, 2**32 + 20, 50]])
@pytest.mark.parametrize("b", [(3, 50, 16), (50, 16), (3, 50, 0)])
def test_bad_offsets(draw, monkeypatch, ends, b):
    a, b, offsets = draw(50, 50), draw(*b), torch.tensor(ends)
    with pytest.raises(ValueError, match="offset"):
        tt.grouped_matmul(a, b, offsets)
    # On the device, the host cannot read them without waiting.
    if a.is_cpu:
        monkeypatch.setattr("tilemul.torch._backends.triton._lowering._check_ends", lambda *_: None)
        with pytest.raises(InterpreterError, match="offsets must not fall"):
            tt.grouped_matmul(a, b, offsets)


def fail_on_the_device():
    a = torch.ones(50, 50, device="cuda")
    with pytest.raises(RuntimeError, match="device-side assert"):
        tt.grouped_matmul(a, a, torch.tensor([30, 20, 50], device="cuda"))
        torch.cuda.synchronize()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_bad_offsets_on_a_gpu_end_its_context():
    isolated(fail_on_the_device)


@pytest.mark.parametrize(
    ("queries", "keys", "options"),
    [
        (200, 200, {"causal": True}),
        (1, 300, {"causal": True, "window": 100}),
        (150, 260, {"layout": tm.layouts.random((150, 260), 0.3, block=(32, 64), seed=0)}),
        (20, 2200, {"layout": tm.layouts.random((20, 2200), 0.02, block=8, seed=0)}),
    ],
    ids=["causal", "decoding", "layout", "long list"],
)
def test_attention_over_several_tiles(draw, queries, keys, options):
    shapes = (1, 2, queries, 16), (1, 1, keys, 16), (1, 1, keys, 24), (1, 2, queries, 24)
    *inputs, upstream = (draw(*shape).normal_() for shape in shapes)
    expected = reference(*(x.cpu().numpy() for x in (*inputs, upstream)), **options)
    result = tt.attention(*[x.requires_grad_() for x in inputs], **options)
    found = result, *torch.autograd.grad(result, inputs, upstream)
    for ours, right in zip(found, map(torch.tensor, expected), strict=True):
        torch.testing.assert_close(ours.cpu().double(), right, rtol=4e-3, atol=4e-3)


def test_a_hidden_nan_stays_out_of_attention_and_a_seen_one_shows(draw):
    q, k, v = (draw(1, 1, 40, 16) for _ in range(3))
    expected = tt.attention(q, k, v, causal=True)
    v[0, 0, 25, 3] = expected[0, 0, 25:, 3] = torch.nan
    torch.testing.assert_close(tt.attention(q, k, v, causal=True), expected, equal_nan=True)


def test_alike_calls_of_attention_keep_their_own_layouts(draw):
    q = draw(1, 2, 64, 16).normal_()
    first, second = (tm.layouts.random(64, 0.5, block=16, seed=seed) for seed in (0, 1))
    for layout in [first, second, None, [first, second], [second, first]] * 2:
        expected = reference(*[q.cpu().numpy()] * 4, layout=layout)[0]
        result = tt.attention(q, q, q, layout).cpu().double()
        torch.testing.assert_close(result, torch.tensor(expected), rtol=4e-3, atol=4e-3)
    watched = weakref.ref(first)
    del first, layout
    gc.collect()
    assert watched() is None


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_attention_applies_its_rules_after_a_good_call(draw, needs_gradient):
    q = draw(1, 2, 32, 16).requires_grad_(needs_gradient)
    layout, short = tm.layouts.random(32, 0.5, block=16, seed=0), q[:, :, :16]
    tt.attention(q, q, q, layout)
    for error, message, arguments, key_mask in [
        (ValueError, "the layout has shape", (q, short, short, layout), None),
        (ValueError, "3 layouts for 2 heads", (q, q, q, [layout] * 3), None),
        (TypeError, "Layout", (q, q, q, layout.mask), None),
        (TypeError, "k must be a tensor", (q, None, q, layout), None),
        (TypeError, "float32", (q, q, q.float(), layout), None),
        (TypeError, "key_mask must hold bools", (q, q, q, layout), draw(1, 32)),
    ]:
        with pytest.raises(error, match=message):
            tt.attention(*arguments, key_mask=key_mask)


def test_attention_names_its_limit_of_features(draw):
    q = draw(1, 1, 4, 264)
    with pytest.raises(NotImplementedError, match="up to 256 features, not 264"):
        tt.attention(q, q, q)


def test_planned_products_follow_the_flag_for_tf32(draw, launches):
    x, weight = (draw(32, 32, dtype=torch.float32).requires_grad_() for _ in range(2))
    sparse = tt.BlockSparseLinear(32, 32, density=0.5, block=16, gated=True).to(x.device)
    int8 = tt.accelerate(torch.nn.Linear(32, 32), weights="int8").to(x.device)
    try:
        for precision, mode in ("highest", "ieee"), ("high", "tf32"):
            torch.set_float32_matmul_precision(precision)
            launches.clear()
            y = int8(sparse(tt.linear(x, weight, weight[0], activation="gelu")))[None, None]
            tt.attention(y, y, y).sum().backward()
            assert {launch.fixed.get("MODE") for launch, _ in launches} - {None} == {mode}
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("weights", [None, "int8"])
@torch.no_grad()
def test_a_fused_model_moves_to_the_gpu_and_back(monkeypatch, weights):
    monkeypatch.delenv("TILEMUL_TORCH_BACKEND")
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).eval()
    x = torch.randn(2, 9, 64)
    expected, error = model(x), 0.05 if weights else 1e-4
    tt.accelerate(model, weights=weights)
    for device in "cpu", "cuda", "cpu":
        result = model.to(device)(x.to(device)).cpu()
        torch.testing.assert_close(result, expected, rtol=0, atol=error)
