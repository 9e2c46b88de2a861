"""The operators of a fused module give what PyTorch's give: natively, or by staying in PyTorch."""

import collections
import functools
import math

import fuzz
import pytest
import torch
from exact import Draw
from fuzz import blocks

from tilemul import _native
from tilemul.torch._fusion import _elementwise_rules, _operators
from tilemul.torch._fusion._graph import term

WIDTH = 8
SIZES = (1, 5), (4, 3), (2, 2)  # batch and length
ATTEND = "F.scaled_dot_product_attention"


def inputs_of(batch=2, length=5, dtype=torch.float32):
    return blocks.plain_inputs(batch, length, WIDTH, dtype)


def check(code, *calls, dtype=torch.float32):
    """The statements end with a result, or several. It returns the replay of each call."""
    torch.manual_seed(0)
    *lines, results = code.split("; ")
    lines.append(f"return {results}, self.square(self.matrix)")  # which makes it worth fusing
    plain, fused = blocks.twins_of(blocks.module_of(lines, WIDTH, dtype))
    replays = []
    for inputs in calls or [inputs_of(*sizes, dtype) for sizes in SIZES]:
        blocks.assert_alike(plain, fused, inputs)
        replays.append(blocks.replay_for(fused, inputs))
    return replays


def each_of(names, form):
    return ", ".join(form.replace("OP", name) for name in names.split())


NATIVE = [
    each_of("abs exp tanh sigmoid erf sin cos relu neg negative square reciprocal", "x.OP()"),
    each_of("log sqrt rsqrt", "torch.OP(x.abs())"),
    each_of("silu gelu leaky_relu hardtanh", "F.OP(x)") + ", F.gelu(x, approximate='tanh')",
    each_of("relu6 hardsigmoid hardswish", "F.OP(4 * x)"),
    each_of("add sub subtract mul multiply div divide true_divide maximum minimum", "x.OP(y)"),
    each_of("eq ne lt le gt ge", "torch.OP(x, y), x.OP(0.5)"),
    each_of("+ - * / == != < <= > >=", "x OP y, 2 OP x") + ", -x, ~m, m.logical_not()",
    "x.add(y, alpha=3), x.sub(y, alpha=0.5), torch.rsub(x, y, alpha=2), x / x.shape[1]",
    each_of("2 3 0.5 -0.5 -1", "x.abs() ** OP"),
    "x.clamp(-0.5, 1), x.clip(max=0), x.clamp_min(0.1), x.clamp_max(0.1), F.dropout(x, 0.5, False)",
    "x.masked_fill(y > 0, -torch.inf), torch.where(x > 0, x, y), x.where(y > 0, 2.0)",
    each_of("float half bfloat16 bool cpu", "x.OP()") + ", i.long(), i.float(), m.type_as(x)",
    "F.dropout(x, 0.0, inplace=True)",
    "x.to(torch.float16), x.to('cpu', dtype=torch.bfloat16), m.to(x), x.type(torch.float16)",
    each_of("zeros ones", "torch.OP(2, len(x)), x.new_OP(x.shape), torch.OP_like(x.mT)"),
    "torch.full((len(x), 2), 0.5), torch.full_like(x, 3)",
    each_of("sum mean amax var std softmax log_softmax", "x.OP(-1), torch.OP(x.mT, dim=1)"),
    "self.norm(x), F.rms_norm(x, [8], self.gain), F.normalize(x, dim=-1), self.table(i)",
    "x.view(-1, 4), x.mT.reshape(-1), x.view_as(y), x.reshape_as(y), x.flatten(1)",
    "x.unflatten(2, (2, -1)), x.permute(2, 0, 1), x.swapaxes(0, 1), x.swapdims(1, 2), x[0].t()",
    "x.unsqueeze(1).squeeze(1), x[:, :1].expand_as(y), x[:1].broadcast_to(y.shape), (-x).detach()",
    "x[..., None].expand(-1, -1, -1, 2), x[:, 1:, ::3], x.select(1, -1), x.narrow(2, 1, 3)",
    "*x.unbind(-1), *x.split(3, -1), *x.split([3, 5], 2), *x.chunk(3, -1)",
    "x.mT.contiguous(), x.mT.clone(), torch.stack([x, y], 1), torch.stack([x, y], -1)",
    each_of("cat concat concatenate", "torch.OP([x, y], -1), torch.OP([x, y])"),
    "t = x * 2; t += y; t.mT.relu_(); t.mul_(3).clamp_(max=2); u = -x; u.copy_(y[0]); t, u",
    "F.gelu(self.wide(x)), F.linear(x, self.matrix, self.gain), x @ y.mT, x.matmul(self.matrix)",
    "x[0].mm(y[0].t()), x.bmm(y.mT), torch.addmm(self.gain, x[0], self.matrix)",
    "x[..., :1].baddbmm(x, y.mT, beta=0.5, alpha=2), torch.einsum('bld,bmd->blm', x, y)",
    each_of("None m[:,None] m[0] is_causal=True scale=0.3", f"{ATTEND}(*[heads(x)] * 3, OP)"),
    f"{ATTEND}(heads(x), *[repeated(heads(y)[:, :2])] * 2), {ATTEND}(x, y, y, x @ y.mT)",
    f"{ATTEND}(heads(x), *[heads(y)[:, :2]] * 2, enable_gqa=True)",
    "F.conv1d(x.mT, self.matrix.view(4, 8, 2))",
    "F.conv2d(x[:, None], self.matrix.view(16, 1, 2, 2))",
    "F.conv3d(x[:, None, None], self.matrix.view(8, 1, 1, 2, 4), self.gain, padding=1)",
    each_of("max avg", "F.OP_pool1d(x, 2), F.OP_pool2d(x[None], 2)"),
    each_of("max avg", "F.OP_pool3d(x[None, None], (1, 2, 3))"),
    "F.adaptive_avg_pool2d(x[None], 1), F.batch_norm(x.mT, self.gain, self.gain.abs())",
]


