"""Quantized weights: what they cost and gain in a language model, and in large layers."""

import contextlib
import copy
import tempfile
import time
from pathlib import Path
from typing import Any

import onnxruntime
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic
from torch import Tensor, nn

import tilemul.torch as tt
from benchmarks.harness import Call, Rows, best_times, resident_bytes
from benchmarks.models import LLAMA, load
from examples import smaller_model
from tilemul._bench._worker import Worker

NAMES = {LLAMA: "SmolLM2", "openai-community/gpt2": "GPT-2"}


class _Logits(nn.Sequential):
    def forward(self, tokens: Tensor) -> Any:
        return self[0](tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits


def _opened(path: Path) -> Any:
    """A function from tokens to logits."""
    if path.suffix != ".onnx":
        return _Logits(tt.accelerate(transformers.AutoModelForCausalLM.from_pretrained(path)))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    session = onnxruntime.InferenceSession(path, options)
    return lambda tokens: torch.from_numpy(session.run(None, {"x": tokens.numpy()})[0])


@torch.no_grad()
def _megabytes_in_memory(path: Path, kind: type) -> int:
    """`kind` is only there to be imported before the first reading."""
    before, model = resident_bytes("VmRSS"), _opened(path)
    model(torch.zeros(1, 1, dtype=torch.long))
    return round((resident_bytes("VmRSS") - before) / 1e6)


def _save_all(dense: Any, batches: Any, folder: Path) -> dict[str, tuple[Path, float | None]]:
    """Each form's file or folder, and the seconds that converting took."""
    saved: dict[str, tuple[Path, float | None]] = {}
    for weights in None, "int8", "int4":
        model, start = copy.deepcopy(dense), time.perf_counter()
        tt.accelerate(model, weights=weights, calibration=batches if weights == "int4" else None)
        seconds, name = time.perf_counter() - start, weights or "float32"
        model.save_pretrained(folder / name)
        saved[name] = folder / name, seconds if weights else None
    path, axes = folder / "int8.onnx", {"x": {1: "tokens"}}
    options = {"dynamo": False, "input_names": ["x"], "dynamic_axes": axes}
    torch.onnx.export(_Logits(dense).eval(), (batches[0][:1],), path, **options)
    quantize_dynamic(path, path, ["MatMul", "Gemm", "Gather"], per_channel=True, reduce_range=True)
    return saved | {"ONNX Runtime's int8": (path, None)}


@torch.no_grad()
def quantized_models() -> Rows:
    """Each form is saved and loaded. Its memory is what a new process gains by loading it and
    running one token. The forms take turns without a cache of keys, and the best turn counts.
    ONNX Runtime has its dynamic quantization by channel, of the embeddings too."""
    for name, title in NAMES.items():
        torch.manual_seed(0)
        dense, tokenizer = load(name, "float32"), transformers.AutoTokenizer.from_pretrained(name)
        held_out = smaller_model.passages(tokenizer, smaller_model.HELD_OUT, 20)
        batches = smaller_model.passages(tokenizer, smaller_model.CALIBRATION, 64).split(8)
        with tempfile.TemporaryDirectory() as folder:
            saved = _save_all(dense, batches, Path(folder))
            models = [_opened(path) for path, _ in saved.values()]
            token, prompt = (
                best_times(*[_calling(x, tokens) for x in models], seconds=8, pause=0.05)
                for tokens in (held_out[:1, :1], held_out[:1])
            )
            for i, (form, (path, seconds)) in enumerate(saved.items()):
                logits = torch.cat([models[i](row)[0, :-1] for row in held_out.split(1)])
                loss = nn.functional.cross_entropy(logits, held_out[:, 1:].flatten())
                size = sum(x.stat().st_size for x in (path.iterdir() if path.is_dir() else [path]))
                with contextlib.closing(Worker(torch.get_num_threads())) as worker:
                    memory = worker.run(_megabytes_in_memory, path, type(dense))
                yield {
                    "Weights": f"{title}, {form}",
                    "Perplexity": float(loss.exp()),
                    "MB on disk": round(size / 1e6),
                    "MB in memory": memory,
                    "1 token, ms": 1e3 * token[i],
                    "128 tokens, ms": 1e3 * prompt[i],
                    "Seconds to convert": seconds,
                }


def _calling(model: Any, x: Tensor) -> Call:
    return lambda: model(x)


@torch.no_grad()
def quantized_layers(side: int = 4096, count: int = 12) -> Rows:
    """Twelve layers of 4096x4096, which no cache holds. All formats and rows take turns, and the
    best turn counts. Speed-ups are over tilemul's own float32."""
    stacks = []
    for weights in None, "int8", "int4":
        batch = torch.randn(64, side) if weights == "int4" else None
        layer = tt.accelerate(nn.Linear(side, side, bias=False), weights=weights, calibration=batch)
        layers = [copy.deepcopy(layer) for _ in range(count)]
        stacks.append(lambda x, layers=layers: [each(x) for each in layers])
    counts = 1, 2, 3, 4, 5, 6, 8, 12, 64
    calls = [_calling(each, torch.randn(rows, side)) for rows in counts for each in stacks]
    times = [1e3 * t / count for t in best_times(*calls, seconds=40, batch=0)]
    for i, rows in enumerate(counts):
        floats, int8, int4 = times[3 * i : 3 * i + 3]
        row = {"Rows": rows, "float32, ms": floats, "int8, ms": int8, "int4, ms": int4}
        yield row | {"Speed-up of int8": floats / int8, "Speed-up of int4": floats / int4}
