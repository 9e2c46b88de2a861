"""The GPU's products against float64: on a GPU if there is one, else in Triton's interpreter."""

import functools
import itertools
import os

import numpy as np
from softmax import reference

from fuzz import attention as on_cpu
from fuzz.sparse import as_blocks, as_dense, random_layout
from fuzz.tensors import reference_linear


def _hasten_the_interpreter():
    """It patches the language anew at each nested call, in half its time. Once a launch will do."""
    from triton.runtime import interpreter

    if not hasattr(interpreter, "_patch_lang"):
        return
    patch, run, patched = interpreter._patch_lang, interpreter.InterpretedFunction.run, set()

    def patch_once(function):
        is_new = function.__module__ not in patched
        patched.add(function.__module__)
        return patch(function) if is_new else None

    def run_quietly(*arguments, **options):
        patched.clear()
        with np.errstate(all="ignore"):  # as on a GPU
            return run(*arguments, **options)

    interpreter._patch_lang, interpreter.InterpretedFunction.run = patch_once, run_quietly


@functools.cache
def device():
    """Call it before Triton is imported."""
    import torch

    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"
        _hasten_the_interpreter()
    return "cuda" if torch.cuda.is_available() else "cpu"


def _dtype(draw):
    import torch

    draw.note(dtype=(dtype := draw.choice([torch.float16] * 2 + [torch.bfloat16, torch.float32])))
    return dtype