@pytest.mark.parametrize("code", NATIVE)
def test_a_rule_is_native_and_right(code):
    for replay in check(code):
        assert replay and replay.programs == 1 and not replay.operators


def test_the_table_has_every_rule(monkeypatch):
    unused = {name for name in _operators._BY_NAME if not name.startswith("__")}

    def noting(name, rule, *args, **kwargs):
        unused.discard(name)
        return rule(*args, **kwargs)

    for name, rule in _operators._BY_NAME.items():
        monkeypatch.setitem(_operators._BY_NAME, name, functools.partial(noting, name, rule))
    for code in NATIVE:
        check(code, inputs_of())
    assert not unused


@pytest.mark.parametrize(
    "code",
    [
        "torch.reshape(x, 1, -1)",
        "torch.maximum(2, x)",
        "torch.eq(2, x)",
        "torch.add(x, y, alpha=True)",
        "x.sum(-1, 1)",
        "t = x @ y.mT; t.add_(t.mT)",
        "t = x @ y.mT; t.copy_(t.mT)",
        "self.table(i + 100); x",
        "torch.einsum('bld,d->lbd', x, self.gain).view(-1)",
    ],
)
def test_what_pytorch_refuses_is_refused(code):
    assert check(code, inputs_of()) == [None]


@pytest.mark.parametrize(
    "code",
    [
        "t = -x; x[:], t, t.view(t.shape)",
        "t = -x; t[1:].add_(t[0])",
        "torch.rsub(x.mT.contiguous().mT, y)",
        "x.half()[:, :1].expand_as(x) + y.mT.contiguous().mT",
        "x[0, :, None, :1].expand(-1, 2, -1)[..., ::9] * 2",
        "torch.cat([x[:, None].permute(0, 3, 1, 2)[:, ::2]] * 2)",
        "torch.stack([heads(x).permute(0, 3, 2, 1)] * 2)",
        "torch.einsum('bld,ed->bel', x, self.matrix), torch.einsum('bld,bmd->mbl', x, y)",
        "torch.einsum('bld,d->lbd', x, self.gain)",
        f"{ATTEND}(heads(x), heads(y), heads(y)), {ATTEND}(heads(x), heads(y), heads(y)[..., :1])",
        f"{ATTEND}(heads(x), *[heads(y)[:1, :1]] * 2)",
        f"self.square(x); {ATTEND}(*[heads(x[..., ::2])] * 3)",
    ],
)
def test_results_have_pytorchs_strides_and_aliasing(code):
    assert all(check(code))


