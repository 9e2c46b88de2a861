"""Registers an operator with all that PyTorch may ask of it.

Not by `torch.library.custom_op`, which is slow, imports the compiler, and has no forward mode.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar, cast

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree
from torch.utils.flop_counter import register_flop_formula

from tilemul import _native
from tilemul.torch import _checks

# Takes an operator's arguments.
Kernel = Callable[..., Any]
# A rule for `vmap`. It takes the operator, the size of the batch, the axis where each argument has
# it, and the arguments. The result has the batch as its first axis.
Batched = Callable[..., Any]
Function = TypeVar("Function", bound=Callable[..., object])

_library = torch.library.Library("tilemul", "DEF")


def _define(schema: str, kernel: Kernel, fake: Kernel, flops: Kernel | None) -> Any:
    name = schema.partition("(")[0]
    _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tilemul::{name}", fake, lib=_library)
    packet = getattr(torch.ops.tilemul, name)
    if flops is not None:
        register_flop_formula(packet, get_raw=True)(
            lambda *args, out_val, **named: flops(*args, **named)
        )
    return packet.default


def _below_autograd(operator: Any, keys: Any, arguments: Sequence[Any]) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)


def _have_derivatives(arguments: Sequence[Any]) -> bool:
    """Whether any tensor among them needs a gradient or has a tangent."""
    flat = [x for each in arguments for x in (each if isinstance(each, list) else (each,))]
    tensors = [x for x in flat if isinstance(x, Tensor)]
    if _checks.needs_gradient(tensors):
        return True
    if _native.is_watched():  # a tracer would record `_unpack_dual`, even outside forward mode
        return any(forward_ad.unpack_dual(x).tangent is not None for x in tensors)
    return any(torch._unpack_dual(x, 0)[1] is not None for x in tensors)


def assume_constant_result(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


class OneLevelFunction(torch.autograd.function._SingleLevelFunction):
    """An `autograd.Function` whose `apply` does not hand the call to `torch.func`, nor spend
    microseconds on asking whether to."""

    apply: ClassVar[Callable[..., Any]]
    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)


def apply_at_one_level(function: type[OneLevelFunction], *arguments: Any) -> Any:
    """For an operator's autograd kernel, which `torch.func` calls once for each of its levels."""
    with enable_single_level_autograd_function():
        return function.apply(*arguments)


def register(
    schema: str,
    kernel: Kernel,
    fake: Kernel,
    flops: Kernel | None = None,
    differentiate: Kernel | None = None,
    batched: Batched | None = None,
) -> Callable[..., Tensor]:
    """An operator that returns new tensors.

    `differentiate` records a call for autograd. Before the operator's arguments it takes a function
    that computes the result. Without `batched`, `vmap` takes the batch's entries one by one.
    """
    operator = _define(schema, kernel, fake, flops)
    rule = functools.partial(batched or one_by_one, operator)

    def autograd_kernel(keys: Any, *arguments: Any) -> Any:
        if differentiate is None or not (_native.is_watched() or _have_derivatives(arguments)):
            return _below_autograd(operator, keys, arguments)
        records, has_tangents = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()

        def below_autograd(*_: Any) -> Any:
            # A Function turns both modes off, but the outer levels of `torch.func` need them.
            with torch.set_grad_enabled(records), forward_ad._set_fwd_grad_enabled(has_tangents):
                return _below_autograd(operator, keys, arguments)

        return differentiate(below_autograd, *arguments)

    def vmap(info: Any, dims: Any, *arguments: Any) -> tuple[Tensor, int]:
        return rule(info.batch_size, dims, *arguments), 0

    _library.impl(operator, autograd_kernel, "Autograd", with_keyset=True)
    _library.impl(operator, functools.partial(_old_vmap, rule), "Batched")
    torch.library.register_vmap(operator, vmap, lib=_library)
    return cast(Callable[..., Tensor], operator)


def register_writing(
    schema: str, kernel: Kernel, fake: Kernel, flops: Kernel | None = None
) -> Callable[..., Any]:
    """An operator that writes its argument `out`, and so refuses derivatives."""

    def write(*arguments: Any) -> None:
        kernel(*arguments)
        torch.autograd.graph.increment_version(arguments[position])

    def refuse_derivatives(keys: Any, *arguments: Any) -> None:
        if _have_derivatives(arguments):
            _checks.refuse_derivative()
        _below_autograd(operator, keys, arguments)

    operator = _define(schema, write, fake, flops)
    position = [argument.name for argument in operator._schema.arguments].index("out")
    _library.impl(operator, refuse_derivatives, "Autograd", with_keyset=True)
    return cast(Callable[..., Any], operator)


def _each_tensor(function: Callable[..., Any], arguments: Any, dims: Any) -> Any:
    """Maps function(tensor, dim) over the batched tensors, through any lists."""
    if isinstance(dims, (list, tuple)):
        return [_each_tensor(function, x, dim) for x, dim in zip(arguments, dims, strict=True)]
    return arguments if dims is None else function(arguments, dims)


def one_by_one(operator: Any, size: int, dims: Any, *arguments: Any) -> Tensor:
    """The rule for `vmap` that suits every operator: a loop over the batch."""
    if size == 0:  # one entry of zeros gives the shape
        result: Tensor = operator(*_each_tensor(torch.sum, arguments, dims))
        return result[None][:0]
    entries = (
        _each_tensor(functools.partial(torch.select, index=i), arguments, dims) for i in range(size)
    )
    return torch.stack([operator(*entry) for entry in entries])


def _old_vmap(rule: Batched, *arguments: Any) -> Any:
    """`is_grads_batched=True` and `vectorize=True` still run on PyTorch's first `vmap`."""
    level = torch._C._vmapmode_increment_nesting()  # the only way to read the current level
    torch._C._vmapmode_decrement_nesting()
    leaves, structure = pytree.tree_flatten(arguments)
    sizes: list[int] = []
    while not any(sizes):
        level -= 1
        if level < 0:
            raise ValueError("a batch of gradients cannot be empty")
        # A tensor that lacks this level gets a batch of size 0.
        opened = [
            torch._remove_batch_dim(x, level, 0, 0) if isinstance(x, Tensor) else () for x in leaves
        ]
        sizes = [len(x) for x in opened]
    unbatched = [new if size else old for old, new, size in zip(leaves, opened, sizes, strict=True)]
    dims = structure.unflatten([0 if size else None for size in sizes])
    results = rule(max(sizes), dims, *structure.unflatten(unbatched))
    return pytree.tree_map(lambda result: torch._add_batch_dim(result, 0, level), results)


def swap_contents(first: Tensor, second: Tensor) -> None:
    """Unlike `torch.utils.swap_tensors`, it accepts the weak references of compiled code."""
    torch._C._swap_tensor_impl(first, second)


@assume_constant_result
def is_exporting_to_onnx() -> bool:
    """ONNX has none of our operators, so layers then compute with PyTorch's."""
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()
