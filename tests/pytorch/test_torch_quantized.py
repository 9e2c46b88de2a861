"""The quantized linear operator, beside PyTorch's `linear` on the dequantized weight."""

import pytest
import torch
from products import ACTIVATIONS
from torch.nn import functional
from torch.testing import assert_close

from tilemul.torch._dispatch import compute
from tilemul.torch._ops._packing import pack
from tilemul.torch._ops._quantized import QuantizedLinear

OPERATOR = torch.ops.tilemul.quantized_linear
every_activation = pytest.mark.parametrize("activation", ACTIVATIONS)


def weight_of(outputs, inputs):
    """The values, the scales, and the weight that they stand for."""
    values = torch.randint(-127, 128, (outputs, inputs), dtype=torch.int8)
    scales = (torch.rand(outputs, -(-inputs // 32)) / 500).bfloat16()
    return values, scales, values * scales.float().repeat_interleave(32, 1)[:, :inputs]


def functions(activation, outputs=9, inputs=40, transposed=False):
    """Of x and any bias: by the shortcut, by the registered operator, and by PyTorch."""
    values, scales, weight = weight_of(outputs, inputs)
    options = "int8", (outputs, inputs), activation, 32, transposed
    operator, packed = QuantizedLinear(*options), pack("int8", values, scales)
    return (
        lambda x, *bias: compute(operator, (x, *packed, *bias)),
        lambda x, bias=None: OPERATOR(x, values, scales, bias, *options),
        lambda x, bias=None: ACTIVATIONS[activation](
            functional.linear(x, weight.T if transposed else weight, bias)
        ),
    )


@every_activation
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("rows", "inputs"), [(1, 40), (7, 40), (0, 40), (2, 0)])
def test_values_and_two_gradients(activation, has_bias, transposed, rows, inputs):
    summed, made = (9, inputs) if transposed else (inputs, 9)
    tensors = [torch.randn(summed, rows).T, torch.randn(made)][: 1 + has_bias]

    def results(function):
        leaves = [x.detach().requires_grad_() for x in tensors]
        result = function(*leaves)
        first = torch.autograd.grad(result.sin().sum(), leaves, create_graph=True)
        second = torch.autograd.grad(sum(x.square().sum() for x in first), leaves)
        return function(*tensors), result, first, second

    *ours, theirs = functions(activation, 9, inputs, transposed)
    for function in ours:
        assert_close(results(function), results(theirs), rtol=1e-4, atol=1e-4)


@every_activation
def test_transforms(activation):
    ours, _, theirs = functions(activation)
    x, bias = torch.randn(3, 40), torch.randn(9)
    for transform in torch.func.jacfwd, torch.func.jacrev:
        assert_close(*(transform(f, (0, 1))(x, bias) for f in (ours, theirs)))
    assert_close(*(torch.vmap(f, (1, None))(x.T, bias) for f in (ours, theirs)))


def test_it_meets_pytorchs_contract():
    tensors = torch.randn(3, 40, requires_grad=True), *weight_of(9, 40)[:2], torch.randn(9)
    torch.library.opcheck(OPERATOR, (*tensors, "int8", (9, 40), "gelu", 15, False))


def test_the_caller_says_how_exactly_inputs_are_kept():
    (values, scales, weight), x = weight_of(64, 256), torch.randn(16, 256)
    exact = x.double() @ weight.double().T
    for bits, most in (8, 0.03), (15, 2e-4), (32, 1e-6):
        result = OPERATOR(x, values, scales, None, "int8", (64, 256), None, bits, False)
        assert (result - exact).norm() < most * exact.norm()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("int3", (9, 40), None, 8), "format"),
        (("int8", (9, 40), "tanh", 8), "activation"),
        (("int8", (9, 40), None, 7), "bits"),
    ],
)
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_bad_options(options, message, needs_gradient):
    tensors = torch.randn(3, 40, requires_grad=needs_gradient), *weight_of(9, 40)[:2]
    with pytest.raises(ValueError, match=f"{message} must be one of"):
        compute(QuantizedLinear(*options), tensors)
    with pytest.raises(ValueError, match=f"{message} must be one of"):
        OPERATOR(*tensors, None, *options, False)


@pytest.mark.parametrize(
    ("format", "shape"), [("int4", (9, 40)), ("int8", (17, 40)), ("int8", (9, 65))]
)
def test_weights_that_are_not_as_described_are_refused(format, shape):
    packed = pack("int8", *weight_of(9, 40)[:2])
    with pytest.raises(ValueError, match="values must have shape"):
        OPERATOR(torch.randn(3, shape[1]), *packed, None, format, shape, None, 8, False)


def test_groups():
    values, scales, weights = map(
        torch.stack, zip(*[weight_of(9, 40) for _ in range(3)], strict=True)
    )
    x, offsets = torch.randn(7, 40, requires_grad=True), torch.tensor([5, 5, 7])
    arguments = x, *pack("int8", values, scales), offsets, "int8", (9, 40), 32, False
    ours = torch.ops.tilemul.quantized_grouped(*arguments)
    theirs = torch.cat([x[:5] @ weights[0].T, x[5:] @ weights[2].T])
    assert_close(*[(y, torch.autograd.grad(y.sin().sum(), x)) for y in (ours, theirs)])
    torch.library.opcheck(torch.ops.tilemul.quantized_grouped, arguments)
    for bad in [5, 4, 7], [-1, 5, 7], [5, 5, 8], [7]:
        with pytest.raises(ValueError, match="offset"):
            torch.ops.tilemul.quantized_grouped(*arguments[:3], torch.tensor(bad), *arguments[4:])