@pytest.mark.parametrize(
    "code",
    [
        "x * 1e5 * 0, x + 1e5, x / 1e-9",
        "x * 0.01 * (self.scalar * 1e6)",
        "(x - torch.inf) ** 0.5",
        "torch.addmm(x[0], y[0] * torch.nan, self.matrix, alpha=0)",
    ],
)
def test_values_at_the_edge_of_float16(code):
    assert all(check(code, dtype=torch.float16))


@pytest.mark.parametrize(
    "code",
    [
        "torch.cat([x[:1], -y], 0)[1:] * 2",  # nothing reads what the first step writes
        "self.gain.to(torch.float32, False) * x",  # an operator returns a parameter
        f"{ATTEND}(x, y[:, :1], y[:, :1], is_causal=True)",  # PyTorch runs it, without dropout
        "x.sum() + x.double().pow(2)",  # TorchScript has overloads of these too
        "x.view(-1, 8).view(-1, 2, 4).view(16, -1)",  # the size to split is a product
    ],
)
def test_it_is_fused(code):
    assert all(check(code, inputs_of(2, 4)))


@pytest.mark.parametrize(
    "code",
    [
        "heads(x).reshape(len(x), -1) * 2",
        "x.view(-1, 2) + 1, x[:, -1:] * y",
        "x.clamp(max=x.shape[1]), x.chunk(2, 2)[0].mT * 2",
        f"{ATTEND}(*map(heads, (self.square(x), y, y)), m[:, None]).transpose(1, 2).flatten(2)",
        "((heads(x) @ heads(y).mT).softmax(-1) @ heads(y)).transpose(1, 2).reshape(x.shape)",
    ],
)
def test_one_trace_serves_all_batches_and_lengths(code):
    first, *others = check(code)
    assert first and all(replay is first for replay in others)


def test_a_norm_that_is_written_out_is_one_step(monkeypatch):
    plans, plan = [], _native.plan_rowwise
    monkeypatch.setattr(_native, "plan_rowwise", lambda *args: plans.append(args) or plan(*args))
    check("x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.gain", inputs_of())
    assert len(plans) == 1


def test_many_rows_of_one_element_stay_in_pytorch():
    few, many = ([torch.randn(rows, 1), *inputs_of(1, 1)[1:]] for rows in (10, 100_000))
    assert [replay.operators for replay in check("x.sum(-1)", few, many)] == [(), ("sum",)]


def test_a_tensor_of_another_device_makes_its_like():
    _, fused = blocks.twins_of(
        blocks.module_of(["return y.new_ones(3, dtype=x.dtype), self.square(x)"], WIDTH, None)
    )
    x, y, *others = inputs_of()
    assert fused(x, y.to("meta"), *others)[0].is_meta


def test_random_modules(monkeypatch):
    monkeypatch.setattr(blocks, "calls", collections.Counter())
    for seed in range(40):
        fuzz.check(blocks.against_a_plain_twin, Draw(seed, 5000 if seed % 4 else 300))
    assert blocks.calls["fused"] > 2 * blocks.calls["eager"]


@pytest.mark.parametrize(
    ("dtype", "error"), [(torch.float32, 1e-4), (torch.float16, 0.05), (torch.float32, math.nan)]
)
def test_the_fuzzer_notices_a_wrong_formula(monkeypatch, dtype, error):
    monkeypatch.setitem(_elementwise_rules._POWERS, 2, lambda x: term("add", x * x, x * error))
    with pytest.raises(AssertionError, match="the values"):
        check("self.square(self.norm(x) ** 2).softmax(-1)", dtype=dtype)
