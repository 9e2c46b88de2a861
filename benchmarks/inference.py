"""Fused models beside what their owners could pick instead, and beside the speed of memory."""

import copy
import tempfile
from pathlib import Path
from typing import Any

import onnxruntime
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic
from torch import Tensor, nn

import tilemul.torch as tt
from benchmarks.harness import Call, Rows, best_times
from benchmarks.models import ENCODER, LLAMA
from examples import smaller_model

VISION, RESNET = "facebook/dinov2-small", "microsoft/resnet-50"
NEW_TOKENS = 32


class _HiddenStates(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Any:
        return self.model(x, return_dict=False)[0]


def _on_onnx_runtime(model: nn.Module, x: Tensor, is_int8: bool) -> Call:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        torch.onnx.export(_HiddenStates(model).eval(), (x,), path, dynamo=False, input_names=["x"])
        if is_int8:
            settings = {"per_channel": True, "reduce_range": True}
            quantize_dynamic(path, path, op_types_to_quantize=["MatMul"], **settings)
        session = onnxruntime.InferenceSession(path, options)
    return lambda: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


def _beside_onnx_runtime(model: nn.Module, x: Tensor, weights: str | None) -> dict[str, Any]:
    exact = copy.deepcopy(model).double()(x.double() if x.is_floating_point() else x)[0]
    ours = tt.accelerate(copy.deepcopy(model), weights=weights)
    calls = lambda: model(x)[0], _on_onnx_runtime(model, x, bool(weights)), lambda: ours(x)[0]
    times = best_times(*calls, seconds=5, pause=0.05)
    errors = [f"{(call() - exact).norm() / exact.norm():.1e}" for call in calls]
    names = "Eager", "ONNX Runtime", "tilemul"
    row: dict[str, Any] = {f"{name}, ms": 1e3 * t for name, t in zip(names, times, strict=True)}
    row["Speed-up"] = times[1] / times[2]
    return row | {f"Error of {name}": error for name, error in zip(names, errors, strict=True)}


def _images(count: int) -> Tensor:
    noise = torch.randn(count, 3, 14, 14, generator=torch.Generator().manual_seed(0))
    return nn.functional.interpolate(noise, 224, mode="bicubic")


@torch.no_grad()
def onnx_runtime() -> Rows:
    """The three take turns in one process for five seconds, and the best turn counts. The speed-up
    is over ONNX Runtime, whose int8 is its dynamic quantization by channel. Eager PyTorch stays in
    float32. An error is that of the last hidden states, by norm, beside the model in float64."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    text = smaller_model.passages(tokenizer, smaller_model.HELD_OUT, 16)
    for title, name, x in [
        ("MiniLM 1x16", ENCODER, text[:1, :16]),
        ("MiniLM 16x64", ENCODER, text[:, :64].contiguous()),
        ("DINOv2-small 224x224", VISION, _images(1)),
    ]:
        model = transformers.AutoModel.from_pretrained(name, dtype="float32").eval()
        for weights in None, "int8":
            task = {"Model": f"{title}, {weights or 'float32'}"}
            yield task | _beside_onnx_runtime(model, x, weights)


@torch.no_grad()
def resnet() -> Rows:
    """As for the encoders, in float32. The speed-up is over ONNX Runtime."""
    model = transformers.AutoModel.from_pretrained(RESNET, dtype="float32").eval()
    for count in 1, 8:
        yield {"Model": f"ResNet-50 {count}x224x224"} | _beside_onnx_runtime(
            model, _images(count), None
        )


def _generating(model: Any, prompt: Tensor) -> Call:
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    mask = torch.ones_like(prompt)
    return lambda: model.generate(prompt, attention_mask=mask, pad_token_id=0, **lengths)


def generation() -> Rows:
    """Steps a second of SmolLM2-135M's `generate`: 32 greedy ones after a prompt of 8 tokens, the
    best of five turns. "Memory" only sums as many bytes as the weights have, once for each step."""
    eager = transformers.AutoModelForCausalLM.from_pretrained(LLAMA, dtype="float32").eval()
    for kind, batch in ("float32", 1), ("bfloat16", 1), ("int8", 1), ("int8", 4):
        plain = copy.deepcopy(eager).bfloat16() if kind == "bfloat16" else eager
        weights = kind if kind == "int8" else None
        ours = [
            tt.accelerate(copy.deepcopy(plain), weights=weights, fuse=fuse)
            for fuse in (False, True)
        ]
        sizes = {x.data_ptr(): x.nbytes for x in ours[1].state_dict().values()}
        words, prompt = torch.ones(sum(sizes.values()) // 4), torch.randint(20_000, (batch, 8))
        calls = [_generating(model, prompt) for model in (plain, *ours)]
        calls.append(lambda words=words: [words.sum() for _ in range(NEW_TOKENS)])  # type: ignore[misc]
        times = best_times(*calls, batch=0)
        names = "Eager", "`fuse=False`", "tilemul", "Memory"
        row: dict[str, Any] = {"Weights": f"{kind}, batch {batch}"}
        row |= {name: NEW_TOKENS / t for name, t in zip(names, times, strict=True)}
        yield row | {"Speed-up": times[0] / times[2]}
