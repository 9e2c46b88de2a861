"""What PyTorch leaves open, found by running a function under modes that vary just that."""

import math
import re

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode


class UnspecifiedError(Exception):
    """PyTorch's own kernels disagree about the values of this call."""


class _Mode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        """Or PyTorch imports its compiler, which takes seconds."""
        return False


class _Noise(_Mode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **(kwargs or {})), str(function)
        x = result[0] if isinstance(result, tuple) else result
        is_new = not function.is_view and torch.is_tensor(x) and 0 not in x.stride()
        if re.match(r"aten\.(eq|ne)\.", name) and args[0].is_floating_point():
            # Noise parts equal numbers, but hardly ever joins two neighbours.
            gap, unit = (args[0].double() - args[1]).abs(), torch.finfo(args[0].dtype).eps
            x ^= (gap > 0) & (gap < 8 * unit * args[0].abs())
        if not (is_new and x.is_floating_point()):
            return result
        if "gelu" in name:  # of infinity, PyTorch's is NaN for only some strides
            x.copy_(torch.where(args[0] == math.inf, args[0], x))
        size = x.double().abs().nan_to_num(0, 0)
        # The error of a sum goes with its terms, which may have cancelled. That of erf is absolute.
        if re.search("mm|sum|mean|norm|softmax|attention|gelu|erf|var|std", name):
            size = size + size.mean() + 0.1
        if re.match(r"aten\.(add|badd)?b?mm\.default", name):  # a lone result hides its terms
            size = size + function(*(each.abs() for each in args)).double().nan_to_num(0, 0) / 4
        if "native_layer_norm" in name:  # and that of the mean is divided by the deviation
            size = size + (result[1] * result[2]).abs().nan_to_num(0, 0)
        x.add_(size * torch.randn(x.shape) * 2 * torch.finfo(x.dtype).eps)
        return result


class _Attention(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.scaled_dot_product_attention:
            masks = [x.clamp(min=0) for x in args[3:] if torch.is_tensor(x)]
            if not all(x.isfinite().all() for x in (*args[:3], *masks)):
                raise UnspecifiedError
            # The scores are rounded too, and a softmax magnifies that where they are large.
            # Multiplying by one lets `_Noise` perturb the queries, and so the scores.
            args = args[0] * 1, *args[1:]
        return function(*args, **(kwargs or {}))


def with_other_rounding(function, *inputs):
    """Each operator gets random errors of a few units in the last place."""
    with _Noise(), _Attention():
        return function(*inputs)


def _restrided(x, picks=None):
    picks = torch.randint(6, (16,)).tolist() if picks is None else picks
    if isinstance(x, list | tuple):  # the parts of a `cat` decide its layout only if they agree
        return type(x)(_restrided(each, picks) for each in x)
    if not torch.is_tensor(x):
        return x
    choices = [(0, 1, x.stride(i - 1), x.numel(), own, own) for i, own in enumerate(x.stride())]
    others = [each[pick] for each, pick in zip(choices, picks, strict=False)]
    axes = zip(x.shape, x.stride(), others, strict=True)
    return x.as_strided(x.shape, [other if size == 1 else own for size, own, other in axes])


class _OtherStrides(_Mode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not (function.is_view or function._schema.is_mutable):
            args = map(_restrided, args)
        return function(*args, **(kwargs or {}))


def with_other_strides(function, *inputs):
    """Axes of size 1 get random strides, which can decide the order of a result."""
    with _OtherStrides():
        return function(*inputs)
