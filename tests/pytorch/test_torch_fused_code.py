"""A fused block sees every change to what its code reads, and has the effects that its code has."""

import contextlib
import contextvars
import functools
import math
import random
import signal
import sys
import types
import warnings

import numpy as np
import pytest
import torch
from fusing import WIDTH, Block, assert_alike, is_fused, replay_of, twins
from isolated import isolated
from systems import posix_only
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

FACTOR, COUNT, SETTINGS = 2.0, 0, types.SimpleNamespace(bias=1.0)
MODE = contextvars.ContextVar("mode", default=1.0)


@pytest.fixture
def x():
    return torch.randn(2, 5, WIDTH)


def helper(y, offset=0.25, *, power=2):
    return y**power * FACTOR + offset + SETTINGS.bias + MODE.get()


def other_helper(y, offset=0.25, *, power=2):
    return y - offset * power


class Wider(Block):
    def forward(self, x):
        return super().forward(x) * 3


def _new_linear(block):
    torch.manual_seed(3)
    block.down = nn.Linear(48, WIDTH)


def _wider_layers(block):
    torch.manual_seed(3)
    for layer, shape in (block.up, (64, WIDTH)), (block.down, (WIDTH, 64)):
        layer.weight.data = torch.randn(shape) / 8
    block.up.bias.data = torch.randn(64)


def _instance_forward(layer):
    layer.forward = lambda x, original=layer.forward: original(x) + 1


MODULE_CHANGES = {
    "weight written": lambda m: m.up.weight.data.mul_(2),
    "weight written through NumPy": lambda m: m.up.weight.detach().numpy().fill(0.1),
    "data replaced": lambda m: setattr(m.up.weight, "data", m.up.weight.data.flip(0)),
    "strides changed": lambda m: setattr(m.up.weight, "data", m.up.weight.data.T.contiguous().T),
    "sizes changed": _wider_layers,
    "parameter replaced": lambda m: setattr(m.norm, "bias", nn.Parameter(torch.ones(WIDTH))),
    "bias removed": lambda m: setattr(m.up, "bias", None),
    "module replaced": lambda m: setattr(m, "act", nn.Tanh()),
    "layer replaced": _new_linear,
    "forward of a part": lambda m: _instance_forward(m.down),
    "own forward": _instance_forward,
    "class replaced": lambda m: setattr(m, "__class__", Wider),
    "attribute": lambda m: setattr(m.norm, "eps", 0.5),
    "string attribute": lambda m: setattr(m.act, "approximate", "tanh"),
    "class attribute hidden": lambda m: setattr(m, "scale", -0.0),
    "item": lambda m: m.options.update(shift=5.0),
    "key added": lambda m: m.options.update(gain=5.0),
    "list grown": lambda m: m.seen.append(4),
    "whole number": lambda m: setattr(m, "calls", 7),
    "hook": lambda m: m.up.register_forward_hook(lambda _, __, y: y * 2),
    "pre-hook": lambda m: m.act.register_forward_pre_hook(lambda _, args: args[0] - 1),
    "own hook": lambda m: m.register_forward_hook(lambda _, args, y: y - args[0]),
    "parametrization": lambda m: parametrize.register_parametrization(m.norm, "weight", nn.Tanh()),
}


def reads_much(block, y):
    options = block.options
    return helper(y) * options.get("gain", 1) + options["shift"] + sum(block.seen) + block.calls


@pytest.mark.parametrize("change", MODULE_CHANGES)
def test_a_change_to_the_module_takes_effect_and_it_stays_fused(change, x):
    pair = twins(Block(reads_much))
    assert_alike(pair, x)
    for module in pair:
        MODULE_CHANGES[change](module)
    assert_alike(pair, x)
    assert is_fused(pair[1]), replay_of(pair[1]).refusal


