"""A module with a random `forward`, fused, and its plain twin get the same series of inputs."""

import collections
import copy
import math
import operator
import re
import warnings
from functools import partial

from fuzz import block_grammar as grammar

INPUTS = "x", "y", "m", "i"
WORDS = 11

calls = collections.Counter()  # of those that gave a result: how many were "fused", and "eager"


def heads(x):
    return x.view(*x.shape[:2], 4, -1).transpose(1, 2)


def repeated(x):
    """Each head twice, as transformers spells grouped-query attention."""
    batch, count, length, width = x.shape
    return x[:, :, None].expand(batch, count, 2, length, width).reshape(batch, -1, length, width)


def _globals():
    import torch

    names = {"torch": torch, "F": torch.nn.functional, "operator": operator}
    return names | {"heads": heads, "repeated": repeated}


def module_of(lines, width, dtype):
    """Its `forward` has these lines, and takes the `INPUTS`."""
    import torch
    from torch import nn

    names = _globals()
    exec("\n    ".join([f"def forward(self, {', '.join(INPUTS)}):", *lines]), names)
    module = type("Block", (nn.Module,), {"forward": names["forward"]})()
    module.square, module.wide = nn.Linear(width, width), nn.Linear(width, 2 * width, bias=False)
    module.norm, module.table = nn.LayerNorm(width), nn.Embedding(WORDS, width)
    module.matrix = nn.Parameter(torch.randn(width, width) / width**0.5)
    module.gain = nn.Parameter(torch.randn(width))
    for parameter in module.norm.parameters():
        nn.init.normal_(parameter)
    module.to(dtype).register_buffer("scalar", torch.tensor(0.7))
    return module.eval().requires_grad_(False)


def twins_of(module, weights=None):
    """The plain one, and the fused one. With quantized weights, the plain one has those too."""
    import tilemul.torch as tt
    from tilemul.torch._fusion import _blocks

    fused = tt.accelerate(copy.deepcopy(module), weights=weights)
    if weights:
        _blocks.unfuse(tt.accelerate(module, weights=weights))
    return module, fused


def plain_inputs(batch, length, width, dtype):
    import torch

    x, y = torch.randn(2, batch, length, width).to(dtype)
    mask, indices = torch.rand(batch, length, length) < 0.7, torch.randint(WORDS, (batch, length))
    return [x.clone(), y.clone(), mask, indices]


def _restrided(draw, x):
    way = draw.choice(["permuted", "permuted", "sliced", "expanded"])
    if way == "permuted":
        order = draw.shuffled(range(x.ndim))
        return x.permute(order).contiguous().permute([order.index(i) for i in range(x.ndim)])
    axis = draw.randrange(x.ndim)
    if way == "expanded":
        return x.narrow(axis, 0, min(1, x.shape[axis])).expand(x.shape)
    part = draw.choice([slice(1, None, 2), slice(x.shape[axis], None)])
    return x.repeat_interleave(2, axis)[(slice(None),) * axis + (part,)]


def _disturbed(draw, x):
    """With another rank, size or type, or with special values."""
    import torch

    way, axis = draw.randrange(6), draw.randrange(x.ndim)
    if way == 0:
        return x.to(draw.choice([torch.float32, torch.bfloat16, torch.float16, torch.float64]))
    if way == 1:
        return x[0] if len(x) and draw.chance(0.5) else x[None]
    if way == 2:
        return x.narrow(axis, 0, min(draw.choice([1, 1, 2]), x.shape[axis])).clone()
    specials = [math.nan, math.inf, -math.inf, 0, 0] if x.is_floating_point() else [0, -1, WORDS]
    return x.masked_fill(torch.rand(x.shape) < draw.choice([0.02, 0.3]), draw.choice(specials))


