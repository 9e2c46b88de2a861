"""The block-sparse layer."""

from __future__ import annotations

import numbers
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from tilemul import layouts
from tilemul._rules._blocks import PairLike
from tilemul._sparse._layout import Layout, check_layout
from tilemul._sparse._matrix import BlockSparse
from tilemul.torch import _sparse
from tilemul.torch._autocast import is_autocasting
from tilemul.torch._dispatch import compute, is_compiling
from tilemul.torch._layers import _initial
from tilemul.torch._layers._moving import as_matrix
from tilemul.torch._layers._stored_blocks import StoredBlocks
from tilemul.torch._ops._block_sparse import Spmm, spmm
from tilemul.torch._ops._blocks import Blocks
from tilemul.torch._ops._index import (
    Snapshot,
    address_of,
    current_snapshot,
    has_data,
    without_overhang,
)
from tilemul.torch._weights._stand_ins import SparseStandIn


class _Direct(NamedTuple):
    """A layer's operators on its present layout. They hold while the index stays at its address."""

    buffer: Tensor | None
    tensor: Tensor  # the same index, as a plain tensor
    snapshot: Snapshot  # its stamp is that address, which its lazy copy keeps from being reused
    ungated: Spmm
    gated: Spmm


class BlockSparseLinear(StoredBlocks):
    """A replacement for `nn.Linear` that stores and multiplies only some blocks of its weight.

    The weight has shape `(out_features, in_features)`, and the block need not divide it. Training
    allocates nothing of the dense weight's size. The `state_dict` includes the layout, so a
    checkpoint loads into any layer with the same numbers of features, whatever its density.

    Args:
        in_features: The size of the input's last axis.
        out_features: The size of the output's last axis.
        bias: Whether the layer has a bias.
        density: The share of the blocks to store. They are drawn at random, following
            `torch.manual_seed`. With neither `density` nor `layout`, every block is stored.
        layout: In place of `density`, a `tilemul.Layout` of shape `(out_features, in_features)`.
        block: The shape of a block, unless `layout` is given. One number means a square.
        gated: Whether each block has a learned factor, which starts at 1.
        device: The device of the parameters.
        dtype: The type of the parameters.

    Attributes:
        values: The stored blocks, as a parameter of shape `(nblocks, block rows, block columns)`.
        bias: A parameter of shape `(out_features,)`, or None.
        gate: If `gated`, a parameter of shape `(nblocks,)`, or else None. A zero skips its block,
            and still gets a gradient.
        gain: After `weight_norm()`, a parameter of shape `(out_features,)`, or else None.

    Examples:
        >>> layer = tt.BlockSparseLinear(64, 32, density=0.25, block=16)
        >>> tuple(layer(torch.ones(5, 64)).shape)
        (5, 32)
        >>> tuple(layer.weight.shape), tuple(layer.values.shape), layer.layout.density
        ((32, 64), (2, 16, 16), 0.25)
        >>> layer.layout = tm.layouts.block_diagonal((32, 64), 2, block=16)
        >>> tuple(layer.values.shape)
        (4, 16, 16)
    """

    __module__ = "tilemul.torch"  # what pickles name

    _direct: _Direct | None
    _was_conv1d = False  # if so, `densify` makes it one again
    bias: nn.Parameter | None
    gain: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        density: float | None = None,
        layout: Layout | None = None,
        block: PairLike = 32,
        gated: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        is_flag = isinstance(bias, (numbers.Integral, np.bool_)) and bias in (0, 1)
        if bias is not None and not is_flag:
            raise TypeError(
                f"the third argument is bias, which is True or False, not {bias!r}: "
                "density, block and layout go by keyword"
            )
        shape = (out_features, in_features)
        if layout is None:
            layout = _random_layout(shape, 1 if density is None else density, block)
        elif density is not None:
            raise ValueError("give either density or layout, not both")
        check_layout(layout)
        if layout.shape != shape:
            raise ValueError(
                f"the layout has shape {layout.shape} but (out_features, in_features) is {shape}"
            )
        self.out_features, self.in_features = layout.shape
        self.values = nn.Parameter(torch.empty(layout._values_shape, device=device, dtype=dtype))
        values = self.values.detach()
        self.bias = nn.Parameter(values.new_empty(out_features)) if bias else None
        self.gate = nn.Parameter(values.real.new_empty(layout.nblocks)) if gated else None
        self.gain = None
        self.register_buffer("index", None)
        self.register_buffer("geometry", None)
        self._probe = None  # set by Rewiring; see `Spmm`
        self._set_layout(layout)
        self.reset_parameters()

    @classmethod
    def from_linear(
        cls, linear: nn.Linear, density: float = 1.0, block: PairLike = 32, *, gated: bool = False
    ) -> BlockSparseLinear:
        """Make a block-sparse copy of a dense layer, with its blocks of largest Frobenius norm.

        Args:
            linear: The dense layer, which is left unchanged. The copy has its bias, type and
                device.
            density: The share of the blocks to keep.
            block: The shape of a block. One number means a square.
            gated: Whether each block has a learned factor, which starts at 1.

        Returns:
            The new layer.

        Examples:
            >>> layer = tt.BlockSparseLinear.from_linear(torch.nn.Linear(64, 32), 0.5, block=16)
            >>> layer.layout.nblocks
            4
        """
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"linear must be an nn.Linear, not {type(linear).__name__}")
        return cls._in_place_of(linear, strongest_blocks(linear.weight, density, block), gated)

    @classmethod
    def _in_place_of(cls, dense: Any, kept: BlockSparse, gated: bool) -> BlockSparseLinear:
        """With the bias, type, device and modes of an `nn.Linear` or a `Conv1D`."""
        weight, bias = dense.weight, dense.bias
        # Made on the meta device, it draws no random numbers only to overwrite them.
        options: dict[str, Any] = {"gated": gated, "device": "meta", "dtype": weight.dtype}
        layer = cls(*kept.shape[::-1], bias is not None, layout=kept.layout, **options)
        layer.to_empty(device=weight.device).train(dense.training)
        layer.values.requires_grad_(weight.requires_grad)
        layer._was_conv1d = not isinstance(dense, nn.Linear)
        with torch.no_grad():
            layer.values.copy_(torch.from_numpy(kept.values))
            if layer.gate is not None:
                layer.gate.fill_(1)
            if layer.bias is not None:
                layer.bias.requires_grad_(bias.requires_grad).copy_(bias)
        return layer

    @property
    def weight(self) -> SparseStandIn:
        """A stand-in for the weight, for parent modules that read their children's.

        It has a `shape`, a `dtype` and a `device`, and `F.linear` accepts it. Other uses raise
        an error: take `values` or `to_dense()` instead.
        """
        return SparseStandIn(self)

    def forward(self, input: Tensor) -> Tensor:
        """Multiply by the weight and add the bias. Calling the layer runs this.

        Args:
            input: A tensor of shape `(..., in_features)`.

        Returns:
            A tensor of shape `(..., out_features)`.

        Examples:
            >>> layer = tt.BlockSparseLinear(64, 32, density=0.5, block=16)
            >>> tuple(layer(torch.ones(2, 5, 64)).shape)
            (2, 5, 32)
        """
        # `self.bias` would take as long as a small product.
        named = self._parameters
        bias = named["bias"] if "bias" in named else self.bias  # noqa: SIM401
        gate: Any = named["gate"] if "gate" in named else self.gate  # noqa: SIM401
        if is_compiling() or is_autocasting() or self._direct is None or "values" not in named:
            return self._linear(input, bias)
        buffer, index, snapshot, ungated, gated = self._direct
        is_current = buffer is self._buffers["index"] and snapshot.stamp == address_of(index)
        if not is_current or self.gain is not None or self._probe is not None:
            return self._linear(input, bias)
        values = named["values"]
        if gate is None:
            return compute(ungated, (values, input) if bias is None else (values, input, bias))
        gate = gate.float() if gate.dtype.itemsize < 4 else gate
        tensors = (values, input, gate) if bias is None else (values, input, gate, bias)
        return compute(gated, tensors)

    def _linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        blocks, gain = self._stored_blocks(), self.gain
        y = _sparse.multiply(
            blocks, -1, True, x, self.values, self.gate, bias if gain is None else None, self._probe
        )
        if gain is None:
            return y
        y = y * (gain / self._output_norms()).to(y.dtype)
        return y if bias is None else (y + bias).to(y.dtype)

    def _stored_blocks(self) -> Blocks:
        """They have a layout, and so a shortcut, once an earlier call has read the index."""
        index, direct = self._index, None if is_compiling() else self._direct
        if direct and direct.tensor is index and direct.snapshot.stamp == address_of(index):
            return direct.ungated.blocks
        if self._gpu_tables is not None:
            return Blocks(None, index, self._shape, self._gpu_tables)
        snapshot = None if is_compiling() else current_snapshot(index)
        if snapshot is None or snapshot.layout.shape != self._shape:
            return Blocks(None, index, self._shape, None)
        blocks = Blocks(snapshot.layout, index, self._shape, None)
        operators = spmm(blocks, -1, True, False), spmm(blocks, -1, True, True)
        self._direct = _Direct(self.index, index, snapshot, *operators)
        return blocks

    def to_dense(self) -> Tensor:
        """Build the dense weight, with gates and weight normalisation applied.

        Returns:
            A differentiable tensor of shape `(out_features, in_features)`, with zeros in place of
            the absent blocks.

        Examples:
            >>> layer, x = tt.BlockSparseLinear(64, 32, density=0.5, block=16), torch.ones(64)
            >>> torch.allclose(layer(x), layer.to_dense() @ x + layer.bias, atol=1e-5)
            True
        """
        weight = as_matrix(self._blocks(), self._index, self._shape)
        if self.gain is not None:
            weight = weight * (self.gain / self._output_norms()).to(weight.dtype)[:, None]
        return weight.contiguous()

    @torch.no_grad()
    def reset_parameters(self, init: str = "uniform") -> None:
        """Initialise the parameters again, and keep the layout. Gates become 1.

        Args:
            init: `"uniform"` draws weights and biases as `nn.Linear` does, but by the number of
                inputs that each output really has. `"identity"` puts ones where stored blocks meet
                the diagonal. `"orthogonal"` initialises the block rows that read the same inputs
                as one orthogonal matrix, so a square layer that is dense or block-diagonal becomes
                orthogonal. The last two set the bias to zero.

        Examples:
            >>> layer = tt.BlockSparseLinear(4, 4, block=2)
            >>> layer.reset_parameters("identity")
            >>> layer(torch.tensor([1.0, 2.0, 3.0, 4.0])).tolist()
            [1.0, 2.0, 3.0, 4.0]
        """
        if init not in _initial.SCHEMES:
            raise ValueError(f"init must be one of {', '.join(_initial.SCHEMES)}, not {init!r}")
        if not has_data(self.values):
            return
        _initial.SCHEMES[init](self.layout, self.values, self.bias)
        self.values.copy_(without_overhang(self.values, self._index, self._shape))
        if self.gate is not None:
            self.gate.fill_(1)
        if self.gain is not None:
            self.gain.copy_(self._output_norms())

    def weight_norm(self) -> BlockSparseLinear:
        """Turn on weight normalisation: each output's weights get a learned L2 norm.

        The norms are a new parameter, `gain`, so call this before making the optimizer. They start
        at their present values, so the layer computes the same as before.

        Returns:
            The layer itself.

        Examples:
            >>> layer = tt.BlockSparseLinear(64, 32, block=16).weight_norm()
            >>> torch.allclose(layer.to_dense().norm(dim=1), layer.gain)
            True
        """
        if self.gain is None:
            self.gain = nn.Parameter(self._output_norms().detach().to(self.values.real.dtype))
        return self

    def extra_repr(self) -> str:
        """Describe the layer's sizes, block and density, for PyTorch to print.

        Examples:
            >>> tt.BlockSparseLinear(64, 32, density=0.5, block=16).extra_repr()
            'in_features=64, out_features=32, bias=True, block=(16, 16), density=0.5'
        """
        layout = self.layout
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, block={layout.block}, density={layout.density:.3g}"
            + (", gated=True" if self.gate is not None else "")
        )

    def _blocks(self) -> Tensor:
        blocks = without_overhang(self.values, self._index, self._shape)
        return blocks if self.gate is None else blocks * self.gate[:, None, None]

    def _output_norms(self) -> Tensor:
        """The norm of each output's weights; 1 where they are all zero."""
        blocks, rows = self._blocks(), self._index[0]
        sizes = blocks.to(torch.promote_types(blocks.dtype, torch.float32)).abs()
        zeros = sizes.new_zeros(-(-self.out_features // sizes.shape[1]), sizes.shape[1])
        # In units of each output's largest weight, so that no square overflows or vanishes.
        largest = sizes.detach().amax(2)
        units = zeros.scatter_reduce(0, rows[:, None].expand_as(largest), largest, "amax")
        units = torch.where(units == 0, 1, units)
        totals = zeros.index_add(0, rows, (sizes / units[rows, :, None]).square().sum(2))
        return (units * torch.where(totals == 0, 1, totals).sqrt()).flatten()[: self.out_features]


def as_array(weight: Tensor) -> Any:
    if not has_data(weight):
        raise ValueError("the weight is a meta or fake tensor, so it has no strongest blocks")
    exact = weight.detach().to("cpu", torch.promote_types(weight.dtype, torch.float32), copy=True)
    return exact.resolve_conj().numpy()


def strongest_blocks(weight: Tensor, density: float, block: PairLike) -> BlockSparse:
    return BlockSparse.from_dense(as_array(weight), block, density=density)


def _random_layout(shape: tuple[int, int], density: float, block: PairLike) -> Layout:
    with _disable_current_modes():  # a fake seed has no value
        seed = int(torch.randint(2**62, (), device="cpu"))
    return layouts.random(shape, density, block=block, seed=seed)
