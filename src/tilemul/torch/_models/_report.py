"""What `accelerate` and `sparsify` have made of a model, in words."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from tilemul import _patches
from tilemul._rules._convolution import has_channels_last
from tilemul.torch._fusion import _blocks
from tilemul.torch._layers import _dense
from tilemul.torch._layers._block_sparse import BlockSparseLinear
from tilemul.torch._layers._dense import quantized_weight, quantized_weights
from tilemul.torch._models._survey import Survey, some_of
from tilemul.torch._transformers import _in_place_of_sdpa as _sdpa
from tilemul.torch._weights import _amx
from tilemul.torch._weights._float import FLOATS, PLAIN_TENSORS

_TRANSPOSED = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d


def _reason_not_to_run(layer: Any) -> str | None:
    if not isinstance(layer, _dense.Accelerated):
        return "it has not been accelerated"
    weight = _dense.weight_of(layer)
    is_plain = type(weight) in PLAIN_TENSORS and weight.layout == torch.strided
    if not (is_plain or quantized_weights(layer)):
        return "its weight is no plain tensor"
    if not (weight.is_cpu or (weight.is_cuda and quantized_weights(layer))):
        return f"its weight is on {weight.device.type}"
    if isinstance(layer, _dense.CONVOLUTIONS):
        if _amx.takes(weight.dtype):
            return "PyTorch multiplies its type faster, with AMX"
        if weight.ndim == 5 and has_channels_last(weight.shape, weight.stride()):
            return "it has three axes and is channels-last"
    return None if weight.dtype in FLOATS else f"its weight is {weight.dtype}"


def _exceptions(
    layers: Sequence[tuple[nn.Module, str]], reason_of: Callable[[nn.Module], str | None]
) -> Iterator[str]:
    names: dict[str, list[str]] = {}
    for layer, name in layers:
        if reason := reason_of(layer):
            names.setdefault(reason, []).append(name)
    return (f"Not {some_of(left)}: {reason}." for reason, left in names.items())


def _outermost_fused(module: nn.Module) -> Iterator[nn.Module]:
    """Of those that have an entry. The parts of one that has been refused follow it."""
    entry = _blocks.entry_of(module)
    yield from [module] if entry else []
    if not entry or _reason_not_fused(module):
        for child in module.children():
            yield from _outermost_fused(child)


def _reason_not_fused(module: nn.Module) -> str | None:
    if not (entry := _blocks.entry_of(module)):
        return "it was left out by filter, or compiled"
    if entry.is_throttled:
        return "what it does changes too often"
    return entry.latest.refusal if entry.latest else None


def _fusion_lines(model: nn.Module, survey: Survey) -> Iterator[str]:
    """They tell of each module's latest call without gradients."""
    entries = {x: entry for x in _outermost_fused(model) if (entry := _blocks.entry_of(x))}
    blocks = _blocks.repeated_blocks(model)
    if not any(entry.latest for entry in entries.values()):
        yield from (
            ["Blocks are fused once they run without gradients."] if entries and blocks else []
        )
        return
    fused = {x: e.latest for x, e in entries.items() if e.latest and not _reason_not_fused(x)}
    count, programs = sum(x in fused for x in blocks), sum(x.programs for x in fused.values())
    others = f"{len(fused) - count} other" if blocks else len(fused)
    yield (
        f"{count} of {len(blocks)} repeated blocks and " * bool(blocks)
        + f"{others} modules are fused, into {programs} native programs."
    )
    named = [(x, survey.names[x]) for x in dict.fromkeys([*blocks, *entries])]
    yield from _exceptions(named, _reason_not_fused)
    leaving: dict[str, list[str]] = {}
    for module, replay in fused.items():
        if operators := ", ".join(dict.fromkeys(name.strip("_") for name in replay.operators)):
            leaving.setdefault(operators, []).append(survey.names[module])
    for operators, names in leaving.items():
        yield f"In {some_of(names)}, these have no native step and stay calls: {operators}."


def _lines(survey: Survey) -> Iterator[str]:
    dense, left_out = survey.dense_layers(), "it was not chosen"
    if sparse := [layer for layer in survey.names if isinstance(layer, BlockSparseLinear)]:
        layouts = [layer.layout for layer in sparse]
        sizes = [layout.shape[0] * layout.shape[1] for layout in layouts]
        kept = sum(layout.density * size for layout, size in zip(layouts, sizes, strict=True))
        yield (
            f"{len(sparse)} of {len(sparse) + len(dense)} layers are block-sparse, "
            f"at a density of {kept / max(sum(sizes), 1):.2f}."
        )
        yield from _exceptions(dense, lambda x: survey.reason_against_pruning(x) or left_out)

    def reason(layer: nn.Module) -> str | None:
        return survey.reason_against_running(layer) or _reason_not_to_run(layer)

    yield f"{sum(not reason(x) for x, _ in dense)} of {len(dense)} dense layers run on tilemul."
    yield from _exceptions(dense, reason)
    convolutions = survey.convolutions()
    transposed = [(x, name) for x, name in survey.names.items() if isinstance(x, _TRANSPOSED)]
    if total := len(convolutions) + len(transposed):
        count = sum(not reason(x) for x, _ in convolutions)
        yield f"{count} of {total} convolutions run on tilemul."
        yield from _exceptions(convolutions, reason)
        yield from _exceptions(transposed, lambda _: "it is a transposed one")
    running = [x for x, _ in dense if not reason(x) and not quantized_weights(x)]
    if any(_amx.takes(_dense.weight_of(layer).dtype) for layer in running):
        yield f"On more than {_amx.MOST_ROWS} rows they leave it to PyTorch, which uses AMX."
    if attending := [_sdpa.is_marked(x) for x in survey.names if _sdpa.attends_by_sdpa(x)]:
        count = sum(attending) if _patches.TRANSFORMERS_SDPA.is_in_force else 0
        yield f"{count} of {len(attending)} attention layers do, where it wins."
        if count < sum(attending):
            yield "The model comes from another process: accelerate it again for its attention."
    floats = [(layer, name) for layer, name in dense if not quantized_weights(layer)]
    formats = Counter(
        weight.format for x, _ in dense if (weight := quantized_weight(x)) is not None
    )
    for name, count in formats.items():
        yield f"{count} of {len(dense)} dense layers have {name} weights."
    if formats:
        yield from _exceptions(floats, lambda x: survey.reason_against_quantizing(x) or left_out)


def report(model: nn.Module) -> str:
    """Describe which parts of a model run on tilemul, and why the others do not.

    It counts the layers that are accelerated, quantized or block-sparse, and the blocks that are
    fused. A block is fused in its first call without gradients, and the report tells of its
    latest such call, so run the model first.

    Args:
        model: Any `nn.Module`.

    Returns:
        Some lines of text, to print.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.Linear(128, 10))
        >>> model = tt.accelerate(model, filter=lambda name, layer: name != "1")
        >>> print(tt.report(model))
        1 of 2 dense layers run on tilemul.
        Not 1: it has not been accelerated.
    """
    survey = Survey(model)
    return "\n".join([*_lines(survey), *_fusion_lines(model, survey)])
