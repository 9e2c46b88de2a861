"""What only some releases of PyTorch have."""

import pytest
import torch

HAS_TORCHSCRIPT = hasattr(torch.jit, "trace")
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="PyTorch has removed it")


def scripted(model):
    """A list of the model as TorchScript, or an empty one."""
    return [torch.jit.script(model)] if HAS_TORCHSCRIPT else []
