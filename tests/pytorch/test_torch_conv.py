"""tt.conv, and convolutional layers and blocks after tt.accelerate."""

import copy
import io
from pathlib import Path

import fuzz
import pytest
import torch
from exact import Draw
from fusing import assert_alike, is_fused, replay_of, twins
from fuzz import networks
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode
from versions import needs_torchscript, scripted

import tilemul.torch as tt
from tilemul import _native
from tilemul._rules._convolution import sliding_of
from tilemul.torch._fusion import _steps

X, W = torch.ones(1, 4, 5, 5), torch.ones(6, 4, 3, 3)


@pytest.mark.kernels
@pytest.mark.parametrize(("budget", "count"), [(300, 80), (20_000, 40), (500_000, 10)])
def test_results_and_gradients_against_pytorch(budget, count):
    for seed in range(count):
        fuzz.check(networks.conv, Draw(seed, budget))


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("which", [0, 1])
def test_the_result_and_the_gradients_keep_channels_last(rank, which):
    layout = torch.channels_last if rank == 2 else torch.channels_last_3d
    tensors = [torch.randn(2, 4, *[5] * rank), torch.randn(6, 4, *[3] * rank)]
    assert tt.conv(*tensors).is_contiguous()
    tensors[which] = tensors[which].contiguous(memory_format=layout)
    y = tt.conv(*[x.requires_grad_() for x in tensors], activation="gelu")
    for result in y, *torch.autograd.grad(y.sum(), tensors):
        assert result.is_contiguous(memory_format=layout)


@pytest.mark.parametrize(
    ("x", "weight", "options"),
    [
        ((2, 3, 7, 7), (5, 3, 7, 7), {}),
        ((1, 1, 100_020), (1, 1, 100_000), {"stride": 3}),
        ((1, 1, 64, 64, 33), (2, 1, 32, 32, 32), {"stride": 32, "padding": 1}),
    ],
)
def test_the_gradient_of_an_input_with_few_outputs(x, weight, options):
    x, weight = torch.zeros(x, requires_grad=True), torch.randint(-2, 3, weight).float()
    results = [f(x, weight, **options) for f in (tt.conv, getattr(torch, f"conv{x.ndim - 2}d"))]
    upstream = torch.randint_like(results[0], -2, 3)
    assert torch.equal(*[torch.autograd.grad(y, x, upstream)[0] for y in results])
    arrays = [each.detach().numpy() for each in (x, weight, upstream)]
    sliding = sliding_of(weight.shape, options.get("stride", 1), options.get("padding", 0), 1, 1)
    call = _native.plan_convolution(
        *(*arrays, arrays[0].dtype, sliding.stride, sliding.before, sliding.dilation),
        result=_native.ConvolutionResult.input_gradient,
    )
    assert call.flops <= 2 * x.numel() * upstream[0].numel()


def test_empty_tensors():
    x, w = torch.ones(0, 4, 5, requires_grad=True), torch.ones(6, 4, 3, requires_grad=True)
    tt.conv(x, w).sum().backward()
    assert x.grad.shape == x.shape and torch.equal(w.grad, torch.zeros(6, 4, 3))
    assert tt.conv(torch.ones(1, 0, 3), torch.ones(2, 0, 3), torch.ones(2)).tolist() == [[[1], [1]]]


def test_an_infinity_stays_within_its_windows():
    x = torch.zeros(2, 3, 20, 20)
    x[0, :, 4, -1] = x[0, -1, -1, -1] = torch.inf
    for weight, groups in (torch.ones(16, 3, 3, 3), 1), (torch.ones(3, 1, 3, 3), 3):
        expected = functional.conv2d(x, weight, padding=1, groups=groups)
        assert torch.equal(tt.conv(x, weight, padding=1, groups=groups), expected)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "words"),
    [
        ((X, W[0, 0]), {}, ValueError, "weight must be"),
        ((X[0, 0], W), {}, ValueError, "x must be"),
        ((X[:, :3], W), {}, ValueError, "x has 3 channels"),
        ((X, W, torch.ones(5)), {}, ValueError, "bias must have shape"),
        ((X, W), {"stride": 0}, ValueError, "stride must be at least 1"),
        ((X, W), {"stride": 1.0}, TypeError, "stride takes only integers"),
        ((X, W), {"padding": (1, 1, 1)}, ValueError, "padding needs one number"),
        ((X, W), {"padding": -1}, ValueError, "padding must be at least 0"),
        ((X, W), {"padding": 2**60, "stride": 2**60}, ValueError, "too large"),
        ((X, W), {"padding": "full"}, ValueError, "padding must be numbers"),
        ((X, W), {"padding": "same", "stride": 2}, ValueError, "needs a stride of 1"),
        ((X, W), {"dilation": 3}, ValueError, "with its dilation"),
        ((X, W[:, :1]), {"groups": 4}, ValueError, "groups=4 does not divide"),
        ((X, W), {"activation": "tanh"}, ValueError, "activation must be"),
        ((X, W.double()), {}, TypeError, "weight is torch.float64"),
        ((X.long(), W.long()), {}, TypeError, "floating-point"),
        ((X.numpy(), W), {}, TypeError, "x must be a tensor"),
    ],
)
def test_refusals_name_the_argument(arguments, options, error, words):
    with pytest.raises(error, match=words):
        tt.conv(*arguments, **options)


