"""Prune a pretrained sentence encoder, distil it from its dense self, and see what that buys.

Downloads sentence-transformers/all-MiniLM-L6-v2 (90 MB). The sentences come from the docstrings
of Python's standard library. Needs transformers and tqdm.
"""

from __future__ import annotations

import argparse
import ast
import copy
import random
import re
import statistics
import sysconfig
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import trange
from transformers import AutoModel, AutoTokenizer

from tilemul.torch import sparsify

BATCH, TOKENS, HELD_OUT = 16, 24, 256
Tokens = dict[str, Tensor]


def load_sentences() -> list[str]:
    found = set()
    for file in Path(sysconfig.get_path("stdlib")).glob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, (ast.FunctionDef, ast.ClassDef, ast.Module)):
                text = " ".join((ast.get_docstring(node) or "").split())
                found.update(re.findall(r"[A-Z][a-z]+ [\w ,'-]{30,110}\.", text))
    return random.Random(0).sample(sorted(found), len(found))


def pick(tokens: Tokens, rows: Any) -> Tokens:
    return {name: tensor[rows] for name, tensor in tokens.items()}


def states_of(model: nn.Module, tokens: Tokens) -> Tensor:
    """Every second layer's output, zero at padding: (sentence, layer, token, feature)."""
    layers = model(**tokens, output_hidden_states=True).hidden_states
    return torch.stack(layers[:0:-2], 1) * tokens["attention_mask"][:, None, :, None]


@torch.no_grad()
def all_states(model: nn.Module, tokens: Tokens) -> Tensor:
    chunks = torch.arange(len(tokens["input_ids"])).split(64)
    return torch.cat([states_of(model, pick(tokens, rows)) for rows in chunks])


def embedding(states: Tensor) -> Tensor:
    """The last layer's mean over a sentence's tokens, at unit length."""
    return nn.functional.normalize(states[:, 0].sum(1), dim=1)


def distil(student: nn.Module, tokens: Tokens, targets: Tensor, steps: int, name: str) -> None:
    """Match the embeddings, and the tokens' states too, which say far more per sentence."""
    student.embeddings.requires_grad_(False)
    optimizer = torch.optim.AdamW(student.encoder.parameters(), lr=1e-3, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 10, 1 - step / max(1, steps))
    )
    for _ in trange(steps, desc=name, leave=False, disable=None):
        rows = torch.randint(len(targets), (BATCH,))
        ours, dense = states_of(student, pick(tokens, rows)), targets[rows]
        cosine = (embedding(ours) * embedding(dense)).sum(1).mean()
        optimizer.zero_grad()
        (4 * (ours - dense).square().mean() / dense.square().mean() - cosine).backward()
        optimizer.step()
        schedule.step()


def agreement(ours: Tensor, dense: Tensor) -> str:
    """The mean cosine, and how often a sentence keeps its nearest neighbour."""
    ours, dense = embedding(ours), embedding(dense)
    nearest = [(e @ e.T).fill_diagonal_(-1).argmax(1) for e in (ours, dense)]
    return f"{(ours * dense).sum(1).mean():.3f} / {(nearest[0] == nearest[1]).float().mean():4.0%}"


@torch.no_grad()
def milliseconds(model: nn.Module, tokens: Tokens) -> float:
    times = []
    for _ in range(11):
        start = time.perf_counter()
        model(**tokens)
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--densities", type=float, nargs="+", default=[0.75, 0.5, 0.25, 0.1])
    parser.add_argument("--steps", type=int, default=150)
    args = parser.parse_args()
    torch.manual_seed(0)
    dense = AutoModel.from_pretrained(args.model).eval()
    sentences = load_sentences()[: HELD_OUT + BATCH * args.steps]
    options = {"padding": True, "truncation": True, "max_length": TOKENS, "return_tensors": "pt"}
    tokens = dict(AutoTokenizer.from_pretrained(args.model)(sentences, **options))
    targets = all_states(dense, tokens)
    test, training = pick(tokens, slice(HELD_OUT)), pick(tokens, slice(HELD_OUT, None))

    def report(name: str, model: nn.Module, agreements: list[str]) -> None:
        times = [milliseconds(model, pick(test, slice(count))) for count in (1, 32)]
        print(f"{name:8}{times[0]:9.1f}{times[1]:10.1f}", *(f"{text:>14}" for text in agreements))

    print(f"{len(sentences) - HELD_OUT} training sentences; cosine / same nearest neighbour")
    print(f"{'density':8}{'ms for 1':>9}{'ms for 32':>10} {'pruned':>14} {'distilled':>14}")
    report("dense", dense, [])
    for density in args.densities:
        student = sparsify(copy.deepcopy(dense), density, filter=lambda name, _: "encoder" in name)
        agreements = [agreement(all_states(student, test), targets[:HELD_OUT])]
        distil(student, training, targets[HELD_OUT:], args.steps, f"{density:.0%}")
        agreements.append(agreement(all_states(student, test), targets[:HELD_OUT]))
        report(f"{density:.0%}", student, agreements)


if __name__ == "__main__":
    main()