def _inputs(draw, width, dtype):
    batch = draw.choice([1, 1, 2, 2, 3, 4])
    longest = min(math.isqrt(draw.budget), 300)
    length = draw.choice([1, 1, 2, 3, 4, 5, 6, 7, 9, batch, width, longest])
    batch, length = (0 if draw.chance(0.02) else size for size in (batch, length))
    inputs = plain_inputs(batch, length, width, dtype)
    inputs = [_disturbed(draw, x) if draw.chance(0.07) else x for x in inputs]
    inputs = [_restrided(draw, x) if draw.chance(0.15) else x for x in inputs]
    if draw.chance(0.04):
        inputs[1] = inputs[0][:] if draw.chance(0.5) else inputs[0]
    return inputs


def _filled_in(draw, template, tensors):
    import torch

    def recent(names):
        names = names or [*tensors]
        return names[-1 - min(int(draw.expovariate(0.4)), len(names) - 1)]

    floats = [name for name, x in tensors.items() if x.is_floating_point()]
    bools = [name for name, x in tensors.items() if x.dtype is torch.bool]
    like_x = [name for name in floats if tensors[name].shape == tensors["x"].shape]
    operands = {key: recent(floats if draw.chance(0.9) else None) for key in "abc"}

    def choose(match):
        key = match[1]
        if key in operands:
            return operands[key]
        if key in "fm":
            return recent(like_x if key == "f" else bools)
        if key in "de":
            return str(draw.choice([-1, -1, -2, 0, 1, 1, 2, 3]))
        options = {"k": grammar.NUMBERS, "n": grammar.INTEGERS, "t": grammar.TYPES}[key]
        return f"({re.sub('{(.)}', choose, draw.choice(options))})"

    return re.sub("{(.)}", choose, template)


def _random_lines(draw, width, dtype):
    """Nearly all of them work for one example, on which each is tried."""
    example = plain_inputs(draw.choice([1, 2, 3]), draw.choice([1, 4, 5, width]), width, dtype)
    tensors = dict(reversed([*zip(INPUTS, example, strict=True)]))
    names = _globals() | {"self": module_of(["pass"], width, dtype)}
    lines = []
    for number in range(draw.choice([2, 4, 6, 10, 16])):
        (family,) = draw.choices(grammar.FAMILIES, grammar.FREQUENCIES)
        for _ in range(10):
            expression = _filled_in(draw, draw.choice(family), tensors)
            try:
                result = eval(expression, names | tensors)
            except Exception:
                if draw.chance(0.01):
                    lines.append(expression)
                continue
            if 0 < result.numel() < 20_000 and result.ndim < 6:
                tensors[f"t{number}"] = result
                lines.append(f"t{number} = {expression}")
                break
    results = [name for name in tensors if draw.chance(0.25)] + [*tensors][-1:]
    # A product makes any module worth fusing.
    return [*lines, f"return {', '.join(results)}, {'self.square(x)' * draw.chance(0.85)}"]


def _outcome(function, inputs):
    """The results and then the inputs, of which it gets copies; or the type of its exception."""
    inputs = copy.deepcopy(inputs)
    try:
        return [*function(*inputs), *inputs]
    except Exception as error:
        return type(error)


def _distance(a, b):
    """For each element. It is infinite where only one is NaN, or infinite."""
    a, b = a.double(), b.double()
    is_alike = (a == b) | (a.isnan() & b.isnan())
    return (a - b).abs().nan_to_num(math.inf, math.inf).masked_fill(is_alike, 0)


def _allowance(expected, noisy):
    """For each element. Next to a pole, one rounding can make anything of a result."""
    spread = _distance(expected, noisy)
    widest = spread.nan_to_num(0, 0).max()
    if widest > max(1, expected.double().abs().nan_to_num(0, 0).max() / 2):
        return spread + math.inf
    return (3 * spread).maximum(widest)


