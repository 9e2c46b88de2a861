"""Make a pretrained language model smaller, by quantizing or by pruning, and see what that costs.

Downloads distilbert/distilgpt2 (350 MB). It calibrates on some chapters of Python's reference
manual, which comes with Python, and is judged on others. Needs transformers.
"""

from __future__ import annotations

import argparse
import copy
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import tilemul.torch as tt

CALIBRATION = "types", "import", "calls", "assignment", "formatstrings"
HELD_OUT = "objects", "execmodel", "exceptions"
TOKENS = 128


def passages(tokenizer: Any, chapters: tuple[str, ...], count: int) -> Tensor:
    text = " ".join(" ".join(topics[chapter] for chapter in chapters).split())
    ids = tokenizer(text, return_tensors="pt").input_ids[0]
    rows = ids[: len(ids) // TOKENS * TOKENS].view(-1, TOKENS)
    return rows[torch.randperm(len(rows))[:count]]


def saved_and_restored(model: Any) -> tuple[Any, float]:
    """And the megabytes on disk."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        size = sum(file.stat().st_size for file in Path(folder).iterdir())
        return tt.accelerate(tt.from_pretrained(AutoModelForCausalLM, folder)), size / 1e6


def speedups(model: Any, dense: Any, prompt: Tensor) -> list[float]:
    """For a prompt, and for one more token. The two take turns, and their best times count."""

    def jobs(each: Any) -> list[Callable[[], Any]]:
        cache = each(prompt, logits_to_keep=1).past_key_values
        return [
            lambda: each(prompt, logits_to_keep=1),
            lambda: each(prompt[:, :1], past_key_values=cache),
        ]

    def seconds(job: Callable[[], Any]) -> float:
        start = time.perf_counter()
        job()
        return time.perf_counter() - start

    ratios = []
    for pair in zip(jobs(dense), jobs(model), strict=True):
        slow, fast = map(min, zip(*[map(seconds, pair) for _ in range(12)], strict=True))
        ratios.append(slow / fast)
    return ratios


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--densities", type=float, nargs="+", default=[0.75, 0.5])
    parser.add_argument("--blocks", type=int, nargs="+", default=[8, 32])
    parser.add_argument("--passages", type=int, default=64, help="to calibrate on")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", "sparsify|.*past_key_values")
    torch.manual_seed(0)
    dense = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    held_out = passages(tokenizer, HELD_OUT, 20)
    batches = passages(tokenizer, CALIBRATION, options.passages).split(8)

    def report(name: str, change: Callable[..., Any], *arguments: Any, **named: Any) -> None:
        model, size = saved_and_restored(change(copy.deepcopy(dense), *arguments, **named))
        loss = torch.stack([model(row, labels=row).loss for row in held_out.split(1)]).mean()
        prompt, token = speedups(model, dense, held_out[:1])
        print(f"{name:32}{loss.exp():11.1f}{size:7.0f}{prompt:8.2f}x{token:7.2f}x", flush=True)

    print("Speeds are over the dense model in eager PyTorch.")
    print(f"{'':32}{'perplexity':>11}{'MB':>7}{'prompt':>9}{'token':>8}")
    report("dense", tt.accelerate)
    report("int8", tt.accelerate, weights="int8")
    report("int4", tt.accelerate, weights="int4", calibration=batches)
    for density in options.densities:
        for block in options.blocks:
            name = f"{density:.0%}, blocks of {block}"
            report(name, tt.sparsify, density, block, calibration=batches)
    density, block = options.densities[0], options.blocks[-1]
    report(f"{density:.0%}, blocks of {block}, by norm", tt.sparsify, density, block)


if __name__ == "__main__":
    main()
