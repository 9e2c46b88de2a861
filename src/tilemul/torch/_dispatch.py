"""How a product on tensors is declared, and the ways of running it that follow from that.

A product is one `Operator` class, and a schema that `define` registers for it. `compute` then takes
the first of three ways that the call allows:

1. The shortcut: plain tensors go past PyTorch's dispatcher, straight to the native call cache.
2. The same inside a light `autograd.Function`, if a gradient is wanted.
3. The registered operator, which compilers, modes, transforms, subclasses and the profiler see. Its
   kernel ends in the same cache, and its derivatives are those of the same class.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.forward_ad import _set_fwd_grad_enabled

from tilemul._native import NEEDS_GRADIENT, fast_constructor
from tilemul._ops._calls import CACHE, Spec
from tilemul.torch import _checks, _library

Tensors = Sequence[Any]  # those of gradients, tangents and saved tensors may hold None

is_compiling = torch.compiler.is_dynamo_compiling
_shape_of, _dtype_of = attrgetter("shape"), attrgetter("dtype")
_plain_tensors, _mark_written = CACHE.plain_tensors, torch.autograd.graph.increment_version


class Operator(Protocol):
    """A product and its options, without its tensors: a NamedTuple, which Dynamo can trace.

    Most are also the call cache's `Spec`, whose `plan` checks the tensors and asks their back end.
    One that holds what a cache must not keep alive, such as a layout, has two more members: a field
    `shortcut` with a spec of its own, and a method `run(call)`, the registered operator's kernel.

    One that needs more than the function `record` does has a method `record(tensors)`.
    """

    def dispatch(self, call: Call, /) -> Tensor:
        """Checks the arguments, and passes them to the registered operator."""

    def new_result(self, tensors: Tensors, /) -> Tensor | tuple[Tensor, ...]:
        """An empty tensor like the result, for tracing. Sizes may be symbolic.

        Of several results, only the first has derivatives, and all are saved for the gradients.
        """

    def flops(self, tensors: Tensors, /) -> int: ...

    def saved_for(self, wanted: Sequence[bool], tensors: Tensors, /) -> Tensors:
        """The tensors that the wanted gradients read, with None in place of the others."""

    def gradients(self, saved: Saved, grad: Tensor, /) -> Tensors:
        """One for each tensor. Products among them go through `compute`, to be differentiable."""

    def tangent(self, call: Call, tangents: Tensors, /) -> Tensor | None:
        """Of the result, to whose shape it may still have to be broadcast."""


@fast_constructor
class Shortcut(NamedTuple):
    """The way into the call cache for an operator that is not a spec itself."""

    enter: Callable[..., Any]  # in place of `CACHE.plain_tensors`
    spec: Spec | None


NO_SHORTCUT = Shortcut(lambda *_: None, None)


@fast_constructor
class Call(NamedTuple):
    """out = alpha * operator(*tensors) + beta * out. Most operators take only the tensors."""

    operator: Operator
    tensors: Tensors
    out: Tensor | None
    alpha: Any
    beta: Any


@fast_constructor
class Saved(NamedTuple):
    """What the backward pass knows of a call."""

    tensors: Tensors  # as `saved_for` chose them, and then the results if there are several
    wanted: Sequence[bool]
    shapes: Sequence[torch.Size]
    dtypes: Sequence[torch.dtype]
    alpha: Any


def compute(
    operator: Operator,
    tensors: Tensors,
    out: Tensor | None = None,
    alpha: Any = 1,
    beta: Any = 0,
    or_none: bool = False,
) -> Tensor:
    """Runs a `Call` by the shortest way. Every layer of a model passes here for every token.

    With `or_none`, a call that would need the registered operator returns None instead.
    """
    if not is_compiling():
        enter, spec = getattr(operator, "shortcut", None) or (_plain_tensors, operator)
        # Joined tuples become the arguments without the list that `*tensors` would be copied to.
        result: Tensor | None = enter(*(out, alpha, beta, spec) + tuple(tensors))  # noqa: RUF005
        if result is NEEDS_GRADIENT:
            if type(alpha) is not int or beta != 0:
                alpha, _ = _checks.check_update(None, alpha, beta, ())
            own_record = getattr(operator, "record", None)
            result = own_record(tensors) if own_record else record(operator, tensors, alpha)
        if result is not None:
            if out is not None:
                _mark_written(out)
            return result

    if or_none:
        return None  # type: ignore[return-value]
    target = _checks.writable(out)
    result = operator.dispatch(Call(operator, tensors, target, alpha, beta))
    return result if out is None else out if target is out else out.copy_(target)


def record(
    operator: Operator, tensors: Tensors, alpha: Any = 1, run: Callable[..., Any] | None = None
) -> Any:
    """The shortcut as one node of autograd's graph. `run(*tensors)` may replace the product."""
    if run is None:
        enter, spec = getattr(operator, "shortcut", None) or (CACHE.tensors, operator)
        run = partial(enter, None, alpha, 0, spec)
    return _apply(operator, alpha, run, *tensors)


