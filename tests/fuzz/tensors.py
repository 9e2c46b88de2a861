"""tt.linear and int8 layers, and their gradients, against PyTorch's own operators in float64."""

import math


def reference_linear(x, weight, *bias, activation):
    from torch.nn import functional

    sums = x @ weight.T + sum(bias)
    if activation == "gelu_tanh":
        return functional.gelu(sums, approximate="tanh")
    return sums if activation is None else getattr(functional, activation)(sums)


def linear(draw):
    import torch

    import tilemul.torch as tt

    def operand(shape, may_repeat=True):
        """Whole numbers, with gaps, repeats and the axes in any order."""
        order = draw.shuffled(range(len(shape)))
        steps = [draw.choice([1, 1, 1, 2]) for _ in shape]
        held = [1 if may_repeat and draw.chance(0.05) else size for size in shape]
        room = [held[axis] * steps[axis] for axis in order]
        whole = torch.randint(-2, 3, room, generator=generator).to(dtype)
        whole = whole.permute([order.index(axis) for axis in range(len(shape))])
        return whole[tuple(slice(None, None, step) for step in steps)].expand(shape)

    generator = torch.Generator().manual_seed(draw.getrandbits(60))
    dtype = draw.choice([torch.float32, torch.float64, torch.float16, torch.bfloat16])
    draw.budget = min(draw.budget, 1 << 20)
    *samples, inputs, outputs = draw.sizes(draw.choice([2, 3, 3, 3, 4]))
    shapes = [[*samples, inputs], [outputs, inputs]]
    if draw.chance(0.8):
        shapes.append(draw.choice([[outputs]] * 4 + [[], [*samples, 1], [*samples[1:], outputs]]))
    name = draw.choice([None, "relu", "relu", "gelu", "gelu_tanh", "silu"])
    ours = [operand(shape).requires_grad_(draw.chance(0.3)) for shape in shapes]
    draw.note(dtype=dtype, activation=name, tensors=[(x.shape, x.stride()) for x in ours])

    wide = [x.detach().double().requires_grad_(x.requires_grad) for x in ours]
    expected = reference_linear(*wide, activation=name)
    result = tt.linear(*ours, activation=name)
    error = 0 if name in (None, "relu") else 4 * torch.finfo(dtype).eps
    torch.testing.assert_close(result, expected.to(dtype), rtol=error, atol=error)

    if result.requires_grad and dtype.itemsize > 2:
        upstream = operand(result.shape)
        result.backward(upstream), expected.backward(upstream.double())
        terms = max(math.prod(samples), 1) * max(outputs, 1)
        # Each term has its own error, and each addition rounds the sum so far.
        allowed = {"atol": 4 * terms * error, "rtol": terms * error / 8}
        for x, reference in zip(ours, wide, strict=True):
            if x.requires_grad:
                torch.testing.assert_close(x.grad, reference.grad.to(dtype), **allowed)


def quantized_layer(draw):
    """Against the same layer with its rounded weights, in float64."""
    import torch

    import tilemul.torch as tt

    torch.manual_seed(draw.getrandbits(60))
    dtype = draw.choice([torch.float32, torch.float32, torch.float16, torch.bfloat16])
    draw.budget = min(draw.budget, 1 << 18)
    *samples, inputs, outputs = draw.sizes(draw.choice([2, 3, 3, 3, 4]))
    least = draw.choice([1, 1, 128])  # from which many rows are rounded to bytes
    inputs, outputs = inputs + least, outputs + least
    layer = torch.nn.Linear(inputs, outputs, draw.chance(0.7), dtype=dtype)
    # Calibration takes the square of the inputs in memory, and their cube in time.
    options = {"weights": draw.choice(["int8", "int4" if inputs < 3000 else "int8"])}
    if options["weights"] == "int4":
        options["calibration"] = torch.randn(draw.choice([1, 50]), inputs, dtype=dtype)
    column = draw.choice(range(inputs))
    if has_outliers := inputs > 32 and outputs > 8 and draw.chance(0.3):
        layer.weight.data[:, column] = 0
    weight = tt.accelerate(layer, **options).double().weight.clone()
    bias = 0 if layer.bias is None else layer.bias.detach()
    layer.to(dtype)
    step, gap = draw.choice([1, 1, 1, 2]), draw.choice([0, 0, 3])
    x = torch.randn(*samples, inputs * step + gap, dtype=dtype)[..., : inputs * step : step]
    if has_outliers:
        x[..., column] *= draw.choice([10, 100, 3000])
    draw.note(weights=options["weights"])
    draw.note(outliers=has_outliers, dtype=dtype, x=(x.shape, x.stride()), outputs=outputs)

    wide, result = x.double(), layer(x.requires_grad_())
    expected = wide @ weight.T + bias
    # Half a step of each input, where the step may follow the sum of two.
    most_unrounded = 2 if options["weights"] == "int8" else 0
    has_bytes = min(inputs, outputs) >= 128 and math.prod(samples) > most_unrounded
    error = wide.abs().amax(-1, True) * (1 / 126 if has_bytes else 2**-14)
    eps = torch.finfo(dtype).eps
    assert result.dtype == dtype
    assert result.shape == expected.shape
    bound = error * weight.abs().sum(1) + eps * expected.abs() + 2e-7
    assert ((result - expected).abs() <= bound).all()
    if has_bytes or has_outliers:
        assert (result - expected).norm() <= (0.03 if has_outliers else 0.02) * expected.norm()
    upstream = torch.randn_like(result)
    result.backward(upstream)
    expected = upstream.double() @ weight
    if has_bytes and math.prod(samples) >= 16:
        assert ((x.grad - expected).norm(dim=-1) <= 0.02 * expected.norm(dim=-1)).all()
    else:
        tolerance = {"rtol": eps, "atol": 1e-5 * math.sqrt(outputs / inputs + 1) * 4}
        torch.testing.assert_close(x.grad, expected.to(dtype), **tolerance)
