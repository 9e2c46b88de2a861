"""Lets a calibration's passes skip the blocks that it is done with."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


class FinishedBlocks:
    """The results of the first calls of blocks in one batch's pass.

    Most results serve only the next block, so they are dropped once that is finished too. NaNs take
    their place, which show if the model had another use for them. The model gets only copies, as it
    may write to them.
    """

    def __init__(self) -> None:
        self._results: list[Any] = []
        self.start()

    def start(self, most: int | None = None) -> None:
        """Before each run, in which so many blocks may be added."""
        self.calls, self.most = 0, most
        self._latest: list[Tensor] = []

    def stop(self) -> None:
        """What follows in this run will still change."""
        self.most = 0

    def call(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        number, self.calls = self.calls, self.calls + 1
        if number < len(self._results):
            result = tree_map_only(Tensor, Tensor.clone, self._results[number])
        else:
            given = tree_leaves((args, kwargs))
            follows = any(x is latest for latest in self._latest[:1] for x in given)
            result = forward(*args, **kwargs)
            if number == len(self._results) and (self.most is None or number < self.most):
                if follows:
                    self._results[-1] = tree_map_only(Tensor, _dropped, self._results[-1])
                self._results.append(tree_map_only(Tensor, Tensor.clone, result))
        self._latest = [x for x in tree_leaves(result) if isinstance(x, Tensor)]
        return result


def _dropped(tensor: Tensor) -> Tensor:
    return (
        tensor.new_full((), torch.nan).expand_as(tensor) if tensor.is_floating_point() else tensor
    )