def test_the_gpu_is_refused_by_name_and_its_layers_stay_pytorchs(monkeypatch):
    layer = tt.accelerate(nn.Conv2d(4, 6, 3))
    monkeypatch.setenv("TILEMUL_TORCH_BACKEND", "triton")
    with pytest.raises(NotImplementedError, match="only for the CPU"):
        tt.conv(X, W)
    assert torch.equal(layer(X), functional.conv2d(X, layer.weight, layer.bias))


def test_autocast():
    x, weight = torch.randn(1, 4, 5, 5), torch.randn(6, 4, 3, 3, requires_grad=True)
    with torch.autocast("cpu"):
        result, expected = tt.conv(x, weight), functional.conv2d(x, weight)
    assert_close(result, expected)
    assert torch.autograd.grad(result.sum(), weight)[0].dtype is torch.float32


def flops_by_operator(call):
    with FlopCounterMode(display=False) as counter:
        call()
    return {str(name): count for name, count in counter.get_flop_counts()["Global"].items()}


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_layer_trains_on_our_engine(rank, mode, monkeypatch):
    monkeypatch.setattr("tilemul.torch._weights._convolving._LEAST_TRAINED", 0)
    plain = getattr(nn, f"Conv{rank}d")(4, 6, 3, 2, 2, padding_mode=mode)
    ours, x = tt.accelerate(copy.deepcopy(plain)), torch.randn(2, 4, *[6] * rank).requires_grad_()
    gradients = [
        torch.autograd.grad(f(x).square().sum(), [x, *f.parameters()]) for f in (ours, plain)
    ]
    assert_close(*gradients, rtol=1e-4, atol=1e-4)
    assert_alike((plain, ours), x.detach())
    forward = 2 * ours(x).numel() * ours.weight[0].numel()
    counts = flops_by_operator(lambda: ours(x).sum().backward())
    assert counts == {"tilemul.conv": forward, "tilemul.conv_gradient": 2 * forward}


def test_a_layer_refuses_in_pytorchs_words():
    with pytest.raises(RuntimeError, match="to have 4 channels"):
        tt.accelerate(nn.Conv2d(4, 6, 3))(X[:, :3])
    with pytest.raises(RuntimeError, match="adding"), torch.no_grad():
        tt.accelerate(nn.Conv2d(4, 6, 3, padding=5, padding_mode="reflect"))(X)


class Bottleneck(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            *(nn.Conv2d(8, 4, 1), nn.BatchNorm2d(4), nn.ReLU6()),
            *(nn.Conv2d(4, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)),
        )

    def forward(self, x):
        y = self.body(x)
        y += x
        return functional.max_pool2d(y.relu_(), 3, 2, 1)


def test_post_ops_follow_the_edges_and_the_interior_of_a_depthwise_layer():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.norm = nn.Conv2d(96, 96, 3, padding=1, groups=96), nn.BatchNorm2d(96)
            self.norm.running_var.uniform_(1, 2)

        def forward(self, x):
            return (self.norm(self.layer(x)) + x).relu()

    torch.manual_seed(0)
    x = torch.randn(2, 96, 60, 60).contiguous(memory_format=torch.channels_last)
    pair = twins(Block())
    assert_alike(pair, x)
    assert is_fused(pair[1])
    weight = pair[0].layer.weight.detach()
    found = tt.conv(x.requires_grad_(), weight, padding=1, groups=96, activation="gelu")
    expected = functional.gelu(functional.conv2d(x, weight, padding=1, groups=96))
    assert_close(*[(y, *torch.autograd.grad(y.sum(), x)) for y in (found, expected)])


def test_the_report_counts_convolutions_and_densify_undoes_them():
    class Own(nn.Conv1d):
        def _conv_forward(self, x, weight, bias):
            return super()._conv_forward(x, -weight, bias)

    model = nn.ModuleList([Bottleneck(), Own(1, 1, 1), nn.Conv3d(1, 1, 1), nn.Linear(2, 2)])
    model.append(nn.ConvTranspose1d(1, 1, 1))
    lines = tt.report(tt.accelerate(model, filter=lambda name, _: name != "2")).splitlines()
    assert lines[:5] == [
        "1 of 1 dense layers run on tilemul.",
        "2 of 5 convolutions run on tilemul.",
        "Not 1: it has a forward of its own.",
        "Not 2: it has not been accelerated.",
        "Not 4: it is a transposed one.",
    ]
    assert type(tt.densify(model)[0].body[0]) is nn.Conv2d


