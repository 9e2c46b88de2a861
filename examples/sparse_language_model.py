"""Does it pay to be wide and sparse, and to move the blocks? A byte-level language model.

Four networks with the same number of parameters learn to predict the next byte of the source of
Python's standard library, and are scored on files that they have not seen. Needs tqdm.
"""

from __future__ import annotations

import argparse
import math
import statistics
import sysconfig
import time
from pathlib import Path

import torch
from torch import Tensor, nn
from tqdm import tqdm

from tilemul.torch import BlockSparseLinear, Rewiring

CONTEXT, EMBEDDING = 16, 32  # one block of inputs for each byte of context
WIDTH, DENSITY, BATCH = 768, 0.2, 256
# The name of each contestant, and how it grows blocks.
METHODS = {
    "dense, narrow": None,
    "static sparse": None,
    "random growth": "random",
    "growth by scores": "scores",
}


def load_text() -> tuple[Tensor, Tensor]:
    """Every tenth module is held out."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    parts = [file for i, file in enumerate(files) if i % 10], files[::10]
    texts = (bytearray(b"".join(file.read_bytes() for file in part)) for part in parts)
    training, held_out = (torch.frombuffer(text, dtype=torch.uint8) for text in texts)
    return training, held_out


def network(width: int, sparse: bool) -> nn.Module:
    def hidden(inputs: int) -> nn.Module:
        return (
            BlockSparseLinear(inputs, width, density=DENSITY)
            if sparse
            else nn.Linear(inputs, width)
        )

    return nn.Sequential(
        nn.Embedding(128, EMBEDDING),
        nn.Flatten(),
        *(hidden(CONTEXT * EMBEDDING), nn.ReLU(), hidden(width), nn.ReLU()),
        nn.Linear(width, 128),
    )


def size(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def matching_width() -> int:
    """The width at which a dense network is as large as the sparse one."""
    with torch.device("meta"):
        target = size(network(WIDTH, sparse=True))
        return min(range(1, WIDTH), key=lambda width: abs(size(network(width, False)) - target))


def loss_on(model: nn.Module, text: Tensor, count: int, generator: torch.Generator) -> Tensor:
    starts = torch.randint(len(text) - CONTEXT, (count, 1), generator=generator)
    windows = text[starts + torch.arange(CONTEXT + 1)].long().clamp_max(127)  # nearly all is ASCII
    return nn.functional.cross_entropy(model(windows[:, :-1]), windows[:, -1])


def train(
    model: nn.Module, grow: str | None, text: Tensor, steps: int, seed: int, bar: tqdm
) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
    if grow:
        every, until = max(1, steps // 20), steps * 6 // 10
        rewiring = Rewiring(model, optimizer, every=every, fraction=0.15, until=until, grow=grow)
    batches = torch.Generator().manual_seed(seed)
    for _ in range(steps):
        optimizer.zero_grad()
        loss_on(model, text, BATCH, batches).backward()
        optimizer.step()
        schedule.step()
        if grow:
            rewiring.step()
        bar.update()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    training, held_out = load_text()
    narrow = matching_width()
    start = time.perf_counter()
    lines = [f"{'network':18}{'width':>6}{'parameters':>12}  held-out bits per byte (each seed)"]
    with tqdm(total=len(METHODS) * args.seeds * args.steps, unit="step", disable=None) as bar:
        for name, grow in METHODS.items():
            bar.set_description(name)
            width = narrow if name.startswith("dense") else WIDTH
            bits = []
            for seed in range(args.seeds):
                torch.manual_seed(seed)
                model = network(width, sparse=width == WIDTH)
                train(model, grow, training, args.steps, seed, bar)
                with torch.no_grad():
                    loss = loss_on(model, held_out, 30_000, torch.Generator().manual_seed(0))
                bits.append(float(loss) / math.log(2))
            each = ", ".join(f"{value:.3f}" for value in bits)
            lines.append(
                f"{name:18}{width:6}{size(model):12,}  {statistics.mean(bits):.3f} ({each})"
            )
    print(*lines, sep="\n")
    print(f"{len(training):,} bytes of training text, {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
