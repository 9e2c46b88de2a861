"""tt.conv and its gradients against PyTorch in float64, and random convolutional blocks, fused,
against their plain twins."""

import copy
import math
import warnings

from fuzz.convolution import Layer


def _layout(x):
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]


def conv(draw):
    import torch

    import tilemul.torch as tt

    draw.budget = min(draw.budget, 1 << 19)
    layer, generator = Layer(draw), torch.Generator().manual_seed(draw.getrandbits(60))
    dtype = draw.choice([torch.float32] * 3 + [torch.float64, torch.float16, torch.bfloat16])

    def operand(shape):
        x = torch.randint(-2, 3, shape, generator=generator).to(dtype)
        if len(shape) > 2 and draw.chance(0.3):
            return x.movedim(1, -1).contiguous().movedim(-1, 1)
        return x[:1].expand(shape) if draw.chance(0.1) else x

    shapes = [layer.x[draw.chance(0.1) :], layer.w, layer.w[:1]][: draw.choice([2, 3])]
    ours = [operand(shape).requires_grad_(draw.chance(0.7)) for shape in shapes]
    options = dict(zip(("stride", "padding", "dilation", "groups"), layer.options, strict=True))
    if draw.chance(0.2):
        options |= {"stride": 1, "padding": "same"}
    relu = draw.chance(0.3)
    draw.note(dtype=dtype, relu=relu, tensors=[(x.shape, x.stride()) for x in ours], **options)

    wide = [x.detach().double().requires_grad_(x.requires_grad) for x in ours]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that "same" may take a padded copy
        expected = getattr(torch, f"conv{len(layer.taps)}d")(*wide, **options)
    expected = expected.relu() if relu else expected
    result = tt.conv(*ours, **options, activation="relu" if relu else None)
    assert torch.equal(result, expected.to(dtype))
    if result.requires_grad:
        upstream = operand(result.shape)
        result.backward(upstream), expected.backward(upstream.double())
        for x, reference in zip(ours, wide, strict=True):
            assert not x.requires_grad or torch.equal(x.grad, reference.grad.to(dtype))


def _random_block(draw, rank, channels):
    import torch
    from torch import nn

    def named(name):
        return getattr(nn, f"{name}{rank}d")

    class Residual(nn.Sequential):
        def forward(self, x):
            y = super().forward(x)
            if self.is_in_place:
                y += x
            return y if self.is_in_place else x + y

    def convolution(inputs, outputs, keeps_size):
        taps, dilation = draw.choice([1, 1, 3, 3, 5, 2]), draw.choice([1, 1, 1, 2])
        groups = draw.choice([1, 1, math.gcd(inputs, outputs)])
        stride = 1 if keeps_size else draw.choice([1, 1, 2])
        padding = "same" if keeps_size else draw.choice([0, taps // 2])
        mode = draw.choice(["zeros"] * 5 + ["reflect", "replicate", "circular"])
        options = stride, padding, dilation, groups, draw.chance(0.5), mode
        return [named("Conv")(inputs, outputs, taps, *options), *norm(outputs)]

    def norm(count):
        layer = named("BatchNorm")(count, affine=draw.chance(0.8))
        for x in *layer.parameters(), layer.running_mean, layer.running_var:
            x.data = torch.rand(count) + 0.5
        return [layer] * draw.chance(0.7)

    def activation():
        kind = draw.choice([nn.ReLU, nn.ReLU, nn.ReLU6, nn.SiLU, nn.Hardswish, nn.Hardsigmoid])
        return [kind(inplace=draw.chance(0.5))] * draw.chance(0.8)

    def pooling():
        taps = draw.choice([2, 3])
        options = taps, draw.choice([None, 1, 2]), draw.choice([0, 1])
        ceils = {"ceil_mode": draw.chance(0.3)}
        return draw.choice(
            [
                named("MaxPool")(*options, draw.choice([1, 1, 2]), **ceils),
                named("MaxPool")(*options, **ceils),
                named("AvgPool")(*options, count_include_pad=draw.chance(0.8), **ceils),
                named("AdaptiveAvgPool")(draw.choice([1, 1, 2])),
            ]
        )

    layers = []
    for _ in range(draw.randint(1, 3)):
        outputs = draw.choice([channels, 4, 12, 24])
        if draw.chance(0.4):
            inner = *convolution(channels, outputs, True), *activation()
            layers.append(Residual(*inner, *convolution(outputs, channels, True)))
            layers[-1].is_in_place = draw.chance(0.5)
        else:
            layers += convolution(channels, channels := outputs, False)
        layers += activation() + norm(channels) * draw.chance(0.1) + [pooling()] * draw.chance(0.3)
    return nn.Sequential(*layers).eval()


def against_a_plain_twin(draw):
    import torch

    import tilemul.torch as tt

    torch.manual_seed(draw.getrandbits(60))
    rank, channels = draw.choice([1, 2, 2, 2, 3]), draw.choice([1, 3, 8, 16])
    dtype = draw.choice([torch.float32] * 4 + [torch.bfloat16, torch.float64])
    plain = _random_block(draw, rank, channels).to(dtype)
    is_channels_last = rank == 2 and draw.chance(0.25)
    plain = plain.to(memory_format=torch.channels_last) if is_channels_last else plain
    fused, seen = tt.accelerate(copy.deepcopy(plain), fuse=draw.chance(0.85)), []
    draw.note(block=plain, dtype=dtype, is_channels_last=is_channels_last, inputs=seen)

    def outcome(module, x):
        try:
            return module(x)
        except (RuntimeError, ValueError) as error:
            return type(error)

    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(3):
            sizes = [draw.randint(1, 60 // rank) for _ in range(rank)]
            x = torch.randn(draw.choice([1, 1, 2, 3]), channels, *sizes).to(dtype)
            x = x.movedim(1, -1).contiguous().movedim(-1, 1) if draw.chance(0.25) else x
            if draw.chance(0.1):
                x[(-1,) * x.ndim] = math.nan
            seen.append((x.shape, x.stride()))
            expected, result = outcome(plain, x), outcome(fused, x)
            if not torch.is_tensor(expected):
                assert result is expected, (result, expected)
                continue
            assert (result.dtype, _layout(result)) == (expected.dtype, _layout(expected))
            if dtype is torch.bfloat16 and expected.isnan().any():
                # oneDNN multiplies pairs of bfloat16, and so can spread a NaN beyond its windows.
                wide = copy.deepcopy(plain).float()(x.float()).to(dtype)
                expected = torch.where(expected.isnan() & ~result.isnan(), wide, expected)
            error = (
                60 * torch.finfo(dtype).eps * (1 + expected.nan_to_num(0, 0, 0).abs().max().item())
            )
            torch.testing.assert_close(result, expected, rtol=0, atol=error, equal_nan=True)
