"""Operators that stay in PyTorch. A replay calls them before, between or after its programs."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilemul.torch._fusion._graph import graph
from tilemul.torch._fusion._objects import Traced, tracer
from tilemul.torch._fusion._script import refuse, script
from tilemul.torch._fusion._sizes import Size, hint
from tilemul.torch._fusion._tensors import TracedTensor
from tilemul.torch._fusion._values import expression_of, mapped

_ARITHMETIC = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_OTHER_SPECIAL = "getitem invert neg eq ne lt le gt ge matmul"
_CONVERSIONS = "float half bfloat16 double long int short bool byte char type cpu tensor new_tensor"
# They are no operators of ATen by name, but only call such.
_PURE = {
    *_CONVERSIONS.split(),
    *(f"__{name}__" for name in _OTHER_SPECIAL.split()),
    *(f"__{side}{name}__" for name in _ARITHMETIC.split() for side in ("", "r")),
}
# Their schemas do not say that they update running statistics, or read no more than metadata.
_UNDECLARED = (
    "batch_norm",
    "instance_norm",
    "embedding_bag",
    "_nested",
    "_fused",
    "_transformer",
    "_native",
)
_CONVOLUTIONS = "conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d"


def functional_name(name: str) -> str | None:
    """Of the operator that returns what this one writes in place."""
    if name.startswith("__i") and name[3:-2] in _ARITHMETIC.split():
        return f"__{name[3:]}"
    return name[:-1] if name.endswith("_") and not name.startswith("__") else None


def _overloads(name: str) -> list[Any]:
    packet = getattr(torch.ops.aten, name, None)
    return [getattr(packet, each) for each in packet.overloads()] if packet else []


def _is_attention_without_dropout(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Its schema says that it draws random numbers, but it does so only for dropout."""
    if name != "scaled_dot_product_attention":
        return False
    probability = args[4] if len(args) > 4 else kwargs.get("dropout_p", 0)
    return type(probability) in (int, float) and probability == 0


@functools.cache
def objection(name: str) -> str | None:
    functional = functional_name(name)
    if (functional or name) in _PURE or name == "__setitem__":
        return None
    if name in ("__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy"):
        return "it reads a tensor's values"
    if name in _CONVOLUTIONS:
        return "it has a convolution that programs do not take"
    if name.startswith(("__", *_UNDECLARED)):
        return f"it calls {name}"
    if not (_overloads(name) and _overloads(functional or name)):
        return f"it calls {name}"
    for overload in _overloads(name):
        if torch.Tag.nondeterministic_seeded in overload.tags:
            return f"it draws random numbers, in {name}"
        written = [x for x in overload._schema.arguments if x.is_write and not x.kwarg_only]
        does_more = torch.Tag.inplace_view in overload.tags or len(written) > bool(functional)
        if does_more and any(str(x.type) == "Tensor" for x in written):
            return f"it changes a tensor by {name}"
    return None


def _example(value: Any) -> Any:
    if type(value) is Size:
        return hint(value)
    if type(value) is not TracedTensor:
        return value.real if isinstance(value, Traced) else value
    if value.buffer_if_looked_at() is None:
        return value.real
    view, whole = value.view, value.view.buffer.example
    if whole is None:
        span = view.offset + sum(n * step for n, step in zip(view.shape, view.strides, strict=True))
        whole = torch.zeros(hint(span) + 1, dtype=view.dtype)
    shape, strides = ([*map(hint, sizes)] for sizes in (view.shape, view.strides))
    return whole.as_strided(shape, strides, whole.storage_offset() + hint(view.offset))


def tensors_in(arguments: Any) -> list[TracedTensor]:
    found: list[Any] = []
    mapped(arguments, found.append)
    return [x for x in found if type(x) is TracedTensor]


