"""Moving a model's dense layers onto tilemul, and back."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch import nn

from tilemul.torch._fusion import _blocks
from tilemul.torch._layers import _dense
from tilemul.torch._layers._block_sparse import BlockSparseLinear
from tilemul.torch._layers._dense import Accelerated
from tilemul.torch._models import _conversion, _quantizing
from tilemul.torch._models._sparsify import mark_configs
from tilemul.torch._models._survey import Survey
from tilemul.torch._training._calibration import as_batches
from tilemul.torch._transformers import _in_place_of_sdpa as _sdpa
from tilemul.torch._weights._state import KINDS

Model = TypeVar("Model", bound=nn.Module)


def _chooses_convolution(filter: Callable[[str, Any], bool], name: str, layer: nn.Module) -> bool:
    """One that is written for dense layers may fail on it, as by asking for `in_features`."""
    try:
        return filter(name, layer)
    except Exception:
        return False


def accelerate(
    model: Model,
    *,
    weights: str | None = None,
    filter: Callable[[str, Any], bool] | None = None,
    calibration: Iterable[Any] | None = None,
    fuse: bool = True,
) -> Model:
    """Make a model run on tilemul, for inference and for training. It is changed in place.

    This takes each `nn.Linear`, `nn.Conv1d`, `nn.Conv2d` and `nn.Conv3d`. In a Hugging Face model
    it also takes `Conv1D`, stacked experts, and attention where tilemul's is faster. The layers
    stay the same objects, with the same hooks and, without `weights`, the same parameters.
    `report` tells what was done, and `densify` undoes it.

    Args:
        model: Any `nn.Module`. Calls that tilemul does not serve, such as those of ordinary layers
            on a GPU, still run on PyTorch.
        weights: None leaves the weights as they are. `"int8"` replaces those of dense layers, and
            of embeddings tied to them, by frozen ones of about a quarter of their float32 size.
            `"int4"` makes them about a seventh of that size, but leaves output heads in int8.
            Convolutions, adapters and the routers of experts keep their weights.
        filter: A function `filter(name, layer)` that returns whether to take a layer. An attention
            module is taken if a layer inside it is. A convolution on which the function raises
            is left out.
        calibration: Batches of typical input, which `"int4"` needs and nothing else takes. Each is
            a tensor, a tuple of the model's arguments or a dict of its keywords. The weights are
            rounded so that the outputs for these batches change least.
        fuse: Whether calls that need no gradient run each block of the model as native programs,
            with its norms, activations and residuals. False leaves the layers as separate calls,
            for debugging.

    Returns:
        The same model.

    Raises:
        ValueError: If `"int4"` has no calibration, or a weight to be quantized has a NaN, an
            infinity or a number beyond float32's range. No layer has then been changed.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.Linear(128, 10))
        >>> x = torch.ones(8, 64)
        >>> expected = model(x)
        >>> torch.allclose(tt.accelerate(model)(x), expected, atol=1e-5)
        True
        >>> torch.allclose(tt.accelerate(model, weights="int8")(x), expected, atol=0.05)
        True
    """
    if weights not in (None, *KINDS):
        names = " or ".join(f'"{name}"' for name in KINDS)
        raise ValueError(f"weights must be None or {names}, not {weights!r}")
    if weights == "int4" and calibration is None:
        raise ValueError(
            'weights="int4" needs calibration=batches of typical input: '
            "plain rounding to four bits can raise a model's perplexity by a fifth"
        )
    if weights != "int4" and calibration is not None:
        raise ValueError(f'calibration serves only weights="int4", not {weights!r}')
    batches = None if calibration is None else as_batches(calibration)
    survey = Survey(model)
    chosen = [
        layer
        for layer, name in survey.dense_layers()
        if not survey.reason_against_running(layer)
        and (weights or not isinstance(layer, Accelerated))
        and (not filter or filter(name, layer))
    ]
    convolutions = [
        layer
        for layer, name in survey.convolutions()
        if not (survey.reason_against_running(layer) or isinstance(layer, Accelerated))
        and (not filter or _chooses_convolution(filter, name, layer))
    ]
    if weights:
        _quantizing.quantize(model, survey, chosen, batches)
        mark_configs(model)
    _dense.keep_freed_memory()
    for layer in chosen + convolutions:
        if not isinstance(layer, Accelerated):
            layer.__class__ = _dense.accelerated_class(type(layer))  # type: ignore[arg-type]
    for module in model.modules():
        if _sdpa.attends_by_sdpa(module) and (
            not filter or any(isinstance(layer, Accelerated) for layer in module.modules())
        ):
            _sdpa.mark(module)
    _blocks.unfuse(model)
    if fuse:
        layers = survey.dense_layers() + survey.convolutions()
        plain = {x for x, _ in layers if not isinstance(x, Accelerated)}
        _blocks.fuse(model, left_out=plain if filter else set())
    return model


def densify(model: nn.Module) -> nn.Module:
    """Undo `accelerate` and `sparsify` in place, so that all layers are plain ones again.

    What rounding or pruning has lost stays lost: quantized layers get their rounded weights in
    floating point, and block-sparse ones get zeros for their absent blocks.

    Args:
        model: Any `nn.Module`. If it has block-sparse layers, it must not yet be wrapped in
            `DistributedDataParallel`.

    Returns:
        The same model.

    Examples:
        >>> layer = tt.accelerate(torch.nn.Linear(64, 64), weights="int8")
        >>> type(tt.densify(layer)) is torch.nn.Linear
        True
    """
    survey = Survey(model)
    sparse = [layer for layer in model.modules() if isinstance(layer, BlockSparseLinear)]
    _conversion.check_can_be_dense(model, {layer: survey.names[layer] for layer in sparse})
    for module in model.modules():
        for weight in _dense.quantized_weights(module).values():
            weight.make_float(weight.role.was_trainable)
        if isinstance(module, Accelerated):
            module.__class__ = _dense.plain_class(type(module))  # type: ignore[assignment]
    _sdpa.unmark(model)
    _blocks.unfuse(model)
    _conversion.make_dense(sparse)
    mark_configs(model)
    return model
