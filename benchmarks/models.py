"""PyTorch's models: pretrained ones, which are 700 MB to download, and sparse ones in training."""

import copy
import math
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn
from tqdm import tqdm

import tilemul.torch as tt
from benchmarks.harness import Call, Rows, best_times
from examples import smaller_model, sparse_language_model

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
LLAMA, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
MIXTURE = "random/OLMoE"  # two layers of 64 experts, of which each token takes 8
TITLES = {ENCODER: "MiniLM", LLAMA: "SmolLM2", GPT2: "distilgpt2", MIXTURE: "OLMoE"}
# A model, its weights, and tasks with the shape of their tokens. int8 starts from float32.
CASES = [
    (ENCODER, "float32", [("encode", 1, 16), ("encode", 16, 64), ("train", 8, 64)]),
    (LLAMA, "float32", [("prompt", 1, 128), ("prompt", 1, 1024), ("next token", 1, 64)]),
    (LLAMA, "bfloat16", [("prompt", 1, 64), ("next token", 1, 64)]),
    (LLAMA, "int8", [("prompt", 1, 128), ("next token", 1, 64)]),
    (GPT2, "float32", [("prompt", 1, 32), ("next token", 1, 64)]),
    (GPT2, "int8", [("prompt", 1, 32), ("next token", 1, 64)]),
    (MIXTURE, "float32", [("prompt", 1, 512), ("next token", 1, 64), ("train", 1, 512)]),
]


def load(name: str, dtype: str) -> Any:
    if name == MIXTURE:
        sizes = {"hidden_size": 1024, "intermediate_size": 512, "num_hidden_layers": 2}
        config = transformers.OlmoeConfig(vocab_size=20_000, eos_token_id=0, **sizes)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    kind = transformers.AutoModel if name == ENCODER else transformers.AutoModelForCausalLM
    return kind.from_pretrained(name, dtype=dtype)


def step_of(task: str, model: Any, tokens: torch.Tensor) -> Call:
    if task == "train":
        return lambda: (model.zero_grad(), model(tokens)[0].square().mean().backward())
    options = {} if task == "encode" else {"use_cache": True, "logits_to_keep": 1}
    infer = torch.inference_mode()(model)
    if task == "next token":
        options["past_key_values"] = infer(tokens, **options).past_key_values
        tokens = tokens[:, -1:]
    return lambda: infer(tokens, **options)


def models() -> Rows:
    """Eager and accelerated take turns in one process, for five calls or three seconds, and the
    best call counts."""
    torch.manual_seed(0)
    for name, kind, tasks in CASES:
        dtype, weights = ("float32", kind) if kind == "int8" else (kind, None)
        eager = load(name, dtype).eval()
        both = copy.deepcopy(eager), tt.accelerate(copy.deepcopy(eager), weights=weights)
        for task, *shape in tasks:
            tokens = torch.randint(1000, 20_000, shape)
            slow, fast = best_times(*(step_of(task, x, tokens) for x in both), seconds=3, batch=0)
            size = "" if task == "next token" else " {}x{}".format(*shape)
            row = {"Task": f"{TITLES[name]} {kind}: {task}{size}".replace(" float32", "")}
            yield row | {
                "Eager, ms": 1e3 * slow,
                "tilemul, ms": 1e3 * fast,
                "Speed-up": slow / fast,
            }


@torch.no_grad()
def smaller_models() -> Rows:
    """Each model is saved and restored. A pruned one is timed for the next token, by turns with the
    dense one, both after `accelerate`."""
    for name, densities in (GPT2, [0.75, 0.5]), (LLAMA, [0.75]):
        torch.manual_seed(0)
        dense, tokenizer = load(name, "float32"), transformers.AutoTokenizer.from_pretrained(name)
        held_out = smaller_model.passages(tokenizer, smaller_model.HELD_OUT, 20)
        batches = smaller_model.passages(tokenizer, smaller_model.CALIBRATION, 64).split(8)
        changes = {"dense": tt.accelerate}
        for density, block in [(density, block) for density in densities for block in (8, 32)]:
            prune = partial(tt.sparsify, density=density, block=block)
            changes[f"{density:.0%} of the blocks of {block}"] = partial(prune, calibration=batches)
            if (name, density, block) == (GPT2, 0.75, 32):
                changes["the same without calibration"] = prune
        baseline = tt.accelerate(copy.deepcopy(dense))
        for title, change in changes.items():
            model, size = smaller_model.saved_and_restored(change(copy.deepcopy(dense)))
            loss = torch.stack([model(x, labels=x).loss for x in held_out.split(1)]).mean()
            row = {"Model": f"{TITLES[name]}, {title}", "Perplexity": float(loss.exp())}
            row["MB on disk"] = round(size)
            if "blocks" in title:
                steps = (step_of("next token", x, held_out[:1]) for x in (baseline, model))
                slow, fast = best_times(*steps, rounds=20, batch=0)
                row["Speed-up over dense"] = slow / fast
            yield row


def training_step(width: int = 2048) -> Rows:
    """The best of 20 steps, by turns."""
    x, target = torch.randn(2, 256, width)

    def step_with(layer: Callable[..., nn.Module]) -> Call:
        model = nn.Sequential(*[m for _ in range(3) for m in (layer(width, width), nn.ReLU())][:-1])
        optimizer = torch.optim.AdamW(model.parameters())
        loss = nn.functional.mse_loss
        return lambda: (optimizer.zero_grad(), loss(model(x), target).backward(), optimizer.step())

    layers = {"`nn.Linear`": nn.Linear}
    for density in 0.5, 0.25, 0.1:
        layers[f"{density:.0%} of blocks"] = partial(
            tt.BlockSparseLinear, density=density, block=32
        )
    times = best_times(*map(step_with, layers.values()), rounds=20, batch=0)
    for name, seconds in zip(layers, times, strict=True):
        yield {"Layers": name, "Milliseconds": 1e3 * seconds, "Speed-up": times[0] / seconds}


def rewiring(steps: int = 1500) -> Rows:
    """The mean and the range of three seeds."""
    example = sparse_language_model
    training, held_out = example.load_text()
    for name, grow in example.METHODS.items():
        width, bits = example.matching_width() if name.startswith("dense") else example.WIDTH, []
        for seed in range(3):
            torch.manual_seed(seed)
            model = example.network(width, sparse=width == example.WIDTH)
            example.train(model, grow, training, steps, seed, tqdm(disable=True))
            loss = example.loss_on(model, held_out, 30_000, torch.Generator().manual_seed(0))
            bits.append(loss.item() / math.log(2))
        # As text, since the seeds differ in the fourth digit.
        row = {
            "Network": name,
            "Width": width,
            "Held-out bits per byte": f"{statistics.mean(bits):.3f}",
        }
        yield row | {"Range": f"{min(bits):.3f}-{max(bits):.3f}"}