OUTSIDE_CHANGES = {
    "global": lambda patch: patch.setitem(globals(), "FACTOR", 3.0),
    "attribute of a global": lambda patch: patch.setattr(SETTINGS, "bias", 3.0),
    "global function": lambda patch: patch.setitem(globals(), "helper", other_helper),
    "code": lambda patch: patch.setattr(helper, "__code__", other_helper.__code__),
    "default": lambda patch: patch.setattr(helper, "__defaults__", (9.0,)),
    "keyword default": lambda patch: patch.setitem(helper.__kwdefaults__, "power", 3),
    "built-in hidden": lambda patch: patch.setitem(globals(), "sum", lambda _: 8),
    "class attribute": lambda patch: patch.setattr(Block, "scale", 2.0),
    "property": lambda patch: patch.setattr(Block, "calls", property(lambda _: 3), raising=False),
    "method": lambda patch: patch.setattr(nn.GELU, "forward", lambda _, y: y.sin()),
    "function of PyTorch": lambda patch: patch.setattr(nn.functional, "gelu", lambda y, **_: -y),
    "method of Tensor": lambda patch: patch.setattr(torch.Tensor, "__add__", lambda a, b: a - b),
}


@pytest.mark.parametrize("change", OUTSIDE_CHANGES)
def test_a_change_outside_the_module_takes_effect(change, x, monkeypatch):
    pair = twins(Block(reads_much))
    with torch.no_grad():
        before = pair[1](x)
        OUTSIDE_CHANGES[change](monkeypatch)
        assert not torch.allclose(pair[0](x), before, atol=1e-3)
    assert_alike(pair, x)
    assert is_fused(pair[1])


def test_closures_context_variables_and_global_hooks_are_seen(x):
    gain = 1.0
    pair = twins(Block(lambda _, y: helper(y) * gain))
    assert_alike(pair, x)
    gain = 2.0
    assert_alike(pair, x)
    contextvars.copy_context().run(lambda: (MODE.set(4.0), assert_alike(pair, x)))
    with nn.modules.module.register_module_forward_hook(lambda _, __, y: y * 1.25):
        assert_alike(pair, x)
    assert_alike(pair, x)
    assert is_fused(pair[1])


def test_training_gradients_autocast_and_modes_take_effect(x):
    plain, fused = pair = twins(Block())
    assert_alike(pair, x)
    assert_alike([module.train() for module in pair], x)
    assert "random" in replay_of(fused).refusal
    for module in pair:
        module.eval()(x).sum().backward()
    assert_close(fused.up.weight.grad, plain.up.weight.grad)
    with torch.no_grad():
        exact = fused(x)
        with torch.autocast("cpu"):
            assert_close(fused(x), plain(x), rtol=0, atol=0.02)
            assert not torch.allclose(fused(x), exact, rtol=0, atol=1e-4)
        with FlopCounterMode(display=False) as counter:
            fused(x)
    assert counter.get_total_flops() == 4 * 10 * WIDTH * 48


def test_a_frozen_block_is_fused_until_something_needs_a_gradient(x):
    _, fused = twins(Block().requires_grad_(False))
    assert not fused(x).requires_grad
    assert is_fused(fused)
    assert fused(x=x.clone().requires_grad_()).requires_grad
    fused.norm.bias.requires_grad_()
    assert fused(x).requires_grad


def counts(block, y):
    block.calls += y.shape[1]
    block.last = y[:, -1]
    block.seen.append((y.sum(-1), block.calls))
    block.options[block.calls % 2] = y
    return y * block.calls


def accumulates(block, y):
    block.total.add_(y.sum())
    return y * 2 - block.total


def changes_a_global(_, y):
    global COUNT
    COUNT += 1
    return y * 2


def pops(block, y):
    return y + block.options.pop("shift", 0)


def sets_a_mode(_, y):
    MODE.set(MODE.get() + 1)
    return y


