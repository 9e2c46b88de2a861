"""Keeps transformers from loading a sparse or quantized layer as a dense one with random weights.

It only reports a missing weight, but refuses one of the wrong shape. So within a model that has a
`save_pretrained`, such a layer saves a stub as its `weight`. Beside that goes a label: the layer's
path in the model, by which our quantizer finds it, since transformers may rename the keys.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tilemul.torch._transformers import _callers

KEY = "saved_by_tilemul"


class Label(NamedTuple):
    path: str
    kind: str = ""  # "sparse", or a format of quantized weights; 0.2.0 did not say
    name: str = "weight"  # of the parameter


def infix_of(name: str) -> str:
    """Before the keys of this weight. transformers would split any that had an expert's name."""
    return "" if name == "weight" else "down." if name == "down_proj" else "up."


def stub_shape(shape: Sequence[int], is_transposed: bool = False) -> tuple[int, ...]:
    """It has the weight's rows, by which transformers sizes a tied bias and splits fused layers."""
    *stack, outputs, inputs = shape
    sides = outputs, 1 + (inputs == 1)
    return *stack, *(sides[::-1] if stack and is_transposed else sides)


def save(
    kind: str,
    shape: Sequence[int],
    state: dict[str, Any],
    prefix: str,
    name: str = "weight",
    is_transposed: bool = False,
) -> None:
    """After the layer has saved its own tensors."""
    if package := _callers.saver_without_our_layers():
        raise RuntimeError(
            f"{package} could not load {prefix[:-1] or 'this layer'} again, which is {kind}: "
            "call tilemul.torch.densify(model) first, or save the model's state_dict()"
        )
    if (outer := _callers.prefix_of_saved_model()) is not None:
        fields = prefix[len(outer) : -1], kind, *[name] * (name != "weight")
        label = ("\t".join(fields) + "\n").encode()
        stub = torch.zeros(stub_shape(shape, is_transposed), dtype=torch.bfloat16, device="cpu")
        state[prefix + name] = stub
        state[prefix + infix_of(name) + KEY] = torch.tensor(
            [*label], dtype=torch.uint8, device="cpu"
        )


def read(saved: Tensor) -> list[Label]:
    """Several if transformers has saved some layers as one, by joining each of their tensors."""
    return [Label(*line.split("\t")) for line in bytes(saved.tolist()).decode().splitlines()]


def discard(state: dict[str, Any], prefix: str, name: str = "weight") -> None:
    if state.pop(prefix + infix_of(name) + KEY, None) is not None:
        state.pop(prefix + name, None)


def mark_configs(module: nn.Module, is_ours: Callable[[nn.Module], bool]) -> None:
    """Names our quantizer in the configuration of each outermost model that has such a layer, and
    in no other's. Without tilemul, transformers ignores the name and stops at the stubs."""
    config: Any = getattr(module, "config", None)
    if not (hasattr(type(module), "save_pretrained") and hasattr(config, "get_text_config")):
        for child in module.children():
            mark_configs(child, is_ours)
    elif not any(map(is_ours, module.modules())):
        if _callers.has_our_method(config):
            del config.quantization_config
    elif getattr(config, "quantization_config", None) is None:
        config.quantization_config = dict(_callers.METHOD)