@pytest.mark.parametrize("choose", [lambda _, x: x.in_features, lambda name, _: {"1": 1}[name]])
def test_a_filter_for_dense_layers_leaves_convolutions_alone(choose):
    model = nn.Sequential(nn.Conv1d(1, 1, 1), nn.Linear(2, 2))
    tt.accelerate(model, filter=choose)
    assert type(model[0]) is nn.Conv1d and type(model[1]) is not nn.Linear


@pytest.mark.parametrize("mode", ["zeros", "reflect"])
@pytest.mark.parametrize("fuse", [False, True])
def test_code_that_is_patched_later_runs(mode, fuse):
    pair = twins(nn.Sequential(nn.Conv2d(4, 6, 3, padding=1, padding_mode=mode)), fuse=fuse)
    assert_alike(pair, X)
    assert is_fused(pair[1]) == fuse
    for model in pair:
        model[0]._conv_forward = lambda x, weight, bias: functional.conv2d(x, -weight)
    assert_alike(pair, X)


@pytest.mark.filterwarnings("ignore")
@needs_torchscript
def test_a_trace_has_pytorchs_operators():
    assert "tilemul::" not in str(
        torch.jit.trace(twins(Bottleneck())[1], X.repeat(1, 2, 1, 1)).inlined_graph
    )


def test_long_strided_pooling_is_fused():
    pair = twins(nn.Sequential(nn.Conv1d(1, 32, 3), nn.MaxPool1d(1000, 80)))
    assert_alike(pair, torch.randn(1, 1, 16_000))
    assert replay_of(pair[1]).programs == 1
    for model in pair:
        model[1].stride = 0
        with pytest.raises(RuntimeError, match="stride"), torch.no_grad():
            model(torch.randn(1, 1, 16_000))


def test_copies_scripts_and_pickles():
    plain, ours = twins(Bottleneck())
    torch.save(ours, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for twin in copy.deepcopy(ours), loaded, *scripted(ours), torch.fx.symbolic_trace(ours):
        assert_alike((plain, twin), torch.randn(1, 8, 6, 6))
    assert is_fused(loaded)


def test_a_pickle_of_format_1_loads():
    saved = torch.load(Path(__file__).with_name("format-1") / "convolution.pt", weights_only=False)
    assert_close(saved["model"](saved["x"]), saved["y"])
    assert "1 of 1 convolutions" in tt.report(saved["model"])


def test_norms_residuals_and_activations_are_post_ops(monkeypatch):
    planned, plan = [], _steps.convolution
    monkeypatch.setattr(_steps, "convolution", lambda *x, **y: planned.append(y) or plan(*x, **y))
    assert_alike(pair := twins(Bottleneck()), torch.randn(2, 8, 9, 9))
    assert (replay_of(pair[1]).programs, replay_of(pair[1]).operators) == (1, ())
    found = [(x["has_scale"], x.get("has_residual"), x["activation"]) for x in planned[-2:]]
    assert found == [(True, None, "relu6"), (True, True, "relu")]


def test_a_fused_block_sees_every_write_and_other_sizes():
    pair = twins(Bottleneck())
    assert_alike(pair, torch.randn(2, 8, 9, 9))
    first = replay_of(pair[1])
    for name in pair[0].state_dict():
        for model in pair:
            model.state_dict()[name].data += 1
        assert_alike(pair, torch.randn(2, 8, 9, 9))
    assert_alike(pair, torch.randn(3, 8, 12, 7))
    assert replay_of(pair[1]) is first
    for model in pair:
        model.body[1].eps = 3.0
    assert_alike(pair, torch.randn(2, 8, 9, 9))
    assert_alike([model.train() for model in pair], torch.randn(2, 8, 9, 9))
    assert_close(*[model.state_dict() for model in pair])


def test_a_temporary_takes_the_format_that_suits_its_windows(monkeypatch):
    """Along rows of two elements, the depthwise layer would leave most lanes idle."""
    strides, plan = [], _steps.convolution
    monkeypatch.setattr(
        _steps, "convolution", lambda *x, **y: strides.append(x[1][1]) or plan(*x, **y)
    )
    layers = (
        nn.Conv2d(16, 256, 1),
        nn.Conv2d(256, 256, 5, padding=2, groups=256),
        nn.Conv2d(256, 16, 1),
    )
    assert_alike(twins(nn.Sequential(*layers)), torch.randn(8, 16, 2, 2))
    assert [each[1] for each in strides[-2:]] == [4, 4]


def test_random_blocks_beside_their_plain_twins():
    for seed in range(40):
        fuzz.check(networks.against_a_plain_twin, Draw(seed))


@pytest.mark.slow
def test_compiling_with_dynamic_sizes():
    plain, ours = twins(Bottleneck())
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    for side in 9, 12:
        x = torch.randn(2, 8, side, side, requires_grad=True)
        gradients = [
            torch.autograd.grad(f(x).sum(), [x, *f.parameters()]) for f in (compiled, plain)
        ]
        assert_close(*gradients, rtol=1e-4, atol=1e-4)
