"""What only some releases of PyTorch have."""

import pytest
import torch

HAS_TORCHSCRIPT = hasattr(torch.jit, "trace")
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="PyTorch has removed it")


def scripted(model):
    """A list of the model as TorchScript, or an empty one."""
    return [torch.jit.script(model)] if HAS_TORCHSCRIPT else []


def _keeps_casts_of_inference_mode():
    weight = torch.ones(1, 1, requires_grad=True)
    with torch.inference_mode(), torch.autocast("cpu"):
        weight @ weight
        weight.data += 1
        return (weight @ weight).item() == 1


# Autocast then misses later writes, and may fail in the next call that needs a gradient.
KEEPS_CASTS_OF_INFERENCE_MODE = _keeps_casts_of_inference_mode()
