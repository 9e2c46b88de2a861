"""The quantization method "tilemul" of transformers, and `from_pretrained`."""

from __future__ import annotations

import functools
import importlib
import os
from typing import Any

import torch
from torch import Tensor, nn

from tilemul import _native, _patches
from tilemul.torch._layers._dense import watch_for_quantized_weights
from tilemul.torch._models import _quantizing
from tilemul.torch._models._accelerate import accelerate
from tilemul.torch._models._restoring import Restoration
from tilemul.torch._models._survey import Survey
from tilemul.torch._transformers._callers import METHOD
from tilemul.torch._weights._int8 import Int8Weight, as_matrix, problem_with_range
from tilemul.torch._weights._quantized import Role

_DOWNLOAD_OPTIONS = (
    *("cache_dir", "force_download", "local_files_only", "proxies"),
    *("revision", "subfolder", "token"),
)
_QUANTIZER_MARKS = (
    *("hf_quantizer", "is_quantized", "quantization_method"),
    *("quantization_config", "_pre_quantization_dtype"),
)


def _roles_by_key(model: Any) -> dict[str, Role]:
    """Of the weights that `accelerate` would quantize. Those of a new model are not tied yet."""
    untied = {key: model.get_parameter(key) for key in model.all_tied_weights_keys}

    def put(key: str, parameter: nn.Parameter) -> None:
        path, _, name = key.rpartition(".")
        model.get_submodule(path)._parameters[name] = parameter

    for key, source in model.all_tied_weights_keys.items():
        put(key, model.get_parameter(source))
    survey = Survey(model)
    targets = _quantizing.targets_among(survey, [layer for layer, _ in survey.dense_layers()])
    for key, parameter in untied.items():
        put(key, parameter)
    return {f"{survey.names[x]}.{name}": role for owners, name, role in targets for x in owners}


def _forget_quantizer(model: nn.Module) -> None:
    """The attributes that transformers leaves would forbid training and casts."""
    for module in model.modules():
        for owner in module, getattr(module, "config", module):
            for name in _QUANTIZER_MARKS:
                getattr(owner, "__dict__", {}).pop(name, None)


@functools.cache
def _quantizer_classes() -> tuple[Any, Any]:
    """A quantizer is transformers' hook before, during and after the loading of a model."""
    quantizers = importlib.import_module("transformers.quantizers")
    mixin = importlib.import_module("transformers.utils.quantization_config")

    class Request(mixin.QuantizationConfigMixin):  # type: ignore[misc, name-defined]
        """`weights` is the format to which an ordinary checkpoint is to be converted."""

        def __init__(self, weights: str | None = None, **_: Any) -> None:
            self.quant_method, self.weights = METHOD["quant_method"], weights

    class Quantizer(quantizers.HfQuantizer):  # type: ignore[misc, name-defined]
        is_trainable = True
        _restoration: Restoration
        _roles: dict[str, Role]

        def is_serializable(self, **_: Any) -> bool:
            return True

        def _process_model_before_weight_loading(self, model: Any, **given: Any) -> None:
            self._restoration = Restoration(given.get("checkpoint_files") or [])
            self._restoration.before_loading(model)
            self._converts = self.quantization_config.weights is not None
            self._roles = _roles_by_key(model) if self._converts and not self._restoration else {}
            self.pre_quantized = not self._roles

        def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
            return param_name in self._roles

        def get_quantize_ops(self) -> Any:
            watch_for_quantized_weights()
            return _Conversion(self._roles)

        def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
            _forget_quantizer(model)
            has_quantized = self._restoration.after_loading(model)
            if has_quantized or self._converts:
                accelerate(model, weights="int8" if self._converts and not self._roles else None)
            del self._restoration
            _native.trim_heap()

    return Request, Quantizer


class _Refusal(BaseException):
    """Passes transformers' `except Exception`, which would replace its message by a general one."""


class _Conversion:
    """The last of the operations that transformers applies to what it reads for a weight."""

    def __init__(self, roles: dict[str, Role]) -> None:
        self._roles = roles

    def convert(self, tensors: dict[str, Any], **_: Any) -> dict[str, Any]:
        return {key: self._converted(key, given) for key, given in tensors.items()}

    def _converted(self, key: str, given: Any) -> Any:
        floats: Tensor = given[0] if isinstance(given, list) else given
        if (role := self._roles.get(key)) is None:
            return given
        shape = tuple(as_matrix(floats, role).shape)
        if shape != role.shape:
            raise _Refusal(f"{key} has shape {shape} in the checkpoint, but needs {role.shape}")
        if problem := problem_with_range(floats):
            raise _Refusal(f"{key} {problem}")
        with torch.inference_mode(False):
            weight = Int8Weight.rounded(floats, role)
        _quantizing.let_go(floats)
        return weight


_patches.register_quantizer(_quantizer_classes)


def from_pretrained(
    model_class: Any, folder: str | os.PathLike[str], *, weights: str | None = None, **options: Any
) -> Any:
    """Load a Hugging Face model with its sparse and quantized layers, or quantize it as it loads.

    Once `tilemul.torch` is imported, transformers' own `from_pretrained` restores most folders
    that were saved after `sparsify` or `accelerate`. This function also restores those whose
    config.json does not name the quantization method `"tilemul"`: folders of tilemul 0.2.0, and of
    models in which only a part was converted or a layer was placed by hand.

    Args:
        model_class: A class of transformers, such as `AutoModelForCausalLM`.
        folder: A folder that `save_pretrained` wrote, or a model's name on the Hugging Face Hub.
        weights: `"int8"` quantizes an ordinary checkpoint as `accelerate` does, but each weight as
            soon as it is read, so the whole model is never held in floating point. A head that the
            checkpoint lacks is not quantized, so that it can be trained.
        **options: Keywords for `model_class.from_pretrained`.

    Returns:
        The model. It is accelerated if it has quantized weights.

    Examples:
        >>> from transformers import AutoModel, BertConfig
        >>> config = BertConfig(hidden_size=48, intermediate_size=64, num_hidden_layers=1)
        >>> AutoModel.from_config(config).save_pretrained("tiny-bert")
        >>> model = tt.from_pretrained(AutoModel, "tiny-bert", weights="int8")
        >>> "7 of 7 dense layers have int8 weights." in tt.report(model)
        True
        >>> model = tt.densify(model)
    """
    if not hasattr(model_class, "from_pretrained"):
        raise TypeError(f"model_class must be a class of transformers, not {model_class!r}")
    if weights not in (None, "int8"):
        raise ValueError(
            f'weights must be None or "int8", not {weights!r}; '
            "for int4, load the model and call accelerate with calibration"
        )
    configs = importlib.import_module("transformers").PreTrainedConfig
    config = options.get("config") or folder
    download = {name: options[name] for name in _DOWNLOAD_OPTIONS if name in options}
    is_object = isinstance(config, configs)
    settings = vars(config) if is_object else configs.get_config_dict(config, **download)[0]
    method = options.get("quantization_config") or settings.get("quantization_config")
    if not method:
        options["quantization_config"] = _quantizer_classes()[0](weights)
    elif weights and method != METHOD:
        raise ValueError(f"weights={weights!r} needs a checkpoint that no other method quantizes")
    try:
        result = model_class.from_pretrained(folder, **options)
    except _Refusal as refusal:
        raise ValueError(*refusal.args) from None
    if weights and method:
        accelerate(result[0] if options.get("output_loading_info") else result, weights=weights)
    return result
