"""The rules for modules, for PyTorch's switches, and for tilemul's own layers and functions."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from typing import Any

import torch
from torch import Tensor, nn

from tilemul.torch import _dense, _dispatch, _sparse, _structured
from tilemul.torch._fusion import _operators, _pieces, _product_rules
from tilemul.torch._fusion._builtins import always, queries, query, stands_for
from tilemul.torch._fusion._instances import Instance
from tilemul.torch._fusion._objects import Proxy, Traced, class_attribute, traced_of, wrap_constant
from tilemul.torch._fusion._operators import unwrapped, wrapped
from tilemul.torch._fusion._script import refuse, script
from tilemul.torch._fusion._tensors import PLAIN, TracedTensor
from tilemul.torch._fusion._values import Shape, mapped
from tilemul.torch._fusion._views import UnsupportedError
from tilemul.torch._layers._block_sparse import BlockSparseLinear
from tilemul.torch._layers._dense import _Experts
from tilemul.torch._ops._activations import ACTIVATIONS
from tilemul.torch._ops._linear import Linear
from tilemul.torch._ops._quantized import QuantizedLinear
from tilemul.torch._transformers import _in_place_of_sdpa
from tilemul.torch._weights import _stand_ins

_C: Any = torch._C
_USUAL_CALL = nn.Module._call_impl
_IS_HANDLING = contextvars.ContextVar("is_handling", default=False)
_HOOKS = "_forward_hooks", "_forward_pre_hooks"
_GLOBAL_HOOKS = [getattr(torch.nn.modules.module, f"_global{name}") for name in _HOOKS]

# No call is traced or replayed while one of these would say otherwise.
always(False, torch.jit.is_scripting, torch.jit.is_tracing, _C._is_tracing)
always(False, torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling)
always(False, torch.is_autocast_enabled, _C._is_any_autocast_enabled)
always(None, _C._get_tracing_state, _C._log_api_usage_once)
always(False, _C._are_functorch_transforms_active)
always(0, _C._len_torch_dispatch_stack)
# It leaves the call to transformers' function, whose operator has a rule.
always(None, _in_place_of_sdpa._attend)
queries(torch.is_grad_enabled, torch.is_inference_mode_enabled, torch.get_default_dtype)
queries(_C._get_cudnn_enabled, _C._get_deterministic_algorithms, _C._get_mkldnn_enabled)


@stands_for(_C._has_torch_function_unary, _C._has_torch_function_variadic)
def _any_has_torch_function(*values: Any) -> bool:
    if not _IS_HANDLING.get() and any(_quantized_layer(x) is not None for x in values):
        return True
    kinds = [traced_of(x).kind for x in values if type(x) is Proxy]
    return any(kind not in PLAIN and hasattr(kind, "__torch_function__") for kind in kinds)


stands_for(_C._has_torch_function)(lambda values: _any_has_torch_function(*values))


@stands_for(torch.overrides.handle_torch_function)
def _handle_torch_function(function: Any, relevant: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A quantized weight runs the function's own code, and takes the products in that."""
    if _any_has_torch_function(*[x for x in relevant if _quantized_layer(x) is None]):
        refuse("an argument has a __torch_function__")
    token = _IS_HANDLING.set(True)
    try:
        return function(*args, **kwargs)
    finally:
        _IS_HANDLING.reset(token)


class _NoGradients(contextlib.nullcontext[None]):
    def __init__(self) -> None:
        if query(torch.is_grad_enabled):
            refuse("it turns gradients off")
        super().__init__()


stands_for(torch.no_grad)(_NoGradients)


@stands_for(torch.autocast)
def _autocast(
    device_type: str, dtype: Any = None, enabled: Any = True, cache_enabled: Any = None
) -> Any:
    return refuse("it turns autocast on") if enabled else contextlib.nullcontext()