class TilemulProduct(_library.OneLevelFunction):
    """Records one level of derivatives, as the formulas of PyTorch's own operators do."""

    @staticmethod
    def forward(
        ctx: Any, operator: Operator, alpha: Any, run: Callable[..., Any], *tensors: Tensor
    ) -> Any:
        ctx.operator, ctx.alpha = operator, alpha
        ctx.shapes, ctx.dtypes = [*map(_shape_of, tensors)], [*map(_dtype_of, tensors)]
        saved, result = operator.saved_for(ctx.needs_input_grad[3:], tensors), run(*tensors)
        if isinstance(result, tuple):
            saved = *saved, *result
            ctx.mark_non_differentiable(*result[1:])
        ctx.save_for_backward(*saved)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: Any) -> Any:
        wanted = ctx.needs_input_grad[3:]
        if grad is None:
            return (None,) * (3 + len(wanted))
        saved = Saved(ctx.saved_tensors, wanted, ctx.shapes, ctx.dtypes, ctx.alpha)
        return None, None, None, *ctx.operator.gradients(saved, grad)


_apply = TilemulProduct.apply


class TilemulOperator(TilemulProduct):
    """Adds forward mode, which the shortcut never meets."""

    @staticmethod
    def forward(
        ctx: Any, operator: Operator, alpha: Any, run: Callable[..., Any], *tensors: Tensor
    ) -> Any:
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)  # an absent tangent is one product less to compute
        result = TilemulProduct.forward(ctx, operator, alpha, run, *tensors)
        first = result[0] if isinstance(result, tuple) else result
        ctx.result_shape, ctx.result_dtype = first.shape, first.dtype
        return result

    @staticmethod
    def jvp(ctx: Any, _operator: None, _alpha: None, _run: None, *tangents: Any) -> Any:
        # PyTorch turns forward mode off here, which would hide this from an outer `jvp`.
        with _set_fwd_grad_enabled(True):
            primals = [torch._unpack_dual(x, 0)[0] for x in ctx.saved_tensors]
            call = Call(ctx.operator, primals, None, ctx.alpha, 0)
            tangent = ctx.operator.tangent(call, tangents)
            if tangent is None:
                return None
            return tangent.to(ctx.result_dtype).expand(ctx.result_shape)


def define(
    schema: str,
    *,
    batched: _library.Batched | None = None,
    decomposed: Callable[[Call], Tensor | None] | None = None,
) -> Callable[[Callable[..., Call]], Callable[..., Tensor]]:
    """Decorates a function from a schema's arguments to a `Call`, into the registered operator.

    `decomposed` may compute a call by other operators, which autograd then records in its place.
    """

    def decorate(call_of: Callable[..., Call]) -> Callable[..., Tensor]:
        def run(*arguments: Any) -> Any:
            call = call_of(*arguments)
            if own_run := getattr(call.operator, "run", None):
                return own_run(call)
            return CACHE.tensors(call.out, call.alpha, call.beta, call.operator, *call.tensors)

        def fake(*arguments: Any) -> Any:
            call = call_of(*arguments)
            result = call.operator.new_result(call.tensors)
            if isinstance(result, Tensor):
                _checks.check_factors(result.dtype, call.alpha, call.beta)
                if call.out is not None:
                    _checks.check_out("the product", call.out, result.shape)
            return result if call.out is None else None

        def flops(*arguments: Any) -> int:
            call = call_of(*arguments)
            return call.operator.flops(call.tensors)

        def differentiate(below_autograd: Callable[..., Tensor], *arguments: Any) -> Any:
            call = call_of(*arguments)
            if decomposed and (result := decomposed(call)) is not None:
                return result
            leading = call.operator, call.alpha, below_autograd
            return _library.apply_at_one_level(TilemulOperator, *leading, *call.tensors)

        if "(a!) out" in schema:
            return _library.register_writing(schema, run, fake, flops)
        return _library.register(schema, run, fake, flops, differentiate, batched)

    return decorate
