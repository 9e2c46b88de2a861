"""The patches of PyTorch and transformers. Importing this module imports neither."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from tilemul._patches._imports import ImportHooks

NAME = "tilemul"

Function = Callable[..., Any]


def wrap_sdpa(undoing: ExitStack, wrap: Callable[[Function], Function]) -> None:
    """Replaces the attention function that transformers knows as "sdpa" by `wrap` of it."""
    functions = importlib.import_module("transformers.modeling_utils").AttentionInterface
    theirs = functions()["sdpa"]
    functions.register("sdpa", ours := wrap(theirs))

    @undoing.callback
    def put_back() -> None:
        if functions()["sdpa"] is ours:  # or the program has registered its own since
            functions.register("sdpa", theirs)


def disable_fused_transformer(undoing: ExitStack) -> None:
    """The fused path of `nn.Transformer*` reads its layers' weights, and never calls the layers."""
    mha = importlib.import_module("torch.backends.mha")
    undoing.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
    mha.set_fastpath_enabled(False)


def register_attention(attend: Function, make_mask: Function) -> None:
    """Offers `attn_implementation="tilemul"`: now, or when the program imports transformers."""

    def register(modeling: Any) -> None:
        hooks.remove()
        # A transformers that is too old for this must still be importable beside tilemul.
        if importlib.util.find_spec("transformers.masking_utils"):
            masking = importlib.import_module("transformers.masking_utils")
            modeling.AttentionInterface.register(NAME, attend)
            masking.AttentionMaskInterface.register(NAME, make_mask)

    hooks = ImportHooks()
    hooks.on_import("transformers.modeling_utils", register)


def register_quantizer(make_classes: Callable[[], tuple[type, type]]) -> None:
    """Offers the quantization method "tilemul", with a class for its configuration and one for its
    quantizer: now, or when the program imports transformers."""

    def register(_: Any) -> None:
        hooks.remove()
        if importlib.util.find_spec("transformers.core_model_loading"):  # from version 5 on
            registry = importlib.import_module("transformers.quantizers")
            config_class, quantizer_class = make_classes()
            registry.register_quantization_config(NAME)(config_class)
            registry.register_quantizer(NAME)(quantizer_class)

    hooks = ImportHooks()
    hooks.on_import("transformers.modeling_utils", register)