@stands_for(nn.Module._wrapped_call_impl)
def call_module(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Without forward hooks, and with no gradient to hook, that comes down to `forward`."""
    traced = traced_of(module)
    is_usual = type(traced) is Traced and class_attribute(traced.kind, "_call_impl") is _USUAL_CALL
    if not is_usual or any(_GLOBAL_HOOKS) or any(getattr(traced.real, name) for name in _HOOKS):
        return module._call_impl(*args, **kwargs)
    own = [script().read(f"{traced.dictionary().name}[{name!r}]") for name in _HOOKS]
    for hooks in *map(script().constant, _GLOBAL_HOOKS), *own:
        script().require(f"{hooks} == {{}}")
    return module.forward(*args, **kwargs)


class _Context:
    """Of an `autograd.Function`, which is to have no backward pass."""

    def save_for_backward(self, *_: Any) -> None:
        pass

    mark_non_differentiable = set_materialize_grads = save_for_forward = save_for_backward

    def __getattr__(self, name: str) -> Any:
        refuse(f"it reads {name} of an autograd context")


@stands_for(vars(torch.autograd.Function)["apply"].__func__)
def _apply_function(function: Any, *args: Any) -> Any:
    if query(torch.is_grad_enabled):
        refuse("it calls an autograd.Function with gradients on")
    takes_context = function.setup_context is wrap_constant(torch.autograd.Function).setup_context
    return function.forward(*[_Context()] * takes_context, *args)


class _QuantizedWeight(Instance):
    """What `.weight` of a quantized layer gives. It serves only products, and tells its kind."""

    def __init__(self, layer: Any) -> None:
        super().__init__(torch.empty(0, device="cpu"))
        self.layer = layer

    def attribute(self, name: str) -> Any:
        weight = self.layer._tilemul_weight
        if name == "shape":
            return Shape(weight.shape[:: -1 if weight.is_transposed else 1])
        if name == "device":
            return weight.tensors(self.layer)[0].device
        return weight.dtype if name == "dtype" else refuse(f"it reads {name} of a quantized weight")


stands_for(_stand_ins.for_quantized)(lambda layer: _QuantizedWeight(layer).proxy)


def _quantized_layer(weight: Any) -> Any:
    traced = traced_of(weight) if type(weight) is Proxy else None
    return traced.layer if isinstance(traced, _QuantizedWeight) else None


@stands_for(_C._nn.linear)
def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    if (layer := _quantized_layer(weight)) is None:
        return _operators.call(_C._nn.linear, (input, weight, bias), {})
    if layer._tilemul_weight.is_transposed:
        refuse("it multiplies by a transposed quantized weight")
    return layer._tilemul_weight.linear(layer, input, bias)


@stands_for(_dense.linear)
def _our_linear(x: Any, weight: Any, bias: Any = None, *, activation: Any = None) -> Any:
    return wrap_constant(ACTIVATIONS)[activation](_linear(x, weight, bias))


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
    ),
):
    _name = _function.__qualname__.removesuffix(".forward").lstrip("_")
    stands_for(_function)(functools.partial(_piece, _function, _name))


def _heads(x: Any, heads: Any) -> Any:
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


@stands_for(torch._native_multi_head_attention)
def _multi_head_attention(*arguments: Any) -> Any:
    """The fast path of `nn.MultiheadAttention`, for which q, k and v are one tensor."""
    x, _, _, _, heads, weight, bias, out_weight, out_bias, mask, needs_weights, averages, kind = (
        arguments
    )
    if x is not arguments[1] or x is not arguments[2]:
        refuse("it calls _native_multi_head_attention")
    q, k, v = (_heads(part, heads) for part in _linear(x, weight, bias).chunk(3, -1))
    # It takes any mask for one of bools.
    shown = None if mask is None else (mask[:, None, None] if kind == 1 else mask) == 0
    weights = None
    if needs_weights:
        scores = q @ k.transpose(2, 3) * q.shape[-1] ** -0.5
        weights = (scores if shown is None else scores.masked_fill(~shown, -torch.inf)).softmax(-1)
        mixed = weights @ v
        weights = sum(weights.unbind(1)) / heads if averages else weights
    else:
        mixed = wrap_constant(_C._nn.scaled_dot_product_attention)(q, k, v, shown)
    return _linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), weights


@stands_for(torch._transformer_encoder_layer_fwd)
def _encoder_layer(x: Any, width: Any, heads: Any, *arguments: Any) -> Any:
    """The fast path of `nn.TransformerEncoderLayer`."""
    projections, (is_gelu, norms_first, eps), rest = arguments[:4], arguments[4:7], arguments[7:]
    norms, up, down, (mask, kind) = rest[:4], rest[4:6], rest[6:8], rest[8:]
    activate = wrap_constant(_C._nn.gelu if is_gelu else torch.relu)

    def attend(x: Any) -> Any:
        return _multi_head_attention(x, x, x, width, heads, *projections, mask, False, False, kind)[
            0
        ]

    for sublayer, affine in (
        (attend, norms[:2]),
        (lambda x: _linear(activate(_linear(x, *up)), *down), norms[2:]),
    ):
        normalize = functools.partial(
            wrap_constant(torch.layer_norm),
            normalized_shape=[width],
            weight=affine[0],
            bias=affine[1],
            eps=eps,
        )
        x = x + sublayer(normalize(x)) if norms_first else normalize(x + sublayer(x))
    return x
