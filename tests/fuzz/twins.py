"""A plain model and its accelerated twin go through the same random sequence of what users do."""

import copy
import importlib.util
import io
import warnings

WORDS = 40
HAS_TRANSFORMERS = all(map(importlib.util.find_spec, ("transformers", "peft")))


def _stack(draw):
    from torch import nn

    # Around the sizes from which int8 layers round their inputs to bytes.
    a, b = (draw.choice([1, 7, 32, 127, 128, 160]) for _ in range(2))
    first, head = nn.Embedding(WORDS, a), nn.Linear(a, WORDS, draw.chance(0.5))
    if draw.chance(0.4):
        head.weight = first.weight
    return nn.Sequential(first, nn.Linear(a, b), nn.Tanh(), nn.Linear(b, a, draw.chance(0.5)), head)


def _transformer(draw):
    import transformers

    name, more = draw.choice(
        [
            ("LlamaForCausalLM", {"num_key_value_heads": draw.choice([1, 2, 4])}),
            ("MistralForCausalLM", {"num_key_value_heads": 2, "sliding_window": 6}),
            ("GPT2LMHeadModel", {"attn_pdrop": 0}),
            ("BertForMaskedLM", {}),
        ]
    )
    draw.note(model=name, **more)
    sizes = {"hidden_size": draw.choice([32, 128]), "intermediate_size": 48, "vocab_size": WORDS}
    sizes |= {
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    kind = getattr(transformers, name)
    return kind(kind.config_class(initializer_range=sizes["hidden_size"] ** -0.5, **sizes, **more))


def _scale_output(module, inputs, output):
    return output * 0.5


def _shift_input(module, inputs):
    return inputs[0] + 0.25, *inputs[1:]


def _hide_by_index(module, arguments, named):
    if (mask := named.get("attention_mask")) is not None:
        mask[0, ..., 3:, 1:2] = False


def _hide_through_numpy(module, arguments, named):
    if (mask := named.get("attention_mask")) is not None:
        mask.numpy()[..., 2:, 1:2] = False


def _show_through_data(module, arguments, named):
    if (mask := named.get("attention_mask")) is not None:
        mask.data[0, ..., :4, :4] = True


class Twins:
    """Each step draws what it does, and then does that to both."""

    def __init__(self, draw, model, weights):
        import tilemul.torch as tt

        self.draw, self.is_int8 = draw, weights is not None
        self.is_transformer, self.has_adapter = hasattr(model, "config"), False
        ours = tt.accelerate(copy.deepcopy(model.eval()), weights=weights)
        self.models = [tt.densify(copy.deepcopy(ours)) if weights else model, ours]
        self.autocasts, self.taken = False, []
        self._freeze_like_int8()

    def _layers(self):
        """One dense layer, in each of the two."""
        layers = self.models[0].named_modules()
        kinds = "Linear", "Conv1D"
        names = [name for name, x in layers if type(x).__name__ in kinds and not [*x.children()]]
        name = self.draw.choice(names)
        return [model.get_submodule(name) for model in self.models]

    def _assert_close(self, expected, found, slack=1, least=0):
        import torch

        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert found.requires_grad == expected.requires_grad
        dtype = torch.bfloat16 if self.autocasts else next(self.models[0].parameters()).dtype
        allowed = max(12 * torch.finfo(dtype).eps, 2e-5) + 0.04 * self.is_int8
        error = (found.double() - expected.double()).norm()
        # A hidden layer of one unit can cancel, which leaves all outputs tiny beside their terms.
        size = max(expected.double().norm(), least * expected.numel() ** 0.5)
        assert error <= slack * allowed * size, error / size

    def _outputs(self):
        import torch

        # Around the sizes from which attention runs on tilemul, in inference and in training.
        batch, length = self.draw.choice(
            [(1, 1), (1, 4), (1, 5), (3, 7), (2, 16), (3, 60), (2, 170)]
        )
        tokens, named = torch.randint(WORDS, (batch, length)), {}
        if self.is_transformer and self.draw.chance(0.6):
            mask = torch.arange(length) < torch.randint(1, length + 1, (batch, 1))
            named["attention_mask"] = mask.flip(1) if self.draw.chance(0.3) else mask
        outputs = [model(tokens, **copy.deepcopy(named)) for model in self.models]
        return [getattr(output, "logits", output) for output in outputs]

    def call(self):
        import torch

        with self.draw.choice([torch.no_grad, torch.inference_mode, torch.enable_grad])():
            self._assert_close(*self._outputs(), least=0.05)

    def differentiate(self):
        import torch

        outputs = self._outputs()
        trained = [name for name, x in self.models[1].named_parameters() if x.requires_grad]
        if not (trained and outputs[1].requires_grad):
            return
        upstream, gradients = torch.randn_like(outputs[0]), []
        for model, output in zip(self.models, outputs, strict=True):
            leaves = [model.get_parameter(name) for name in trained]
            found = torch.autograd.grad(output, leaves, upstream, materialize_grads=True)
            gradients.append(
                torch.cat([gradient.flatten().double() for gradient in found]).detach()
            )
        self._assert_close(*gradients, slack=3)

    def write(self):
        import torch

        way, name = self.draw.choice(range(4)), self.draw.choice(["weight", "bias"])
        for layer in self._layers():
            old = getattr(layer, name)
            if old is None or (name == "weight" and self.is_int8):
                return
            # Under autocast, PyTorch misses these two in a weight that trains, and we do not.
            if way < 2 and not (self.autocasts and old.requires_grad):
                with torch.no_grad():
                    old.neg_() if way else setattr(old, "data", -old.detach())
            elif way < 3:
                old.data.neg_()
            else:
                setattr(layer, name, torch.nn.Parameter(-old.detach(), old.requires_grad))

    def hook(self):
        is_first = self.draw.chance(0.5)
        for layer in self._layers():
            if is_first:
                layer.register_forward_pre_hook(_shift_input)
            else:
                layer.register_forward_hook(_scale_output)

    def edit_masks(self):
        hook = self.draw.choice([_hide_by_index, _hide_through_numpy, _show_through_data])
        place = self.draw.choice([0, -1])
        for model in self.models if self.is_transformer else ():
            attending = [module for module in model.modules() if hasattr(module, "is_causal")]
            attending[place].register_forward_pre_hook(hook, with_kwargs=True)

    def freeze(self):
        trains = self.draw.chance(0.4)
        for model in self.models:
            model.requires_grad_(trains)
        self._freeze_like_int8()

    def _freeze_like_int8(self):
        theirs = dict(self.models[1].named_parameters(remove_duplicate=False))
        for name, parameter in self.models[0].named_parameters():
            parameter.requires_grad_(parameter.requires_grad and name in theirs)

    def cast(self):
        import torch

        dtype = self.draw.choice([torch.float32, torch.float64, torch.bfloat16, torch.float16])
        if not self.autocasts:
            for model in self.models:
                model.to(dtype)

    def adapt(self):
        """Adds LoRA, or merges it."""
        import peft
        import torch

        if self.is_int8 and self.has_adapter:
            return
        seed = self.draw.getrandbits(30)
        for place, model in enumerate(self.models):
            torch.manual_seed(seed)
            if self.has_adapter:
                self.models[place] = model.merge_and_unload()
                continue
            targets = None if self.is_transformer else ["1", "3"]
            config = peft.LoraConfig(
                r=2, lora_alpha=2, target_modules=targets, init_lora_weights=False
            )
            self.models[place] = peft.get_peft_model(model, config).eval()
        self.has_adapter = not self.has_adapter

    def duplicate(self):
        way = self.draw.choice([copy.deepcopy, _saved_and_loaded, _reloaded])
        self.models = [way(model) for model in self.models]

    def accelerate_again(self):
        import tilemul.torch as tt

        if self.draw.chance(0.5) and not self.is_int8:
            tt.densify(self.models[1])
        tt.accelerate(self.models[1])

    def under_autocast(self):
        import torch

        if self.autocasts or next(self.models[0].parameters()).dtype is torch.float16:
            return
        self.autocasts = True
        with torch.autocast("cpu"):
            for step in self.call, *(self.draw.choice(self.steps()) for _ in range(2)), self.call:
                self.take(step)
        self.autocasts = False

    def steps(self):
        changes = [self.write, self.write, self.hook, self.edit_masks, self.freeze, self.cast]
        changes += [self.duplicate, self.accelerate_again, self.under_autocast]
        return [*changes, *[self.adapt] * HAS_TRANSFORMERS, self.call, self.differentiate]

    def take(self, step):
        self.taken.append(step.__name__)
        step()


def _saved_and_loaded(model):
    import torch

    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def _reloaded(model):
    """Its state goes through a file, into a copy that has lost its own."""
    state, other = _saved_and_loaded(model.state_dict()), copy.deepcopy(model)
    for tensor in other.state_dict().values():
        tensor.zero_()
    other.load_state_dict(state)
    return other


def _same_steps(draw, make):
    import torch

    torch.manual_seed(draw.getrandbits(60))
    weights = draw.choice([None, None, "int8"])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        twins = Twins(draw, make(draw), weights)
        try:
            for _ in range(draw.choice([2, 4, 8])):
                twins.take(draw.choice(twins.steps()))
            twins.take(twins.call)
        finally:
            draw.note(weights=weights, steps=twins.taken)


def layers(draw):
    _same_steps(draw, _stack)


def transformer(draw):
    _same_steps(draw, _transformer)
