"""Tiny random models of transformers' architectures, and inputs for them.

Sizes are shrunk by the names of their options, so some architectures come out unusable.
"""

import contextlib
import functools
import importlib
import inspect
import pkgutil
import re
from typing import NamedTuple

import torch
import transformers

BATCH, LENGTH, WORDS, MOST_PARAMETERS = 2, 9, 128, 16_000_000
DEPTHS = r"(num|n)_(?!feat)\w*(layers?|blocks)|\w*coder_layers|depth"
DERIVED = "out_features", "out_indices", "stage_names", "per_layer_config"
SMALL = {
    DEPTHS: 2,
    r"\w*(key_value|kv)_heads?": 2,
    r"(\w*_)?heads?": 4,
    r"\w*(head_dim|head_size|d_kv|d_head|kv_channels)": 16,
    r"\w*(intermediate|ffn|d_ff|inner|mlp_dim|feedforward)\w*": 48,
    r"\w*(hidden_size|hidden_dim|embed_dim|embedding_size|d_model|n_embd|emb_dim|proj_dim)": 64,
    r"dim|\w*lora_rank|projection_dim": 64,
    r"\w*vocab_size\w*": WORDS,
    r"\w*experts_per_tok\w*|\w*top_?k": 2,
    r"\w*experts": 4,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"sliding_window": 5,
    r"max_position_embeddings": 512,
}


def packages():
    return sorted(each.name for each in pkgutil.iter_modules(transformers.models.__path__))


def classes_of(package):
    """One for each configuration: its plainest model."""
    try:
        module = importlib.import_module(f"transformers.models.{package}.modeling_{package}")
    except ImportError:
        return []
    models = [
        kind
        for kind in vars(module).values()
        if inspect.isclass(kind)
        and kind.__module__ == module.__name__
        and issubclass(kind, transformers.PreTrainedModel)
        and kind.forward is not torch.nn.Module.forward
        and kind.config_class
    ]
    models.sort(key=lambda kind: (not kind.__name__.endswith("Model"), len(kind.__name__)))
    return list({kind.config_class: kind for kind in models[::-1]}.values())


def _shrunk(options, is_shallow):
    layers = options.get("num_hidden_layers") if is_shallow else None
    result = {}
    for name, value in options.items():
        if is_shallow and name in DERIVED:
            continue
        if isinstance(value, dict):
            value = _shrunk(value, is_shallow)
        elif name == "mrope_section":
            value = [3, 3, 2]
        elif name == "head_dim" and value is None:
            value = 16
        elif isinstance(value, list) and len(value) == layers:
            value = [value[0], value[-1]][:layers]
        elif type(value) is int and re.search(r"token_(id|index)$", str(name)) and value >= WORDS:
            value = WORDS - 1 - value % 20
        elif type(value) is int and (is_shallow or not re.fullmatch(DEPTHS, str(name))):
            sizes = (size for pattern, size in SMALL.items() if re.fullmatch(pattern, str(name)))
            value = min(value, next(sizes, value))
        result[name] = value
    if options.get("num_key_value_heads", 0) == options.get("num_attention_heads"):
        result["num_key_value_heads"] = result["num_attention_heads"]
    if type(options.get("image_size")) is type(options.get("patch_size")) is int:
        result["image_size"] = min(options["image_size"], 4 * options["patch_size"])
    return result


def build(kind, is_shallow, attention=None):
    """With weights large enough that a wrong mask shows."""
    options = _shrunk(kind.config_class().to_dict(), is_shallow)

    def new():
        return kind(kind.config_class.from_dict(dict(options), attn_implementation=attention))

    with torch.device("meta"):
        if new().num_parameters() > MOST_PARAMETERS:
            raise MemoryError("it is not tiny")
    torch.manual_seed(0)
    model = new().eval()
    for parameter in model.parameters():
        if parameter.ndim == 2 and parameter.is_floating_point():
            parameter.data.normal_(std=parameter.shape[1] ** -0.5)
    return model


def candidate_inputs(model):
    """The fullest first. The second sequence is padded."""
    torch.manual_seed(1)
    config, takes = model.config, inspect.signature(model.forward).parameters
    ids = torch.randint(3, 100, (BATCH, LENGTH))
    padding = (torch.arange(LENGTH) < torch.tensor([[LENGTH], [LENGTH - 3]])).long()
    vision = getattr(config, "vision_config", None) or config
    audio = getattr(config, "audio_config", None) or config
    side = getattr(vision, "image_size", None) or 64
    sides = (side, side) if isinstance(side, int) else side[-2:]
    bins = getattr(audio, "num_mel_bins", 80)
    frames = 2 * getattr(audio, "max_source_positions", 16)
    text = {"input_ids": ids, "attention_mask": padding}
    image = {"pixel_values": torch.randn(BATCH, getattr(vision, "num_channels", 3), *sides)}
    states = torch.randn(BATCH, LENGTH, 64)
    for inputs in (
        text | image,
        text,
        image,
        {"input_values": torch.randn(BATCH, 3000)},
        {"input_features": torch.randn(BATCH, bins, frames)},
        {"input_features": torch.randn(BATCH, 32, bins)},
        {"inputs_embeds": states, "attention_mask": padding},
        {"hidden_states": states},
    ):
        if "decoder_input_ids" in takes:
            inputs = inputs | {"decoder_input_ids": ids[:, :5]}
        if set(inputs) <= set(takes):
            yield inputs


@torch.no_grad()
def run(model, inputs):
    """Its first real output."""
    torch.manual_seed(2)
    result = model(**inputs)
    leaves = torch.utils._pytree.tree_leaves(result)
    return next(x for x in leaves if torch.is_tensor(x) and x.is_floating_point() and x.numel() > 1)


class Case(NamedTuple):
    model: torch.nn.Module
    inputs: dict
    output: torch.Tensor
    build: functools.partial  # the same model with another attention


def case_of(kind):
    """None if the plain model fails on all that we can make. Some need all of their layers."""
    for is_shallow in True, False:
        with contextlib.suppress(Exception):
            model = build(kind, is_shallow)
            for inputs in candidate_inputs(model):
                with contextlib.suppress(Exception):
                    output = run(model, inputs)
                    if (
                        output.isfinite().all()
                        and output.any()
                        and output.equal(run(model, inputs))
                    ):
                        return Case(
                            model, inputs, output, functools.partial(build, kind, is_shallow)
                        )
    return None
