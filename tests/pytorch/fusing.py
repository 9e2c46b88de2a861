"""A plain module beside its fused twin, for the tests of fused blocks."""

import copy

import torch
from torch import nn
from torch.testing import assert_close

import tilemul.torch as tt
from tilemul.torch._fusion import _blocks

WIDTH = 32


class Block(nn.Module):
    """`more(self, y)` is the test's own code."""

    scale = 0.5

    def __init__(self, more=None):
        super().__init__()
        self.norm, self.up = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 48)
        self.act, self.drop, self.down = nn.GELU(), nn.Dropout(0.5), nn.Linear(48, WIDTH)
        self.more, self.calls, self.seen, self.options = more, 0, [], {"shift": 1.0}
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        y = x + self.down(self.drop(self.act(self.up(self.norm(x))))) * self.scale
        return self.more(self, y) if self.more else y


def twins(plain, **options):
    return plain.eval(), tt.accelerate(copy.deepcopy(plain), **options)


def replay_of(module):
    """That of its latest call."""
    return _blocks.entry_of(module).recent[0]


def is_fused(module):
    entry = _blocks.entry_of(module)
    return bool(entry and entry.recent) and not (entry.is_throttled or entry.recent[0].refusal)


@torch.no_grad()
def assert_alike(pair, *args, **kwargs):
    """Both get the same random numbers, and their own copies of the arguments."""
    results = []
    for module in pair:
        torch.manual_seed(1)
        results.append(module(*copy.deepcopy(args), **copy.deepcopy(kwargs)))
    assert_close(results[1], results[0], rtol=1e-4, atol=2e-5, equal_nan=True)
