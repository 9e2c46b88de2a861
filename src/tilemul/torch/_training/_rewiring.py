"""Pruning and growing blocks while a model trains, as RigL does with single weights."""

from __future__ import annotations

import weakref
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tilemul._rules._blocks import count_at_density
from tilemul._sparse._layout import Layout
from tilemul.torch._checks import real_dtype
from tilemul.torch._layers._block_sparse import BlockSparseLinear
from tilemul.torch._layers._moving import Move
from tilemul.torch._ops._block_scores import block_norms
from tilemul.torch._ops._index import without_overhang

_STATE_FORMAT = 1
_PRUNING_CHANGES = 10  # how long gradual pruning takes when there is no `until`


@dataclass
class _Record:
    """What is known of one layer. `first_count` is its number of blocks before any pruning."""

    layer: BlockSparseLinear
    first_count: int
    scores: Tensor | None = None
    probe: Tensor | None = None  # kept while unused too: a CUDA graph may still write its gradient


_Record.__module__ = "tilemul.torch._rewiring"  # what pickles name


class Rewiring:
    """Prunes and grows the blocks of a model's `BlockSparseLinear` layers while it trains.

    Call `step()` after each `optimizer.step()`. At each change, a layer drops its weakest blocks
    and grows as many absent ones, as RigL does with single weights. New blocks and their optimizer
    state start at zero.

    Args:
        model: The model. In a distributed run, pass its `DistributedDataParallel` wrapper on every
            rank, and all ranks make the same choice.
        optimizer: The model's optimizer, of any kind but `LBFGS`. Only the layers that it trains
            are rewired.
        every: The number of steps between changes.
        fraction: The share of each layer's blocks that a change moves.
        until: The last step that may have a change. With None, changes never end.
        grow: `"scores"` grows the blocks whose gradients promise most, by the sum of their
            `block_scores` since the last change. `"random"` draws them at random.
        prune: `"norm"` drops the blocks of least norm. `"gate"` drops those whose gates are
            nearest to zero, and needs gated layers.
        target_density: Also thins each layer to this density, on a cubic schedule that ends at
            step `until`, or without that after ten changes.
        decay: The strength of a group lasso. Each step takes the learning rate times `decay` off
            the norm of every block.

    Raises:
        ValueError: If the optimizer trains no `BlockSparseLinear` of the model.
        NotImplementedError: If a layer is sharded, as by FSDP.

    Examples:
        >>> layer = tt.BlockSparseLinear(64, 64, density=0.5, block=16)
        >>> optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
        >>> rewiring = tt.Rewiring(layer, optimizer, every=2, until=4, target_density=0.25)
        >>> for _ in range(4):
        ...     optimizer.zero_grad()
        ...     layer(torch.ones(8, 64)).square().mean().backward()
        ...     optimizer.step()
        ...     rewiring.step()
        >>> layer.layout.density
        0.25
    """

    __module__ = "tilemul.torch"  # what pickles name
    _stepped_state: object = None  # the optimizer's state, until a load replaces it

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        *,
        every: int = 100,
        fraction: float = 0.3,
        until: int | None = None,
        grow: str = "scores",
        prune: str = "norm",
        target_density: float | None = None,
        decay: float = 0.0,
    ) -> None:
        for valid, message in (
            (every >= 1 and every == int(every), f"every must be a positive integer, not {every}"),
            (0 <= fraction <= 1, f"fraction must lie between 0 and 1, not {fraction}"),
            (until is None or until >= 0, f"until must not be negative, not {until}"),
            (grow in ("scores", "random"), f"grow must be 'scores' or 'random', not {grow!r}"),
            (prune in ("norm", "gate"), f"prune must be 'norm' or 'gate', not {prune!r}"),
            (decay >= 0, f"decay must not be negative, not {decay}"),
        ):
            if not valid:
                raise ValueError(message)
        if target_density is not None:
            if not 0 <= target_density <= 1:
                raise ValueError(f"target_density must lie between 0 and 1, not {target_density}")
            if until is not None and until < every:
                raise ValueError(f"until={until} comes before the first change, at every={every}")
        if isinstance(optimizer, torch.optim.LBFGS):
            raise TypeError("LBFGS keeps one flat history, which cannot follow blocks")
        self._model, self._optimizer = model, optimizer
        self._every, self._fraction, self._until = every, fraction, until
        self._grow, self._prune, self._target, self._decay = grow, prune, target_density, decay
        self._steps = 0
        layers = {name: x for name, x in model.named_modules() if isinstance(x, BlockSparseLinear)}
        for layer in layers.values():
            layer._check_movable()
        trained = self._learning_rates()
        self._records = {
            name: _Record(layer, len(layer.values))
            for name, layer in layers.items()
            if layer.values.requires_grad and layer.values in trained
        }
        if not self._records:
            raise ValueError("the optimizer trains no BlockSparseLinear layer of this model")
        owners = Counter(layer.values for layer in layers.values())
        for name, record in self._records.items():
            if prune == "gate" and record.layer.gate is None:
                raise ValueError(f"prune='gate' needs gated layers, but {name!r} has no gate")
            if owners[record.layer.values] > 1:
                raise ValueError(f"the blocks of {name!r} cannot move: another layer shares them")
        groups = [wrapper.process_group for wrapper in self._wrappers()]
        if target_density is not None and any(group != dist.group.WORLD for group in groups):
            raise ValueError(
                "target_density resizes parameters, which DistributedDataParallel can follow "
                "only on the default process group"
            )
        self._set_probes()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # Copied and pickled layers leave their probes behind. A layer that refers back to this
        # object may not be restored yet, and gets its probe in the next step.
        for record in self._records.values():
            if isinstance(record.layer, BlockSparseLinear) and "_probe" in vars(record.layer):
                self._set_probe(record)

    def step(self) -> None:
        """Count one optimizer step, apply the decay, and move blocks if a change is due.

        Examples:
            >>> layer = tt.BlockSparseLinear(64, 64, density=0.5, block=16)
            >>> optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
            >>> rewiring, before = tt.Rewiring(layer, optimizer, every=1), layer.layout
            >>> layer(torch.ones(8, 64)).sum().backward()
            >>> optimizer.step()
            >>> rewiring.step()
            >>> layer.layout == before, layer.layout.density
            (False, 0.5)
        """
        rates = self._learning_rates()
        for name, record in self._records.items():
            if not isinstance(record.layer, BlockSparseLinear):
                raise RuntimeError(f"{name!r} is dense again, so it has no blocks to rewire")
            if record.layer.values not in rates:
                record.layer._check_movable()
                raise RuntimeError(
                    f"the values of {name!r} were replaced, and the optimizer no longer trains "
                    "them: make the optimizer and the Rewiring anew"
                )
        self._steps += 1
        for record in self._records.values():
            self._decay_and_score(record, rates[record.layer.values])
        if self._steps % self._every == 0 and (self._until is None or self._steps <= self._until):
            resized = [self._rewire(record) for record in self._records.values()]
            if any(resized):
                for wrapper in self._wrappers():
                    _rebuild_buckets(wrapper)
        self._set_probes()
        self._stepped_state = self._inner_optimizer().state

    @torch.no_grad()
    def _decay_and_score(self, record: _Record, rate: Any) -> None:
        layer = record.layer
        if self._decay:
            norms = block_norms(without_overhang(layer.values, layer._index, layer._shape))
            shrink = 1 - rate * self._decay / norms
            layer.values.mul_(shrink.nan_to_num(0).clamp_min(0)[:, None, None])
        if layer._probe is not None and layer._probe.grad is not None:
            # A gradient scaler overflows now and then, on purpose.
            scores = layer._probe.grad.nan_to_num(0, 0, 0)
            record.scores = scores if record.scores is None else record.scores.to(scores) + scores
            layer._probe.grad.zero_()

    def state_dict(self) -> dict[str, Any]:
        """Return the number of steps and the scores gathered so far, for a checkpoint.

        Returns:
            A dict for `torch.save` and `load_state_dict`. Its `"format"` is 1.

        Examples:
            >>> layer = tt.BlockSparseLinear(64, 64, density=0.5, block=16)
            >>> rewiring = tt.Rewiring(layer, torch.optim.SGD(layer.parameters()))
            >>> rewiring.step()
            >>> rewiring.state_dict()["steps"]
            1
        """
        layers = {name: (r.first_count, r.scores) for name, r in self._records.items()}
        return {"format": _STATE_FORMAT, "steps": self._steps, "layers": layers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from a checkpoint. Load the model first, then the optimizer, and then this.

        Args:
            state: What `state_dict()` returned.

        Raises:
            ValueError: If the state is of another format, other layers or another block size.

        Examples:
            >>> layer = tt.BlockSparseLinear(64, 64, density=0.5, block=16)
            >>> optimizer = torch.optim.SGD(layer.parameters())
            >>> rewiring = tt.Rewiring(layer, optimizer)
            >>> parts = layer, optimizer, rewiring
            >>> torch.save([part.state_dict() for part in parts], "checkpoint.pt")
            >>> for part, state in zip(parts, torch.load("checkpoint.pt")):
            ...     _ = part.load_state_dict(state)
        """
        if state.get("format") != _STATE_FORMAT:
            raise ValueError(f"the state has format {state.get('format')}, not {_STATE_FORMAT}")
        if list(state["layers"]) != list(self._records):
            raise ValueError(
                f"the state has layers {list(state['layers'])} but the model {list(self._records)}"
            )
        for name, (_, scores) in state["layers"].items():
            if scores is not None and scores.shape != self._records[name].layer.layout._grid:
                raise ValueError(
                    f"the state is for another block size than {name!r} has: load the model first"
                )
        self._steps = state["steps"]
        for name, record in self._records.items():
            record.first_count, record.scores = state["layers"][name]
        self._set_probes()

    def _learning_rates(self) -> dict[Tensor, Any]:
        return {p: group["lr"] for group in self._optimizer.param_groups for p in group["params"]}

    def _wrappers(self) -> list[DistributedDataParallel]:
        return [m for m in self._model.modules() if isinstance(m, DistributedDataParallel)]

    def _after_load(self, layer: BlockSparseLinear, old: Layout) -> None:
        """Our state and the optimizer's follow a checkpoint's blocks, or else start again."""
        record = next(record for record in self._records.values() if record.layer is layer)
        if layer.layout.block != old.block:
            record.first_count, record.scores = layer.layout.nblocks, None

        is_of_old_blocks = self._stepped_state is self._inner_optimizer().state
        if is_of_old_blocks and layer.layout.block == old.block:
            layer._move_state([self._inner_optimizer()], Move(old, layer.layout))
        else:
            layer._restart_state([self._inner_optimizer()], old)
        self._set_probe(record)

    def _inner_optimizer(self) -> torch.optim.Optimizer:
        """The optimizer that has the state. ZeRO keeps its share in an inner one."""
        return getattr(self._optimizer, "optim", self._optimizer)

    def _set_probes(self) -> None:
        for record in self._records.values():
            self._set_probe(record)

    def _set_probe(self, record: _Record) -> None:
        """The probe is a tensor whose gradient the layer's backward pass fills with block scores. A
        layer has one while a change is still to come. It also tells us when it loads a state."""
        layer = record.layer
        if layer._on_load is None or layer._on_load() != self._after_load:
            layer._on_load = weakref.WeakMethod(self._after_load)
        next_change = (self._steps // self._every + 1) * self._every
        wanted = self._grow == "scores" and self._fraction > 0
        if not wanted or (self._until is not None and next_change > self._until):
            layer._probe = None
        elif layer._probe is None:
            old, dtype = record.probe, real_dtype(layer.values.dtype)
            like = layer.layout._grid, dtype, layer.values.device
            if old is None or (old.shape, old.dtype, old.device) != like:
                with torch.inference_mode(False):
                    record.probe = layer.values.new_zeros(like[0], dtype=dtype).requires_grad_()
                    # Or autograd would adopt a result that torch.compile's graphs overwrite.
                    record.probe.grad = torch.zeros_like(record.probe)
            elif old.grad is not None:
                old.grad.zero_()
            layer._probe = record.probe

    def _scheduled_count(self, record: _Record, layout: Layout) -> int:
        if self._target is None:
            return layout.nblocks
        changes = _PRUNING_CHANGES if self._until is None else self._until // self._every
        remaining = max(0, 1 - self._steps // self._every / changes)
        last = count_at_density(self._target, layout._grid)
        return min(layout.nblocks, round(last + (record.first_count - last) * remaining**3))

    @torch.no_grad()
    def _rewire(self, record: _Record) -> bool:
        """Change one layer's layout. Returns whether its number of blocks changed."""
        layer, layout = record.layer, record.layer.layout
        old = layer._index[0] * layout._grid[1] + layer._index[1]
        new = _placed(old, self._choose(record, layout, old))
        record.scores = None
        if not torch.equal(new, old):
            rows, cols = divmod(new.cpu().numpy(), layout._grid[1])
            moved = Layout._from_list(rows, cols, layout.block, layout.shape)
            layer._move_to(moved, [self._inner_optimizer()])
        return len(new) != len(old)

    def _choose(self, record: _Record, layout: Layout, old: Tensor) -> Tensor:
        """The row-major positions of the next layout's blocks, the same on every rank."""
        layer, places = record.layer, layout._grid[0] * layout._grid[1]
        count = self._scheduled_count(record, layout)
        growing = min(round(self._fraction * count), places - len(old))
        appeal = torch.zeros(places, dtype=torch.float64, device=old.device)
        if self._grow == "random":
            appeal.uniform_()
        elif record.scores is not None:
            appeal.copy_(record.scores.flatten())

        distributed = dist.is_available() and dist.is_initialized()
        group = next((wrapper.process_group for wrapper in self._wrappers()), None)
        if distributed:
            dist.all_reduce(appeal, group=group)
        appeal[old] = 0
        if not appeal.any():  # no gradient has come this way, so there is nothing to go by
            growing = 0
        appeal[old] = -1
        gate = layer.gate if self._prune == "gate" else None
        strengths = block_norms(layer._blocks()) if gate is None else gate.abs()
        kept = old[_strongest(strengths, count - growing)]
        new = torch.cat([kept, _strongest(appeal, growing)]).sort().values
        if distributed:
            dist.broadcast(new, dist.get_global_rank(group, 0) if group else 0, group)
        return new


def _placed(old: Tensor, chosen: Tensor) -> Tensor:
    """`chosen`, in the order that leaves each old block where it is, if that place remains.

    Whatever is kept beside the values, such as an average, then still fits them. The free places
    are filled in row-major order, which keeps the products' reads close together.
    """
    new = old[: len(chosen)].clone()
    new[~torch.isin(new, chosen)] = chosen[~torch.isin(chosen, new)]
    return new


def _strongest(strengths: Tensor, count: int) -> Tensor:
    """The places of the `count` greatest, in increasing order. Ties go to the earlier."""
    return strengths.argsort(descending=True, stable=True)[:count].sort().values


def _rebuild_buckets(wrapper: DistributedDataParallel) -> None:
    """The gradient buckets are sized for the old parameters. Restoring the state remakes them."""
    hooks = list(wrapper._comm_hooks)
    with torch.enable_grad():
        wrapper.__setstate__(wrapper.__getstate__())
    wrapper._comm_hooks.clear()
    for hook, state in hooks:
        wrapper.register_comm_hook(state, hook)
