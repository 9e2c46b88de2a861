"""How traced code's calls of PyTorch's operators find their rules, or else stay in PyTorch."""

from __future__ import annotations

import contextlib
import dataclasses
import signal
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tilemul.torch._fusion import _pieces
from tilemul.torch._fusion._builtins import Rule
from tilemul.torch._fusion._containers import copy_of
from tilemul.torch._fusion._graph import FLOATS, copy_into, graph, row_axis
from tilemul.torch._fusion._objects import Proxy, Traced, traced_of
from tilemul.torch._fusion._script import refuse
from tilemul.torch._fusion._sizes import all_same
from tilemul.torch._fusion._tensors import TracedTensor, view_of
from tilemul.torch._fusion._values import mapped, real_of
from tilemul.torch._fusion._views import UnsupportedError, View, need

_C: Any = torch._C
_NAMESPACES = _C.TensorBase, _C._VariableFunctions, _C._nn, _C._special, _C._fft, _C._linalg
_ANY_VECTOR = torch.empty(1, device="cpu")
_BY_NAME: dict[str, Callable[..., Any]] = {}


def rule(names: str) -> Callable[[Rule], Rule]:
    """For the functions and methods of these names. It takes their arguments, with `TracedTensor`s
    for tensors, and may return a `View` for a new tensor. If it raises `UnsupportedError` or
    `TypeError`, PyTorch runs the operator."""

    def register(function: Rule) -> Rule:
        _BY_NAME.update(dict.fromkeys(names.split(), function))
        return function

    return register


def is_operator(real: Any) -> bool:
    name = getattr(real, "__name__", "")
    return any(getattr(namespace, name, None) is real for namespace in _NAMESPACES)


def _unwrapped_leaf(value: Any) -> Any:
    if (copy := copy_of(value)) is not value:
        return unwrapped(copy)
    return traced_of(value) if type(value) is Proxy else value


def unwrapped(value: Any) -> Any:
    return mapped(value, _unwrapped_leaf)


def _wrapped_leaf(value: Any) -> Any:
    value = TracedTensor.of(value) if type(value) is View else value
    return value.proxy if type(value) is TracedTensor else value


def wrapped(value: Any) -> Any:
    return mapped(value, _wrapped_leaf)


def overwrite(target: TracedTensor, result: TracedTensor | View) -> TracedTensor:
    """Gives a temporary, and all its views, new values. Earlier nodes still read the old ones."""
    need(result is not target)
    old, new = view_of(target), result.view if isinstance(result, TracedTensor) else result
    need(not old.buffer.is_shared and old.covers_buffer() and all_same(old.shape, new.shape))
    need(old.dtype in FLOATS if new.dtype in FLOATS else old.dtype is new.dtype)
    is_fresh = new is result and new is new.buffer.layout and new.dtype is old.dtype
    if not (is_fresh and all_same(old.strides, new.strides)):
        out = graph().new(old.shape, old.dtype)
        out = out.buffer.layout = dataclasses.replace(old, buffer=out.buffer)
        copy_into(out, new, row_axis(out))
        new = out
    target.storage.buffer = new.buffer
    return target


class _OnlyParsing(TorchFunctionMode):
    """PyTorch hands it a call after it has matched the arguments with one of its signatures."""

    def __torch_function__(self, *args: Any, **kwargs: Any) -> None:
        return None


def _parsed_leaf(value: Any) -> Any:
    return _ANY_VECTOR if type(value) is TracedTensor else real_of(value)


def _has_signature_for(real: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """A rule serves a function and a method alike, and so takes more than either does."""
    args, kwargs = mapped((args, kwargs), _parsed_leaf)
    with _OnlyParsing():
        return real(*args, **kwargs) is None


def _overlaps(target: View, operands: Any) -> bool:
    """PyTorch refuses that in place, or its result depends on the order of its loop."""
    views = [x.view for x in _pieces.tensors_in(operands)]
    return any(view.buffer is target.buffer and view.key() != target.key() for view in views)


def _natively(real: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = real.__name__
    functional = _pieces.functional_name(name)
    need((name in _BY_NAME or functional in _BY_NAME) and _has_signature_for(real, args, kwargs))
    if functional:
        need(args and not _overlaps(view_of(args[0]), (args, kwargs)))
    if name in _BY_NAME:
        return _BY_NAME[name](*args, **kwargs)
    need(_pieces.objection(name) is None)
    return overwrite(args[0], _BY_NAME[str(functional)](*args, **kwargs))


def is_from_signal_handler(error: BaseException) -> bool:
    """Python may run one between any two lines, and its exception belongs to the program."""
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    plain = [getattr(x, "func", x) for x in handlers if callable(x)]
    codes = {getattr(x, "__code__", getattr(type(x).__call__, "__code__", None)) for x in plain}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


@contextlib.contextmanager
def refusing_errors(name: str) -> Iterator[None]:
    """An error may come from the zeros that stand in for values, so the code must not catch it."""
    try:
        yield
    except Exception as error:
        if is_from_signal_handler(error):
            raise
        refuse(f"{name} raised {type(error).__name__}")


def call(real: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name, (args, kwargs) = real.__name__, unwrapped((args, kwargs))
    leaves: list[Any] = []
    mapped((args, kwargs), leaves.append)
    for leaf in leaves:
        if issubclass(type(leaf), Traced) and type(leaf) is not TracedTensor:
            refuse(f"it gives {name} a {leaf.kind.__name__}")
    with refusing_errors(name):
        try:
            return wrapped(_natively(real, args, kwargs))
        except (UnsupportedError, TypeError):
            return wrapped(_pieces.call_operator(real, name, args, kwargs))
