"""The rules for tilemul's own layers, quantized weights and functions."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from typing import Any

import torch

from tilemul.torch import _convolution, _dense, _dispatch, _library, _sparse, _structured
from tilemul.torch._fusion import _convolution_rules, _operators, _pieces, _product_rules
from tilemul.torch._fusion._builtins import always, query, stands_for
from tilemul.torch._fusion._objects import Proxy, traced_of, wrap_constant
from tilemul.torch._fusion._operators import unwrapped, wrapped
from tilemul.torch._fusion._script import refuse, script
from tilemul.torch._fusion._tensors import PLAIN, TracedQuantizedWeight, TracedTensor
from tilemul.torch._fusion._values import mapped
from tilemul.torch._fusion._views import UnsupportedError
from tilemul.torch._layers._block_sparse import BlockSparseLinear
from tilemul.torch._layers._dense import _Experts
from tilemul.torch._ops import _packing
from tilemul.torch._ops._activations import ACTIVATIONS
from tilemul.torch._ops._linear import AFFINE, Linear
from tilemul.torch._ops._quantized import QuantizedLinear
from tilemul.torch._transformers import _in_place_of_sdpa
from tilemul.torch._weights import _convolving

_C: Any = torch._C
_IS_HANDLING = contextvars.ContextVar("is_handling", default=False)

# It leaves the call to transformers' function, whose operator has a rule.
always(None, _in_place_of_sdpa._attend)
always(False, _library.is_exporting_to_onnx)


@stands_for(_C._has_torch_function_unary, _C._has_torch_function_variadic)
def _any_has_torch_function(*values: Any) -> bool:
    if not _IS_HANDLING.get() and any(map(_is_quantized, values)):
        return True
    kinds = [traced_of(x).kind for x in values if type(x) is Proxy and not _is_quantized(x)]
    return any(kind not in PLAIN and hasattr(kind, "__torch_function__") for kind in kinds)


stands_for(_C._has_torch_function)(lambda values: _any_has_torch_function(*values))


@stands_for(torch.overrides.handle_torch_function)
def _handle_torch_function(function: Any, relevant: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A quantized weight runs the function's own code, and takes the products in that."""
    if _any_has_torch_function(*[x for x in relevant if not _is_quantized(x)]):
        refuse("an argument has a __torch_function__")
    token = _IS_HANDLING.set(True)
    try:
        return function(*args, **kwargs)
    finally:
        _IS_HANDLING.reset(token)


def _is_quantized(weight: Any) -> bool:
    return type(weight) is Proxy and isinstance(traced_of(weight), TracedQuantizedWeight)


@stands_for(_C._nn.linear)
def linear(input: Any, weight: Any, bias: Any = None) -> Any:
    if not _is_quantized(weight):
        return _operators.call(_C._nn.linear, (input, weight, bias), {})
    if weight.role.is_transposed:
        refuse("it multiplies by a transposed quantized weight")
    return weight.linear(input, bias)


@stands_for(torch.embedding)
def _embedding(weight: Any, index: Any, *args: Any, **kwargs: Any) -> Any:
    if _is_quantized(weight) and not weight.role.is_transposed:
        return weight.rows(index)
    return _operators.call(torch.embedding, (weight, index, *args), kwargs)


@stands_for(_dense.linear)
def _our_linear(x: Any, weight: Any, bias: Any = None, *, activation: Any = None) -> Any:
    if not _is_quantized(weight):
        operands = (x, weight) if bias is None else (x, weight, bias)
        product = _compute(wrap_constant(AFFINE), operands)
    else:
        product = linear(x, weight, bias)
    return wrap_constant(ACTIVATIONS)[activation](product)


@stands_for(_convolving.convolve)
def _convolve(layer: Any, x: Any, weight: Any, bias: Any) -> Any:
    """None leaves it to the layer's own code, whose operator has a rule."""
    border = _convolving.BORDERS.get(layer.padding_mode, "constant")
    if border != "constant" and wrap_constant(_convolving.has_usual_code)(layer):
        options = layer.stride, layer._reversed_padding_repeated_twice, layer.dilation, layer.groups
        with contextlib.suppress(UnsupportedError):
            arguments = unwrapped((x, weight, bias, options, border))
            return wrapped(_convolution_rules.convolution(*arguments))
    return None


@stands_for(_convolution.conv)
def _our_conv(x: Any, weight: Any, *args: Any, activation: Any = None, **kwargs: Any) -> Any:
    function = {3: torch.conv1d, 4: torch.conv2d, 5: torch.conv3d}[weight.ndim]
    return wrap_constant(ACTIVATIONS)[activation](
        _operators.call(function, (x, weight, *args), kwargs)
    )


def _piece(function: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    if query(torch.is_grad_enabled) or kwargs.get("out") is not None:
        refuse(f"it calls {name} with gradients on, or with an out")
    with _operators.refusing_errors(name):
        return wrapped(_pieces.call_pure(function, name, unwrapped(args), unwrapped(kwargs)))


@stands_for(_dispatch.compute)
def _compute(operator: Any, tensors: Any, *, or_none: bool = False) -> Any:
    """The product of an accelerated layer."""
    traced = traced_of(operator)
    real, operands = traced.real, mapped(tensors, lambda x: traced_of(x) if type(x) is Proxy else x)
    name, constant = traced.name, script().constant(real)
    script().require(f"type({name}) is type({constant}) and {name} == {constant}")
    if all(type(x) is TracedTensor for x in operands):
        with contextlib.suppress(UnsupportedError):
            if type(real) is QuantizedLinear:
                return wrapped(_product_rules.quantized_linear(real, *operands))
            if type(real) is Linear and real.activation is None:
                return wrapped(_product_rules.linear(*operands))
    refuse("a layer's product has types or sizes that programs do not take")


for _function in (
    *(_dense.einsum, _dense.matmul, _sparse.sparse_matmul, _sparse.sampled_matmul),
    *(
        _structured.attention,
        _structured.grouped_matmul,
        BlockSparseLinear.forward,
        _Experts.forward,
        _packing.embedding,
    ),
):
    _name = _function.__qualname__.removesuffix(".forward").lstrip("_")
    stands_for(_function)(functools.partial(_piece, _function, _name))
