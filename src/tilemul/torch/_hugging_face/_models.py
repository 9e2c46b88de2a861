"""Which models can have `attn_implementation="tilemul"`.

transformers lets any model have any registered name. One whose code knows only eager attention
then adds our masks of bools to its scores, or passes arguments that only its own function heeds.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from typing import Any

from tilemul.torch._ops._attention import refuse
from tilemul.torch._ops._constants import assume_constant_result


def _subclasses(kind: type) -> Iterator[Any]:
    for each in kind.__subclasses__():
        yield each
        yield from _subclasses(each)


def _package_of(kind: type) -> str:
    return kind.__module__.rpartition(".")[0] or kind.__module__


@functools.cache
def _obstacle(config_class: type) -> str | None:
    """A configuration is all that a mask's maker learns of the model, so every class counts that
    may have it. If it is only a part of another's, those are all the classes of its package."""
    models = list(_subclasses(sys.modules["transformers.modeling_utils"].PreTrainedModel))
    for base in config_class.__mro__:
        near = [model for model in models if _package_of(model) == _package_of(base)]
        if owners := [model for model in near if model.config_class is base] or near:
            break
    for model in owners:
        takes_others = model._supports_sdpa or model._supports_flash_attn
        if not (takes_others and model._can_set_attn_implementation()):
            return f"{model.__name__}, which takes only the additive masks of eager attention"
    return None


@assume_constant_result
def _obstacle_while_compiling(config_class: type) -> str | None:
    return _obstacle(config_class)


def check(config: Any) -> None:
    if config is not None and (what := _obstacle_while_compiling(type(config))):
        refuse(what)