@pytest.mark.parametrize(("more", "fuses"), [(counts, True), (accumulates, True), (pops, False)])
def test_effects_on_the_module_happen_once_in_each_call(more, fuses):
    plain, fused = pair = twins(Block(more))
    for length in 5, 5, 3, 1:
        assert_alike(pair, torch.randn(2, length, WIDTH))
        for name in {"calls", "last", "seen", "options"} & set(vars(plain)):
            assert_close(getattr(fused, name), getattr(plain, name), rtol=1e-4, atol=1e-4)
        assert_close(fused.total, plain.total, rtol=1e-4, atol=1e-3)
    assert is_fused(fused) == fuses


@torch.no_grad()
def test_effects_elsewhere_happen_once_in_each_call(x, capsys, monkeypatch):
    calls = 0

    def changes_a_closure(_, y):
        nonlocal calls
        calls += 1
        return y

    def talks(_, y):
        with contextlib.suppress(BaseException):
            print("here")
        return y

    def warns(_, y):
        try:
            warnings.warn("careful", stacklevel=1)
        except:  # noqa: E722
            return -y
        return y

    monkeypatch.setitem(globals(), "COUNT", 0)
    context = contextvars.copy_context()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for more in changes_a_global, changes_a_closure, talks, warns, sets_a_mode:
            _, fused = twins(Block(more))
            for _ in range(3):
                context.run(fused, x)
    assert (COUNT, calls, len(caught), context[MODE]) == (3, 3, 3, 4)
    assert capsys.readouterr().out == "here\n" * 3


def test_a_hook_collects_each_result_while_the_block_stays_fused(x):
    pair, collected = twins(Block()), ([], [])
    for module, results in zip(pair, collected, strict=True):
        module.act.register_forward_hook(lambda _, __, y, keep=results: keep.append(y))
    for scale in 1, 2, 3:
        assert_alike(pair, x * scale)
    assert_close(collected[1], collected[0])
    assert is_fused(pair[1])


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        ctx.save_for_backward(y)
        return y * 2


@contextlib.contextmanager
def doubled(block):
    block.scale *= 2
    try:
        yield block.scale
    finally:
        block.scale /= 2


def uses_a_context(block, y):
    with doubled(block) as scale, torch.no_grad(), torch.autocast("cpu", enabled=False):
        return y * scale


def catches(block, y):
    try:
        return y * block.missing
    except AttributeError:
        return y * getattr(block, "absent", 3)


def catches_a_proxys_error(block, y):
    try:
        return y * len(memoryview(block.data))
    except TypeError:
        return y


CODE = {
    "size": (lambda _, y: y * 2 if y.shape[1] > 4 else y[:, :1] - 1, True),
    "odd length": (lambda _, y: y[:, 1:] if y.size(1) % 2 else y / len(y), True),
    "loop": (lambda _, y: sum(y[:, i] for i in range(y.shape[1])), True),
    "root of a size": (lambda _, y: y / math.sqrt(y.shape[1]) * np.sqrt(y.shape[-1]), True),
    "NumPy scalar": (lambda _, y: np.float32(2) * y, True),
    "new module": (lambda _, y: nn.Softmax(dim=-1)(y), True),
    "autograd function": (lambda _, y: Twice.apply(y), True),
    "partial": (functools.partial(lambda k, _, y: y * k, 3), True),
    "context": (uses_a_context, True),
    "handler": (catches, True),
    "list on the right": (lambda block, y: y * len([1] + block.seen), True),  # noqa: RUF005
    "containers": (lambda _, y: {"y": [y, (y + 1, None)], "shape": y.shape}, True),
    "no native step": (lambda _, y: y.sort(-1).values.cumsum(1) * 2 + 1, True),
    "size from values": (lambda _, y: y[y > 0].sum() * y, True),
    "handler of a proxy's error": (catches_a_proxys_error, False),
    "value": (lambda _, y: y if y.sum() > 0 else -y, False),
    "item": (lambda _, y: y / y.abs().max().item(), False),
    "array": (lambda _, y: torch.from_numpy(y.numpy() * 2), False),
    "random tensor": (lambda _, y: y + torch.randn_like(y), False),
    "random number": (lambda _, y: y * random.Random(y.shape[1]).random(), False),
}