def _call_source(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], writes: bool) -> str:
    """It first ends the present program, if the operator has to wait for that."""
    tensors = tensors_in((args, kwargs))
    buffers = [buffer for x in tensors if (buffer := x.buffer_if_looked_at())]
    has_nodes = any(node.level == graph().level for node in graph().nodes)
    if (writes and has_nodes) or any(map(graph().is_pending, buffers)):
        graph().end_program()
    graph().passed += tensors
    for tensor in tensors:
        tensor.check_needs_no_gradient()

    def name_of(traced: Traced) -> str:
        return traced.variable() if isinstance(traced, TracedTensor) else traced.name

    arguments = [expression_of(x, name_of) for x in args]
    arguments += [f"{name}={expression_of(x, name_of)}" for name, x in kwargs.items()]
    return f"{script().constant(function)}({', '.join(arguments)})"


def _is_shared(tensor: TracedTensor) -> bool:
    buffer = tensor.buffer_if_looked_at()
    return buffer.is_shared if buffer else tensor.is_shared


def _share(tensor: TracedTensor) -> None:
    tensor.is_shared = True
    if buffer := tensor.buffer_if_looked_at():
        buffer.is_shared = True


def call_pure(function: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """It runs now too, on zeros where values are not known, to show the results' types and sizes.
    Those are only hints: the replay has guards on all that the code goes on to use."""
    real_args, real_kwargs = mapped((args, kwargs), _example)
    real = function(*real_args, **real_kwargs)
    results = real if isinstance(real, (tuple, list)) else [real]
    if not all(type(x) in (Tensor, torch.nn.Parameter) for x in results):
        refuse(f"it reads a tensor's values, by {name}")
    if torch.is_grad_enabled() and any(x.requires_grad for x in results):
        refuse("it needs a gradient")
    expression = _call_source(function, args, kwargs, writes=False)
    level = graph().level
    variable = script().assign(expression, level)
    if any(x.numel() for x in results) or tensors_in((args, kwargs)):  # or it computes nothing
        graph().operators.append(name)

    names = [variable]
    if results is real:
        script().require(f"len({variable}) == {len(results)}", level)
        names = [script().read(f"{variable}[{i}]", level) for i in range(len(results))]
    tensors = [TracedTensor(*pair, level) for pair in zip(results, names, strict=True)]
    tracer().known.update({id(x): x for x in tensors})
    # Whether an operator such as `reshape` or `to` returns a view may differ from call to call.
    if _may_return_view(name):
        for tensor in *tensors, *tensors_in((args, kwargs)):
            _share(tensor)
    if results is not real:
        return tensors[0]
    if fields := getattr(type(real), "__match_args__", None):
        make_class: Callable[..., Any] = collections.namedtuple
        return make_class("Result", fields)(*[x.proxy for x in tensors])
    return type(real)(tensors)


@functools.cache
def _may_return_view(name: str) -> bool:
    if name in _PURE or not (overloads := _overloads(name)):
        return name != "tensor" and (name == "__getitem__" or not name.startswith("__"))
    # The overloads for TorchScript's numbers and lists are unknown to the dispatcher.
    overloads = [x for x in overloads if torch._C._dispatch_has_kernel(x.name())]
    is_composite = torch._C.DispatchKey.CompositeImplicitAutograd
    return any(x.is_view or x.has_kernel_for_dispatch_key(is_composite) for x in overloads)


def call_operator(function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (reason := objection(name)) and not _is_attention_without_dropout(name, args, kwargs):
        refuse(reason)
    if kwargs.get("out") is not None:
        refuse(f"it gives {name} an out")
    if name != "__setitem__" and not functional_name(name):
        return call_pure(function, name, args, kwargs)

    if type(target := args[0]) is not TracedTensor:
        refuse(f"it calls {name} of a {type(target).__name__}")
    expression = _call_source(function, args, kwargs, writes=True)
    if _is_shared(target) and script().committed_level is None:
        graph().end_program()
        script().committed_level = graph().level
    for node in graph().nodes:  # a copy may now differ from its original
        node.out.buffer.original = None
    script().levels[graph().level].append(expression)
    graph().operators.append(name)
    return None if name == "__setitem__" else target