def _assert_same_values(module, inputs, expected, found):
    """Where they differ by more than one rounding, it first measures what rounding can do there."""
    import torch

    from fuzz import leeway

    noisy = []
    for place, (a, b) in enumerate(zip(expected, found, strict=True)):
        unit = torch.finfo(a.dtype).eps if a.is_floating_point() else 0
        excess = _distance(a, b) - 2 * unit * a.double().abs().nan_to_num(0, 0)
        allowed, tried = torch.zeros(()), 0
        while (excess > allowed).any():
            assert tried < 12, f"the values of result {place} differ by {excess.max():.3g}"
            if tried == len(noisy):
                noisy.append(_outcome(partial(leeway.with_other_rounding, module), inputs))
            if noisy[tried] is leeway.UnspecifiedError:
                return
            if type(noisy[tried]) is list:
                allowed = allowed.maximum(_allowance(a, noisy[tried][place]))
            tried += 1


def _layout(x):
    return (
        x.dtype,
        x.shape,
        [s for n, s in zip(x.shape, x.stride(), strict=True) if n > 1 and x.numel()],
    )


def _assert_same_layouts(module, inputs, expected, found):
    from fuzz import leeway

    varied = partial(leeway.with_other_strides, module)
    for place, (a, b) in enumerate(zip(expected, found, strict=True)):
        if _layout(a) != _layout(b):
            outcomes = (_outcome(varied, inputs) for _ in range(200))
            is_open = any(type(x) is list and _layout(x[place]) == _layout(b) for x in outcomes)
            assert is_open, f"result {place} is {_layout(b)}, not {_layout(a)}"


def _aliasing(tensors):
    """For each, the first that is the same object, the first with its memory, and where it is."""
    objects = [*map(id, tensors)]
    memory = [x.untyped_storage().data_ptr() if x.numel() else id(x) for x in tensors]
    return [
        (objects.index(id(x)), memory.index(address), x.storage_offset())
        for x, address in zip(tensors, memory, strict=True)
        if x.numel()
    ]


def replay_for(fused, inputs):
    """The one that has just computed this call, if any did."""
    from tilemul.torch._fusion import _blocks

    for replay in _blocks.entry_of(fused).recent[:1]:
        if type(replay.run(fused, tuple(copy.deepcopy(inputs)), {})) is tuple:
            return replay
    return None


def assert_alike(plain, fused, inputs):
    """Returns whether the call gave results."""
    import torch

    expected, found = _outcome(plain, inputs), _outcome(fused, inputs)
    if type(expected) is not list or type(found) is not list:
        assert found is expected, [
            x if type(x) is not list else "results" for x in (expected, found)
        ]
        return False
    # In inference mode, the modes of `leeway` would not see the parts of composite operators.
    with torch.inference_mode(False), torch.no_grad():
        _assert_same_layouts(plain, inputs, expected, found)
        # A view's offset follows from the layout, so it is open where that is.
        compared = 3 if [*map(_layout, found)] == [*map(_layout, expected)] else 2
        ours, theirs = ([each[:compared] for each in _aliasing(x)] for x in (found, expected))
        assert ours == theirs, (ours, theirs)
        _assert_same_values(plain, inputs, expected, found)
    return True


def against_a_plain_twin(draw):
    import torch

    torch.manual_seed(draw.getrandbits(60))
    width, weights = draw.choice([4, 8, 8, 12, 32, 40]), draw.choice([None, None, None, "int8"])
    dtype = draw.choice([torch.float32] * 4 + [torch.bfloat16, torch.float16])
    mode = draw.choice([torch.no_grad, torch.no_grad, torch.enable_grad, torch.inference_mode])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        lines, seen = _random_lines(draw, width, dtype), []
        draw.note(lines=lines, weights=weights, mode=mode.__name__, inputs=seen)
        plain, fused = twins_of(module_of(lines, width, dtype), weights)
        with mode():
            for _ in range(8):
                inputs = _inputs(draw, width, dtype)
                seen.append([(str(x.dtype)[6:], *x.shape, x.stride()) for x in inputs])
                if assert_alike(plain, fused, inputs):
                    calls["fused" if replay_for(fused, inputs) else "eager"] += 1
