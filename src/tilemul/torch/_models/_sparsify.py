"""Replacing a model's dense layers by block-sparse ones."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from tilemul._rules._blocks import PairLike, as_block, block_grid, count_at_density
from tilemul._sparse import _blocks
from tilemul._sparse._layout import Layout
from tilemul._sparse._matrix import BlockSparse
from tilemul.torch._layers._block_sparse import BlockSparseLinear, as_array, strongest_blocks
from tilemul.torch._layers._dense import matrix_of, quantized_weights
from tilemul.torch._models import _conversion
from tilemul.torch._models._survey import Survey, some_of
from tilemul.torch._training import _refit
from tilemul.torch._training._calibration import Calibration, as_batches
from tilemul.torch._training._moments import Moments
from tilemul.torch._transformers import _stubs

Replacements = dict[nn.Module, BlockSparseLinear]


def sparsify(
    model: nn.Module,
    density: float,
    block: PairLike = 32,
    *,
    filter: Callable[[str, Any], bool] | None = None,
    gated: bool = False,
    calibration: Iterable[Any] | None = None,
) -> nn.Module:
    """Prune a model in place: each `nn.Linear` and `Conv1D` becomes a `BlockSparseLinear`.

    The layers and their parameters stay the same objects, so an existing optimizer goes on
    training the weights that remain. A layer that cannot be converted stays dense, and a warning
    names it. `report` tells what was done, and `densify` gives plain layers back.

    Args:
        model: Any `nn.Module` that is not yet wrapped in `DistributedDataParallel`.
        density: The share of its blocks that each layer keeps.
        block: The shape of a block. One number means a square.
        filter: A function `filter(name, layer)` that returns whether to prune a layer.
        gated: Whether each block gets a learned factor, which starts at 1.
        calibration: Batches of typical input, each a tensor, a tuple of the model's arguments or
            a dict of its keywords. A layer then keeps the blocks that these need most, and is
            refitted to make up for the rest. Without calibration it keeps the blocks of largest
            norm, which ruins a trained model until it is trained again.

    Returns:
        The same model.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 32))
        >>> batches = torch.randn(256, 64).split(64)
        >>> model = tt.sparsify(model, 0.5, block=16, calibration=batches)
        >>> tt.report(model).splitlines()[0]
        '2 of 2 layers are block-sparse, at a density of 0.50.'
    """
    block = as_block(block)
    count_at_density(density, block)  # refuse bad arguments even if no layer is chosen
    batches = None if calibration is None else as_batches(calibration)
    survey = Survey(model)
    _conversion.check_unwrapped(model, "sparsify")
    reasons = {
        layer: survey.reason_against_pruning(layer)
        for layer, name in survey.dense_layers()
        if filter is None or (hasattr(layer, "weight") and filter(name, _with_features(layer)))
    }
    for layer in reasons if batches else ():
        if not reasons[layer] and matrix_of(layer).is_complex():
            reasons[layer] = "calibration takes only real weights"
    layers = [layer for layer, reason in reasons.items() if not reason]
    with torch.inference_mode(False), torch.no_grad():  # the layers may be trained later
        if batches and layers:
            with Calibration(model, layers, batches) as calibrating:
                sparse = _refitted(calibrating, survey, density, block, gated)
            reasons |= {x: "calibration never ran it" for x in layers if x not in sparse}
        else:
            sparse = {
                layer: BlockSparseLinear._in_place_of(
                    layer, strongest_blocks(matrix_of(layer), density, block), gated
                )
                for layer in layers
            }
    for message in _warnings(survey, reasons, sparse, may_ruin=density < 1 and not batches):
        warnings.warn(message, stacklevel=2)
    return install(model, sparse)


def _with_features(layer: Any) -> Any:
    """A filter may read `in_features` and `out_features`, which a `Conv1D` lacks."""
    if not hasattr(layer, "in_features"):
        layer.out_features, layer.in_features = matrix_of(layer).shape
    return layer


def _refitted(
    calibration: Calibration,
    survey: Survey,
    density: float,
    block: tuple[int, int],
    gated: bool,
) -> Replacements:
    sparse: Replacements = {}
    for layer, moments in calibration.gather("sparsify"):
        sparse[layer] = _refit_one(layer, survey.names[layer], moments, density, block, gated)
        calibration.replace(layer, sparse[layer])
    return sparse


def _refit_one(
    layer: Any, name: str, moments: Moments, density: float, block: tuple[int, int], gated: bool
) -> BlockSparseLinear:
    weight = torch.from_numpy(as_array(matrix_of(layer)))
    if not (moments.are_finite() and weight.isfinite().all()):
        raise ValueError(f"the weight or the inputs of {name} have a NaN or an infinity")
    shape = len(weight), weight.shape[1]
    count = count_at_density(density, block_grid(shape, block))
    with torch.autocast("cpu", enabled=False), torch.device("cpu"):
        # A bias can make up for the mean of what is lost.
        covariance = moments.covariance(is_centred=layer.bias is not None)
        mask, best = _refit.prune(weight, covariance, block, count)
    largest = torch.finfo(layer.weight.dtype).max
    best.clamp_(-largest, largest)
    layout = Layout(mask.numpy(), block, shape)
    kept = BlockSparse(layout, _blocks.gather(_blocks.as_grid(best.numpy(), block), layout))
    sparse = BlockSparseLinear._in_place_of(layer, kept, gated)
    if sparse.bias is not None:
        bias = sparse.bias.cpu() + (weight - best).mul_(moments.mean()).sum(1)
        sparse.bias.copy_(bias.clamp(-largest, largest))
    return sparse


def _warnings(
    survey: Survey, reasons: dict[nn.Module, str | None], sparse: Replacements, may_ruin: bool
) -> Iterable[str]:
    if not reasons:
        yield "sparsify found no nn.Linear layer to replace"
    for reason in dict.fromkeys(filter(None, reasons.values())):
        left = ", ".join(survey.names[layer] for layer in reasons if reasons[layer] == reason)
        yield f"sparsify left {left} dense: {reason}. It converted {len(sparse)} of {len(reasons)}"
    if cut := [survey.names[layer] for layer, new in sparse.items() if _has_empty_row(new.layout)]:
        yield (
            f"sparsify left outputs of {some_of(cut)} without any weights: "
            "give calibration, a higher density or a smaller block"
        )
    configs = (getattr(module, "config", None) for module in survey.names)
    if may_ruin and sparse and any(getattr(each, "name_or_path", "") for each in configs):
        yield (
            "sparsify pruned a pretrained model without calibration, which ruins it until it is "
            "trained again: pass calibration=batches"
        )


def _has_empty_row(layout: Layout) -> bool:
    return len(set(layout.rows.tolist())) < layout._grid[0]


def mark_configs(model: nn.Module) -> None:
    _stubs.mark_configs(
        model, lambda x: isinstance(x, BlockSparseLinear) or bool(quantized_weights(x))
    )


def install(model: nn.Module, sparse: Replacements) -> nn.Module:
    _conversion.make_sparse(sparse)
    for encoder in model.modules():
        # An encoder looks only at its first layer before it makes a batch a nested tensor.
        if isinstance(encoder, nn.TransformerEncoder) and any(
            isinstance(module, BlockSparseLinear) for module in encoder.modules()
        ):
            encoder.use_nested_tensor = False
    mark_configs(model)
    return model