def _side(draw, most):
    """Often a multiple of a vector, since those take other code."""
    size = draw.choice([0, 1, 1]) if draw.chance(0.1) else draw.randint(2, most)
    return size if draw.chance(0.5) else -(-size // 8) * 8


def placed(draw, values, dtype):
    """A tensor of these values at random strides, amid NaN, so that a stray read shows."""
    import torch

    order = draw.shuffled(range(values.ndim)) if draw.chance(0.5) else list(range(values.ndim))
    margins = [draw.choice([0, 0, 0, 1, 8]) for _ in order]
    shape = [values.shape[dim] + margin for dim, margin in zip(order, margins, strict=True)]
    room = torch.full(shape, np.nan if dtype.is_floating_point else -1, dtype=dtype)
    view = room.to(device())[tuple(slice(margin, None) for margin in margins)]
    tensor = view.permute(np.argsort(order).tolist()).copy_(torch.tensor(values))
    draw.note(**{f"tensor {len(draw.notes)}": (tensor.shape, tensor.stride())})
    return tensor


def _operands(draw, dtype, *shapes):
    """Whole numbers, and the same in float64 on the CPU."""
    ours = [placed(draw, draw.values(shape, np.float64), dtype) for shape in shapes]
    return [x.requires_grad_() for x in ours], [_wide(x).requires_grad_() for x in ours]


def _wide(tensor):
    return tensor.detach().cpu().double()


def _assert_close(found, expected, error=0.0):
    """The interpreter truncates to bfloat16, where a GPU rounds to nearest."""
    import torch

    last_bit = 2**-7 if found.dtype == torch.bfloat16 and found.is_cpu else 0
    atol = error * max([1, *expected.abs().flatten().topk(min(1, expected.numel()))[0].tolist()])
    rounded = expected.detach().to(found.dtype)
    torch.testing.assert_close(found.detach().cpu(), rounded, rtol=last_bit, atol=atol)


def _compare(draw, result, expected, ours, wide, error=0.0):
    import torch

    _assert_close(result, expected, error)
    upstream = placed(draw, draw.values(result.shape, np.float64), result.dtype)
    found = torch.autograd.grad(result, ours, upstream)
    for pair in zip(found, torch.autograd.grad(expected, wide, _wide(upstream)), strict=True):
        _assert_close(*pair, 4 * error)


def linear(draw):
    import torch

    import tilemul.torch as tt

    samples = [_side(draw, most) for most in draw.choice([[], [150], [150], [3, 30]])]
    inputs, outputs, dtype = _side(draw, 150), _side(draw, 150), _dtype(draw)
    if draw.chance(0.2):  # K is split
        samples, inputs, outputs = samples[:1], inputs + 1100, outputs % 20
    biases = draw.choice(
        [[]] * 2 + [[[outputs]]] * 4 + [[[]], [[*samples, 1]], [[*samples, outputs]]]
    )
    ours, wide = _operands(draw, dtype, [*samples, inputs], [outputs, inputs], *biases)
    draw.note(activation=(name := draw.choice([None, "relu", "gelu", "gelu_tanh", "silu"])))
    expected = reference_linear(*wide, activation=name)
    error = 0 if name in (None, "relu") else max(torch.finfo(dtype).eps, 1e-6)
    _compare(draw, tt.linear(*ours, activation=name), expected, ours, wide, error)


def int8(draw):
    import torch

    import tilemul.torch  # noqa: F401, since it defines the operator

    samples = [_side(draw, most) for most in draw.choice([[], [150], [20], [3, 30]])]
    inputs, outputs, dtype = _side(draw, draw.choice([200, 1500])), _side(draw, 150), _dtype(draw)
    values = draw.values((outputs, inputs), np.int8, full_range=True)
    scales = 2.0 ** (draw.values((outputs, -(-inputs // 32)), np.float64) - 3)
    weight = torch.tensor(values * scales.repeat(32, 1)[:, :inputs])
    ours, wide = _operands(draw, dtype, [*samples, inputs], *[[outputs]] * draw.chance(0.6))
    stored = placed(draw, values, torch.int8), placed(draw, scales, torch.bfloat16)
    result = torch.ops.tilemul.int8_linear(ours[0], *stored, (*ours, None)[1], False)
    _compare(draw, result, wide[0] @ weight.T + sum(wide[1:]), ours, wide)


def groups(draw):
    import torch

    import tilemul.torch as tt

    rows, k, n, of_terms = _side(draw, 300), _side(draw, 90), _side(draw, 90), draw.chance(0.4)
    count, power = draw.choice([1, 2, 3, 8]), draw.choice([1, 1, 6])
    ends = [*sorted(round(rows * draw.random() ** power) for _ in range(count - 1)), rows]
    shapes = [(k, rows), (rows, n)] if of_terms else [(rows, k), (count, k, n)]
    ours, (a, b) = _operands(draw, _dtype(draw), *shapes)
    spans = [slice(*pair) for pair in itertools.pairwise([0, *ends])]
    if of_terms:
        expected = torch.stack([a[:, span] @ b[span] for span in spans])
    else:
        expected = torch.cat([a[span] @ b[i] for i, span in enumerate(spans)])
    offsets = torch.tensor(ends, dtype=draw.choice([torch.int32, torch.int64]))
    draw.note(ends=ends)
    result = tt.grouped_matmul(*ours, offsets.to(draw.choice(["cpu", device()])))
    _compare(draw, result, expected, ours, [a, b])


def sparse(draw):
    import torch

    import tilemul.torch as tt

    block = [draw.choice([3, 8, 16, 16, 32, 32, 64, 100]) for _ in range(2)]
    shape = [draw.randint(1, 6) * side - draw.choice([0, 0, 1]) for side in block]
    layout, dtype, transpose = random_layout(draw, shape, block), _dtype(draw), draw.chance(0.5)
    values = draw.values((layout.nblocks, *block), np.float64)
    axis, sides = draw.choice([0, 1]), [_side(draw, 140), shape[transpose]]
    (x,), (wide,) = _operands(draw, dtype, sides if axis else sides[::-1])
    draw.note(axis=axis, transpose=transpose)
    blocks = placed(draw, values, dtype).requires_grad_()
    result = tt.sparse_matmul(x, blocks, layout, axis=axis, transpose=transpose)
    dense = torch.tensor(as_dense(layout, values), requires_grad=True)
    expected = (wide.movedim(axis, 1) @ (dense.T if transpose else dense)).movedim(1, axis)
    _assert_close(result, expected)
    upstream = placed(draw, draw.values(result.shape, np.float64), dtype)
    result.backward(upstream), expected.backward(_wide(upstream))
    _assert_close(x.grad, wide.grad)
    _assert_close(blocks.grad, torch.tensor(as_blocks(layout, dense.grad.numpy())))


def attention(draw):
    import torch

    import tilemul.torch as tt

    draw.budget, dtype = draw.choice([2_000, 12_000]), _dtype(draw)
    arrays, options = on_cpu.problem(draw)
    arrays = [torch.tensor(x.astype(np.float64)).to(dtype).double().numpy() for x in arrays]
    expected = reference(*arrays, **options)
    reached = on_cpu.taint(draw, arrays, options)
    if "key_mask" in options:
        options["key_mask"] = placed(draw, options["key_mask"], torch.bool)
    *inputs, upstream = (placed(draw, x, dtype) for x in arrays)
    result = tt.attention(*[x.requires_grad_() for x in inputs], **options)
    found = result, *torch.autograd.grad(result, inputs, upstream)
    error = torch.finfo(dtype).eps * (8 if dtype.itemsize == 2 else 160)
    for x, right, tainted in zip(found, expected, reached, strict=True):
        _assert_close(x.cpu()[~tainted], torch.tensor(right[~tainted]), error)


KINDS = {linear: 1, int8: 1, groups: 1, sparse: 1, attention: 2}
