"""An einsum as a list of dense products, with their printout and their tuning."""

from __future__ import annotations

import functools
import math
import timeit
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilemul import _native
from tilemul._einsum import _path, _steps
from tilemul._rules._subscripts import Equation
from tilemul._tuning import _contest, _store
from tilemul.torch._triton._dense import Product, product_of
from tilemul.torch._triton._tiles import Tile

_TUNED_CANDIDATES = 10  # each costs a compilation
_CALLS_PER_SAMPLE = 8


class Description(NamedTuple):
    text: str
    candidates: tuple[str, ...]

    def __str__(self) -> str:
        return self.text


class _Bound(NamedTuple):
    product: Product
    tensors: tuple[Tensor, Tensor | None, Tensor]
    tile: Tile


@functools.lru_cache(maxsize=1024)
def _axes(labels: Any, shapes: Any, strides: Any) -> tuple[Any, ...]:
    return tuple(map(tuple, _native.problem_axes(labels, shapes, strides)))


@functools.lru_cache(maxsize=1024)
def _key(product: Product) -> str:
    return repr(tuple(product.problem))


def _chosen(product: Product) -> Tile:
    verdict = _store.lookup(product.chip.name, _key(product))
    tuned = (tile for tile in product.candidates if verdict and str(tile) == verdict)
    return next(tuned, product.candidates[0])


def _flops(product: Product) -> int:
    return 2 * math.prod(axis[1] for axis in product.problem.axes)


class Einsum:
    """`candidate` forces the tile of the step with the most arithmetic."""

    def __init__(
        self,
        equation: Equation,
        strategy: _path.Strategy,
        operands: Sequence[Tensor],
        out: Tensor,
        candidate: int | None,
    ) -> None:
        self._operands, self._out = operands, out
        self._steps = _steps.lower(equation, [operand.shape for operand in operands], strategy)
        self._forced: dict[int, Tile] = {}
        if candidate is not None:
            number, product = self._costliest()
            if not 0 <= candidate < len(product.candidates):
                raise ValueError(
                    f"candidate {candidate} is out of range: there are {len(product.candidates)}"
                )
            self._forced[number] = product.candidates[candidate]

    def _bound(self, allocate: bool = True) -> Iterator[_Bound]:
        """Step by step, so that a temporary is freed after its reader."""
        live = dict(enumerate(self._operands))
        for number, step in enumerate(self._steps):
            a, b = live.pop(step.reads[0]), live.pop(step.reads[-1], None)
            result = self._out
            if number < len(self._steps) - 1:
                device = result.device if allocate else "meta"
                result = torch.empty(step.shape, dtype=torch.float32, device=device)
            live[len(self._operands) + number] = result
            axes = _axes(
                (*(*step.equation.inputs, ())[:2], step.equation.output),
                (a.shape, () if b is None else b.shape, result.shape),
                (a.stride(), () if b is None else b.stride(), result.stride()),
            )
            product = product_of(axes, a, b, result, self._out.device)
            yield _Bound(product, (a, b, result), self._forced.get(number) or _chosen(product))

    def _costliest(self) -> tuple[int, Product]:
        products = [bound.product for bound in self._bound(allocate=False)]
        return max(enumerate(products), key=lambda entry: _flops(entry[1]))

    def run(self, alpha: float, beta: float) -> None:
        for product, tensors, tile in self._bound():
            scales = (alpha, beta) if tensors[2] is self._out else (1, 0)
            product.run(*tensors, tile, *scales)

    def tune(self, budget: float, progress: bool) -> None:
        """`budget` is the seconds of timing; compiling the candidates comes on top."""
        count = len(self._steps)
        with _contest.progress_bar(progress) as bar:
            for number, (product, tensors, _) in enumerate(self._bound()):
                tiles, samplers = product.candidates[:_TUNED_CANDIDATES], []
                for i, tile in enumerate(tiles):
                    bar.set_description_str(str(tile), refresh=False)
                    bar.update((number + i / len(tiles)) / count - bar.n)
                    call = functools.partial(product.run, *tensors, tile)
                    samplers.append(_sampler(call, product.device))
                best = tiles[_contest.winner(samplers, budget / count)]
                _store.record(product.chip.name, _key(product), str(best))

    def describe(self) -> Description:
        lines = []
        for number, (product, (*_, result), tile) in enumerate(self._bound(allocate=False)):
            batch, m, n, k = product.shape[:4]
            buffers = (tile.splits if tile.splits > 1 else 0) + (result is not self._out)
            lines += [
                f"step {number} on {product.chip.name}: operands {self._steps[number].reads}, "
                f"batch {batch}, M {m}, N {n}, K {k}",
                f"  kernel {tile}; operands read in place",
                f"  {_flops(product)} flops, {4 * buffers * result.numel()} scratch bytes",
            ]
        return Description("\n".join(lines), tuple(map(str, self._costliest()[1].candidates)))


def graph_timer(call: Callable[[], Any], device: torch.device) -> Callable[[int], float]:
    """A function that gives the device's seconds per call, over at least so many calls.

    It replays a CUDA graph, since Python takes longer to launch a small kernel than that runs.
    """
    call()  # compiles, and uploads tables
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream(device)
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=stream):
        for _ in range(_CALLS_PER_SAMPLE):
            call()

    def seconds(calls: int) -> float:
        replays = -(-calls // _CALLS_PER_SAMPLE)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        with torch.cuda.device(device):
            graph.replay()  # keeps the device busy while the timed replays are queued
            start.record()
            for _ in range(replays):
                graph.replay()
            end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000 / (replays * _CALLS_PER_SAMPLE)

    return seconds


def _sampler(call: Callable[[], None], device: torch.device) -> _contest.Sampler:
    if device.type != "cuda":
        return lambda: timeit.timeit(call, number=1)
    return functools.partial(graph_timer(call, device), 1)
