"""What the operators ask of a back end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from tilemul._einsum import _path
from tilemul._einsum._slicing import Slices
from tilemul._native import BlockIndex, fast_constructor
from tilemul._ops._calls import Runner, Spec
from tilemul._rules import _subscripts
from tilemul._rules._blocks import Pair
from tilemul._rules._geometry import Shape
from tilemul._rules._options import axes_in
from tilemul._sparse._layout import Layout

Out = Tensor | None


@fast_constructor
class Contraction(NamedTuple):
    """The options of an einsum."""

    subscripts: _subscripts.Subscripts
    conj: tuple[bool, ...] | None = None
    dtype: Any = None
    casting: str = "unsafe"
    order: str | None = "C"
    strategy: _path.Strategy | None = None  # None is the default
    candidate: int | None = None

    def equation(self, operands: Sequence[Tensor]) -> _subscripts.Equation:
        return _subscripts.parse(self.subscripts, tuple([operand.ndim for operand in operands]))

    def shape(self, operands: Sequence[Tensor]) -> list[int]:
        """Of the result. Sizes may be symbolic."""
        equation = self.equation(operands)
        sizes = _subscripts.label_sizes(equation, [operand.shape for operand in operands])
        return [sizes[label] for label in equation.output]

    def new_result(self, operands: Sequence[Tensor], device: str | None = None) -> Tensor:
        shape = self.shape(operands)
        axes = list(axes_in(self.order or "C", len(shape)))
        return torch.empty_permuted(
            shape, axes, dtype=self.dtype, device=device or operands[0].device
        )


class Sizes(NamedTuple):
    """The shapes of a block-sparse matrix, which do not depend on where its blocks lie."""

    values: Shape
    matrix: Shape

    @classmethod
    def of(cls, layout: Layout) -> Sizes:
        return cls(layout._values_shape, layout.shape)


class Sparsity(NamedTuple):
    sizes: Sizes
    block_index: BlockIndex | None  # None on a GPU, where the last tensor holds lookup tables


class SpmmOptions(NamedTuple):
    sparsity: Sparsity
    axis: int  # not negative
    transpose: bool
    is_gated: bool


class Quantized(Spec, Protocol):
    """The options of a product with quantized weights, and the spec that runs one."""

    @property
    def format(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def activation(self) -> str | None: ...
    @property
    def input_bits(self) -> int: ...
    @property
    def is_transposed(self) -> bool: ...
    @property
    def keeps_input(self) -> bool: ...


@fast_constructor
class AttentionOptions(NamedTuple):
    """The operands that go with them are q, k, v, any key mask, and any block mask."""

    causal: bool
    window: int | None
    scale: float | None
    layouts: tuple[BlockIndex, ...]  # as the CPU takes them
    block: Pair | None  # a GPU takes them as a block mask: a bool for each block of this size

    def masks(self, operands: Sequence[Tensor]) -> tuple[Tensor | None, Tensor | None]:
        """The key mask and the block mask."""
        has_blocks = self.block is not None
        key_mask = operands[3] if len(operands) > 3 + has_blocks else None
        return key_mask, operands[-1] if has_blocks else None


class Tuning(NamedTuple):
    budget: float  # in seconds
    progress: bool


class EinsumReport(Protocol):
    """Its `str` says how an einsum runs."""

    @property
    def candidates(self) -> Sequence[Any]: ...


class Backend(Protocol):
    """A module whose functions plan one product for the shapes, strides and types of its tensors.

    The operator has checked those. What a function returns, the call cache keeps, and runs on any
    `out` and tensors like them. Where there is a `shape`, it is the result's.
    """

    def einsum(self, out: Out, *operands: Tensor, contraction: Contraction) -> Runner | Slices:
        """Slices, if the intermediates would exceed the memory limit."""

    def report_einsum(
        self, out: Out, *operands: Tensor, contraction: Contraction, tuning: Tuning | None
    ) -> EinsumReport:
        """With `tuning`, it first times the candidates and stores the best."""

    def matmul(self, out: Out, *operands: Tensor, contraction: Contraction) -> Runner: ...

    def linear(
        self, out: None, *tensors: Tensor, activation: str | None, keeps_input: bool
    ) -> Runner:
        """Of x, the weight and any bias. If it `keeps_input`, one more tensor follows, to which the
        activation's input is written."""

    def quantized_linear(
        self, out: None, *tensors: Tensor, spec: Quantized, shape: Shape
    ) -> Runner:
        """As `linear`, with values and scales for the weight. No tensor is empty."""

    def grouped(self, out: None, a: Tensor, b: Tensor, offsets: Tensor) -> Runner: ...

    def attention(
        self, out: None, *operands: Tensor, options: AttentionOptions, keeps_statistics: bool
    ) -> Runner: ...

    def attention_gradients(self, out: None, *tensors: Tensor, options: AttentionOptions) -> Runner:
        """Of the result's gradient, the statistics, the deltas and the operands."""

    def spmm(self, out: None, *tensors: Tensor, options: SpmmOptions) -> Runner:
        """Of the values, x, any gate and any bias."""

    def sddmm(self, out: Out, *tensors: Tensor, sparsity: Sparsity, dtype: torch.dtype) -> Runner:
        """Of each a with its b, and then any gate."""

    def block_norms(self, x: Tensor, block: int, norm: str) -> Runner:
        """Of each block of rows of a matrix, for each column."""


class GpuBackend(Backend, Protocol):
    """Its block-sparse kernels read lookup tables, which are one tensor on the device."""

    def new_tables(self, layout: Layout, device: torch.device, is_constant: bool) -> Tensor:
        """Unless they are constant, they have room for every layout of the same sizes."""

    def refill_tables(self, tables: Tensor, layout: Layout) -> bool:
        """Whether they have room for the layout. Only then are they written."""
