"""Time a training step of a block-sparse network beside the same network with nn.Linear.

    python benchmarks/training_step.py [--width 2048] [--batch 256] [--threads 2]

A step is zero_grad, forward, loss, backward and AdamW, all in this one process.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from tilemul.torch import BlockSparseLinear


def training_step(
    layer: Callable[[], nn.Module], x: torch.Tensor, fused: bool
) -> Callable[[], None]:
    model = nn.Sequential(layer(), nn.ReLU(), layer(), nn.ReLU(), layer())
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    target = torch.randn_like(x)

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), target).backward()
        optimizer.step()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--block", type=int, default=32)
    parser.add_argument("--densities", type=float, nargs="+", default=[0.1, 0.25, 0.5])
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--fused", action="store_true", help="use PyTorch's fused AdamW")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)

    sides = args.width, args.width
    layers = {"nn.Linear": partial(nn.Linear, *sides)}
    for density in args.densities:
        layers[f"{density:.0%} dense"] = partial(
            BlockSparseLinear, *sides, density=density, block=args.block
        )
    x = torch.randn(args.batch, args.width)
    steps = {name: training_step(layer, x, args.fused) for name, layer in layers.items()}
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(args.rounds):  # in turns, so that a noisy spell hits all alike
        for name, step in steps.items():
            step()
            for _ in range(4):
                start = time.perf_counter()
                step()
                times[name].append(time.perf_counter() - start)

    medians = {name: statistics.median(samples) for name, samples in times.items()}
    print(f"{'layers':12}{'ms a step':>10}{'speed-up':>10}")
    for name, median in medians.items():
        print(f"{name:12}{median * 1e3:10.1f}{medians['nn.Linear'] / median:9.2f}x")


if __name__ == "__main__":
    main()
