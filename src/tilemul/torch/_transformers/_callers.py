"""Who is saving or copying a layer.

PyTorch tells a module neither its parents nor why it is asked for its state, and the libraries
below offer no hook there. The call stack tells both, and reading it patches nothing. All that
tilemul assumes of those libraries' frames is in this file.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator
from typing import Any

METHOD = {"quant_method": "tilemul"}


def _calls_of(*functions: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """The package and the local variables of each running function of these names, inmost first."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name in functions:
            yield frame.f_globals.get("__name__", "").partition(".")[0], frame.f_locals


def is_peft_copying_to_train() -> bool:
    owners = (names.get("self") for package, names in _calls_of("update") if package == "peft")
    return any(type(owner).__name__ == "ModulesToSaveWrapper" for owner in owners)


def is_accelerate_offloading() -> bool:
    calls = _calls_of("cpu_offload", "disk_offload", "dispatch_model")
    return any(package == "accelerate" for package, _ in calls)


def saver_without_our_layers() -> str | None:
    """The library that is saving the model, if it will build only plain layers to load it into."""
    for package, names in _calls_of("save", "save_pretrained", "get_peft_model_state_dict"):
        is_marked = package == "transformers" and has_our_method(
            getattr(names.get("self"), "config", None)
        )
        if is_marked or package == "peft":  # which keeps only the adapters
            return None
        if package in ("sentence_transformers", "diffusers"):
            return package
    return None


def has_our_method(config: Any) -> bool:
    """Whether a configuration sends transformers to our quantizer."""
    return getattr(config, "quantization_config", None) == METHOD


def prefix_of_saved_model() -> str | None:
    """In a running `state_dict`, that of the outermost module that has a `save_pretrained`."""
    if any(package == "transformers" for package, _ in _calls_of("from_pretrained")):
        return None  # it is asking which keys it should load
    parents = [names for package, names in _calls_of("state_dict") if package == "torch"]
    saving = (x["prefix"] for x in parents[::-1] if hasattr(type(x.get("self")), "save_pretrained"))
    return next(saving, None)