@pytest.mark.slow
def test_a_block_that_makes_a_module_is_fused_after_torch_compile_has_run():
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(2))
    pair = twins(Block(CODE["new module"][0]))
    assert_alike(pair, torch.randn(2, 5, WIDTH))
    assert is_fused(pair[1])


@pytest.mark.parametrize("name", CODE)
def test_code_behaves_as_before(name):
    more, fuses = CODE[name]
    plain = Block(more)
    plain.data = bytearray(3)
    pair = twins(plain)
    for shape, shift in ((2, 5), 1), ((2, 5), -1), ((3, 4), 1), ((1, 1), -1), ((2, 5), 0):
        assert_alike(pair, torch.randn(*shape, WIDTH) + shift)
        if shift == 1:
            assert is_fused(pair[1]) == fuses, replay_of(pair[1]).refusal


def test_two_arguments_may_become_one_and_one_two():
    class Pair(Block):
        def forward(self, a, b):
            return super().forward(a) * (2 if a is b else 3) + b

    a, b = torch.randn(2, 4, WIDTH)
    for calls in [(a, a), (a, b)], [(a, b), (a, a)]:
        pair = twins(Pair())
        for arguments in calls:
            assert_alike(pair, *arguments)
            assert is_fused(pair[1])


@torch.no_grad()
def test_errors_are_the_modules_own_and_leave_it_fused(x):
    def checks(_, y):
        if y.shape[1] == 3:
            raise ValueError(f"not {y.shape[1]} tokens")
        return y

    _, fused = twins(Block(checks))
    for bad, error, words in [
        (torch.randn(2, 3, WIDTH), ValueError, "not 3 tokens"),
        (torch.randn(2, 5, 31), RuntimeError, "normalized_shape"),
        (x.long(), RuntimeError, "dtype|Long"),
    ] * 2:
        fused(x)
        assert is_fused(fused)
        with pytest.raises(error, match=words):
            fused(bad)


@torch.no_grad()
def test_an_index_out_of_range_raises_as_in_pytorch():
    _, fused = twins(nn.Sequential(nn.Embedding(9, WIDTH), Block()))
    fused(torch.tensor([8]))
    assert is_fused(fused)
    with pytest.raises(IndexError, match="index out of range in self"):
        fused(torch.tensor([9]))


def raise_from_a_handler_within_a_guard():
    def handler(*_):
        raise TimeoutError("from the handler")

    def hook(event, arguments):
        if signals and event == "object.__getattr__" and arguments[1] == "__code__":
            signal.raise_signal(signals.pop())

    (_, fused), x, signals = twins(Block()), torch.ones(2, 5, WIDTH), []
    signal.signal(signal.SIGTERM, handler)
    sys.addaudithook(hook)
    with torch.no_grad():
        fused(x), fused(x), signals.append(signal.SIGTERM)
        with pytest.raises(TimeoutError):
            fused(x)


def test_a_signal_handlers_exception_passes_through_the_native_guards():
    isolated(raise_from_a_handler_within_a_guard)


@posix_only
# Python discards an exception that is raised while the collector runs a weak reference's callback.
@pytest.mark.usefixtures("without_collector")
@torch.no_grad()
def test_a_signal_handlers_exception_is_not_taken_for_a_failed_guard(x):
    def handler(*_):
        raise TimeoutError("from the handler")

    _, fused = twins(Block())
    earlier = signal.signal(signal.SIGVTALRM, handler)
    try:
        for _ in range(15):
            with pytest.raises(TimeoutError, match="from the handler"):
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)
                while signal.getitimer(signal.ITIMER_VIRTUAL)[0]:
                    fused(x)
                fused(x)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, earlier)
