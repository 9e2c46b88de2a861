"""Time pretrained models in eager PyTorch and after `tilemul.torch.accelerate`.

    python benchmarks/models.py [--json FILE]

Both run by turns in this one process, and a time is the best of all rounds. Needs transformers,
and downloads 700 MB.
"""

import argparse
import copy
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import tilemul.torch as tt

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
    (MIXTURE, "float32", [("prompt", 1, 512), ("next token", 1, 64), ("train", 1, 512)]),
]


def load(name: str, dtype: str) -> Any:
    if name == MIXTURE:
        sizes = {"hidden_size": 1024, "intermediate_size": 512, "num_hidden_layers": 2}
        config = transformers.OlmoeConfig(vocab_size=20_000, eos_token_id=0, **sizes)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    kind = transformers.AutoModel if name == ENCODER else transformers.AutoModelForCausalLM
    return kind.from_pretrained(name, dtype=dtype)


def step_of(task: str, model: Any, tokens: torch.Tensor) -> Callable[[], object]:
    if task == "train":
        return lambda: (model.zero_grad(), model(tokens)[0].square().mean().backward())
    options = {} if task == "encode" else {"use_cache": True, "logits_to_keep": 1}
    infer = torch.inference_mode()(model)
    if task == "next token":
        options["past_key_values"] = infer(tokens, **options).past_key_values
        tokens = tokens[:, -1:]
    return lambda: infer(tokens, **options)


def best_times(steps: list[Callable[[], object]], seconds: float = 5) -> list[float]:
    times: list[list[float]] = [[] for _ in steps]
    while len(times[0]) < 5 or sum(map(sum, times)) < seconds:
        for step, samples in zip(steps, times, strict=True):
            start = time.perf_counter()
            step()
            samples.append(time.perf_counter() - start)
    return [min(samples) for samples in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--json", type=Path, help="write the speed-ups, for chart.py")
    path, speedups = parser.parse_args().json, {}
    torch.manual_seed(0)
    for name, kind, tasks in CASES:
        dtype, weights = ("float32", kind) if kind == "int8" else (kind, None)
        eager = load(name, dtype).eval()
        models = copy.deepcopy(eager), tt.accelerate(copy.deepcopy(eager), weights=weights)
        for task, *shape in tasks:
            tokens = torch.randint(1000, 20_000, shape)
            slow, fast = best_times([step_of(task, model, tokens) for model in models])
            size = "" if task == "next token" else " {}x{}".format(*shape)
            case = f"{TITLES[name]} {kind}: {task}{size}".replace(" float32", "")
            speedups[case] = slow / fast
            print(
                f"{case:34}{1e3 * slow:7.1f} ms{1e3 * fast:7.1f} ms{slow / fast:6.2f}x", flush=True
            )
    if path:
        path.write_text(json.dumps(speedups))


if __name__ == "__main__":
    main()
