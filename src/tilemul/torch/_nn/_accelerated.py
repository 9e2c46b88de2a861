"""Dense layers that run on tilemul. Only a layer's class changes, so all that it holds stays."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
from torch import Tensor, nn

from tilemul.torch._autocast import is_autocasting
from tilemul.torch._dense import linear

FLOATS = torch.float32, torch.bfloat16, torch.float16, torch.float64
PLAIN_TENSORS = Tensor, nn.Parameter


def _product(x: Any, weight: Any, bias: Any, is_transposed: bool) -> Tensor | None:
    """None if it is PyTorch's to compute, or to refuse in its own words."""
    if type(x) not in PLAIN_TENSORS or type(weight) not in PLAIN_TENSORS:
        return None
    is_usual = x.is_cpu and x.layout is weight.layout is torch.strided and not x.is_nested
    if not is_usual or x.dtype not in FLOATS or not (x.dtype is weight.dtype or is_autocasting()):
        return None
    try:
        return linear(x, weight.T if is_transposed else weight, bias)
    except (ValueError, TypeError):
        return None


class Accelerated(nn.Module):
    def extra_repr(self) -> str:
        return ", ".join(filter(None, [super().extra_repr(), "on tilemul"]))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Its class is made as the program runs, so a pickle names the plain one."""
        empty = object.__new__(plain_class(type(self)))
        nn.Module.__init__(empty)
        return sys.modules["tilemul.torch"].accelerate, (empty,), super().__reduce_ex__(2)[2]


class _Linear(Accelerated):
    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        # TorchScript skips what stands under this test.
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            result = _product(input, weight, bias, False)
            if result is not None:
                return result
        return nn.functional.linear(input, weight, bias)  # type: ignore[arg-type]


class _Conv1D(Accelerated):
    def forward(self, x: Tensor) -> Any:
        result = _product(x, self.weight, self.bias, True)
        return super().forward(x) if result is None else result


def base_of(layer: nn.Module) -> type[nn.Module] | None:
    """`nn.Linear` or Hugging Face's `Conv1D`, if the layer is one."""
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
    return next((base for base in (nn.Linear, conv1d) if base and isinstance(layer, base)), None)


@functools.cache
def accelerated_class(plain: type[nn.Module]) -> type[nn.Module]:
    """It has the plain one's name, by which libraries choose and initialise layers."""
    forward = _Linear if issubclass(plain, nn.Linear) else _Conv1D
    return type(plain.__name__, (forward, plain), {"__module__": "tilemul.torch"})


def plain_class(kind: type[nn.Module]) -> type[nn.Module]:
    if not issubclass(kind, Accelerated):
        return kind
    if kind.__bases__[0] in (_Linear, _Conv1D):
        return kind.__bases__[1]
    # A parametrization has derived a class for this one layer.
    return type(kind.__name__, tuple(map(plain_class, kind.__bases__)), dict(vars(kind)))
