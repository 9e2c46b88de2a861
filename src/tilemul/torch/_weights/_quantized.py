"""A quantized weight: a frozen parameter that reads as floating-point numbers."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from tilemul.torch._autocast import autocast, is_autocasting
from tilemul.torch._dense import linear
from tilemul.torch._dispatch import compute, is_compiling
from tilemul.torch._library import is_exporting_to_onnx, swap_contents
from tilemul.torch._ops import _packing
from tilemul.torch._ops._activations import ACTIVATIONS
from tilemul.torch._ops._quantized import QuantizedLinear
from tilemul.torch._ops._quantized_grouped import QuantizedGrouped
from tilemul.torch._weights._on_floats import READS_MEMORY, ReadsAsFloats, on_floats, read_memory
from tilemul.torch._weights._stand_ins import StandIn, by_name

FORMATS: dict[str, type[QuantizedWeight]] = {}
STATE_FORMAT = 1
# Saving such a module would read the weight's own memory, of which there is none.
NOT_FOR_TORCHSCRIPT = (
    "TorchScript cannot hold a quantized weight: use torch.export, or tilemul.torch.densify(model)"
)

_aten = torch.ops.aten
_FLOAT64 = torch.float64


class Role(NamedTuple):
    """What a weight is to its layer, whatever its values."""

    shape: tuple[int, ...]  # (outputs, inputs), after the number of experts in a stack
    is_transposed: bool  # whether it reads as (inputs, outputs)
    input_bits: int  # to which a product may round its inputs
    was_trainable: bool


class QuantizedWeight(StandIn, ReadsAsFloats):
    """Integer values, and a scale for each quantization block. A subclass is one format.

    Linear products and embeddings read the integers, and any other operator dequantizes them.
    A write is quantized again. To ask for a gradient makes it a plain parameter.
    """

    format: ClassVar[str]  # as `accelerate` and the operator take it

    stored_values: Tensor  # packed, unless a GPU's kernel reads them
    stored_scales: Tensor
    role: Role
    product: QuantizedLinear
    _original: Callable[[], QuantizedWeight | None] | None = None  # of which this is an alias
    # By these, the later ones of tied modules know that a state has the weight already: a key and
    # a tensor of each living state, and the list of errors of the latest `load_state_dict`.
    saved_as: tuple[tuple[str, Callable[[], Tensor | None]], ...] = ()
    loaded_with: list[str] | None = None

    def __init_subclass__(cls) -> None:
        FORMATS[cls.format] = cls

    @staticmethod
    def __new__(cls: Any, data: Tensor, requires_grad: bool = False) -> Any:
        """As `nn.Parameter`, which is how accelerate calls a parameter's class."""
        return nn.Parameter(data, requires_grad)

    @classmethod
    def _wrap(
        cls, values: Tensor, scales: Tensor, role: Role, dtype: torch.dtype
    ) -> QuantizedWeight:
        *stack, outputs, inputs = role.shape
        shape = (*stack, inputs, outputs) if role.is_transposed else role.shape
        with torch.inference_mode(False):  # or it could have no views
            self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=values.device)
        self.stored_values, self.stored_scales, self.role = values, scales, role
        self.product = QuantizedLinear(cls.format, (outputs, inputs), None, role.input_bits)
        return self

    @classmethod
    def of(cls, values: Tensor, scales: Tensor, role: Role, dtype: torch.dtype) -> QuantizedWeight:
        """A parameter, from values and scales in either order."""
        with torch.inference_mode(False):  # a backward pass may have to keep the new tensors
            if values.is_cuda and cls.format == "int8":
                values, scales = _packing.unpack(cls.format, values, scales, role.shape)
            elif not _packing.is_packed(values):
                values, scales = _packing.pack(cls.format, values, scales)
            values, scales = (x.clone() if x.is_inference() else x for x in (values, scales))
        weight = cls._wrap(values, scales, role, dtype)
        weight._is_param = True
        return weight

    @staticmethod
    def saved_values(values: Tensor) -> Tensor:
        """As a state holds them."""
        return values

    @staticmethod
    def loaded_values(saved: Tensor, inputs: int) -> Tensor:
        return saved

    @classmethod
    def rewritten(cls, old: QuantizedWeight, floats: Tensor) -> QuantizedWeight:
        """What is to replace a weight of any format, to which `floats` have been written."""
        raise NotImplementedError

    def plain(self) -> tuple[Tensor, Tensor]:
        """The values and the scales in plain order."""
        return _packing.unpack(self.format, self.stored_values, self.stored_scales, self.role.shape)

    def floats(self) -> Tensor:
        matrix = _packing.dequantize(*self.plain(), self.dtype)
        return matrix.transpose(-2, -1).contiguous() if self.role.is_transposed else matrix

    def linear(self, x: Any, bias: Any, activation: str | None = None) -> Tensor:
        """Each layer's weight drives the interpreter out of the caches, so every line counts."""
        if is_autocasting():
            x, bias = autocast(x), autocast(bias)
        values, scales, operator = self.stored_values, self.stored_scales, self.product
        tensors = (x, values, scales) if bias is None else (x, values, scales, bias)
        if activation is not None:
            operator = QuantizedLinear(self.format, operator.shape, activation, operator.input_bits)
        if x.dtype is not _FLOAT64:
            result: Tensor | None = compute(operator, tensors, or_none=True)
            if result is not None:
                return result

        _refuse_jit_trace()
        if _has_kernel(x) and x.dtype is not _FLOAT64:
            return compute(operator, tensors)
        matrix = _packing.dequantize(
            *self.plain(), x.dtype if x.is_floating_point() else self.dtype
        )
        if _has_kernel(x) and x.is_cpu:
            return linear(x, matrix, bias, activation=activation)
        return ACTIVATIONS[activation](nn.functional.linear(x, matrix, bias))

    def grouped(self, x: Tensor, offsets: Tensor) -> Tensor:
        """Of a stack: each weight's linear product with the rows up to its offset."""
        _refuse_jit_trace()
        x = autocast(x) if is_autocasting() else x
        tensors = x, self.stored_values, self.stored_scales, offsets
        return compute(QuantizedGrouped(self.product), tensors)

    def rows(self, index: Tensor) -> Tensor:
        stored = self.stored_values, self.stored_scales
        return _packing.embedding(index, self.format, *stored, self.product.shape, self.dtype)

    def converted(self, fn: Callable[[Tensor], Tensor]) -> QuantizedWeight:
        """By a function of `nn.Module._apply`. A cast changes only the type that it reads as."""
        like = fn(self.stored_values.new_empty(0, dtype=self.dtype))

        def unless_it_casts(tensor: Tensor) -> Tensor:
            is_cast = fn(tensor.new_empty(0)).dtype != tensor.dtype
            return tensor.to(like.device) if is_cast else fn(tensor)

        stored = unless_it_casts(self.stored_values), unless_it_casts(self.stored_scales)
        return self.of(*stored, self.role, like.dtype)

    def become(self, other: QuantizedWeight) -> None:
        """Takes the other's contents, and stays the object that tied modules share."""
        new = other._wrap(other.stored_values, other.stored_scales, other.role, other.dtype)
        swap_contents(self, new)
        self.__class__ = type(new)
        vars(self).update(vars(new))

    def make_float(self, requires_grad: bool) -> None:
        """It stays the object that tied modules share, and that an optimizer may already have."""
        with torch.inference_mode(False):
            swap_contents(self, self.floats())
        kind = nn.Parameter if isinstance(self, nn.Parameter) else Tensor
        self.__class__ = kind  # type: ignore[assignment]
        for name in *QuantizedWeight.__annotations__, "_is_param":
            vars(self).pop(name, None)
        self.requires_grad_(requires_grad)

    def version(self) -> Any:
        return id(self.stored_values), self.stored_values._version

    def write(self, floats: Tensor) -> None:
        """In place, so that its aliases change too."""
        if type(values := self.stored_values) is not Tensor:
            raise RuntimeError("a quantized weight cannot be written in compiled code")
        new = _written(self, floats)
        if new.stored_values is values:
            return
        if new.format == self.format:
            values.copy_(new.stored_values)
            self.stored_scales.copy_(new.stored_scales)
            torch.autograd.graph.increment_version(values)  # which `copy_` cannot, below autograd
            return
        for each in self, self._original and self._original():
            if isinstance(each, QuantizedWeight) and each.stored_values is values:
                each.become(new)

    def _alias(self) -> QuantizedWeight:
        alias = self._wrap(self.stored_values, self.stored_scales, self.role, self.dtype)
        alias._original = self._original or weakref.ref(self)
        return alias

    @classmethod
    def _linear(cls, weight: Any, x: Any, bias: Any, activation: str | None) -> Any:
        return weight.linear(x, bias, activation) if _is_matrix(weight) else None

    @classmethod
    def _other_function(cls, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function is nn.functional.embedding:
            named = by_name(args, kwargs)
            if _is_matrix(named["weight"]) and kwargs.get("max_norm") is None:
                return named["weight"].rows(named["input"])
        elif function in _SETS_REQUIRES_GRAD and all([*args[1:], *kwargs.values()]):
            args[0].make_float(requires_grad=True)
            return args[0]
        elif function in _SETS_DATA and isinstance(args[0], QuantizedWeight):
            return args[0].become(_written(args[0], args[1]))
        elif function is Tensor.data_ptr:  # by which libraries find tied weights
            return args[0].stored_values.data_ptr()
        elif function in READS_MEMORY:
            return read_memory(function, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0]
        if operator in (_aten.detach.default, _aten.alias.default):
            return first._alias()
        if operator is _aten._to_copy.default and kwargs.get("dtype") in (None, first.dtype):
            return first._copied_to(kwargs.get("device"))
        if operator is _aten.copy_.default and first is args[1]:
            return first
        return on_floats(operator, args, kwargs)

    def _copied_to(self, device: torch.device | None) -> QuantizedWeight:
        values, scales = (x.to(device, copy=True) for x in (self.stored_values, self.stored_scales))
        return self.of(values, scales, self.role, self.dtype)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["stored_values", "stored_scales"], (self.format, tuple(self.role), self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, *_: Sequence[int]) -> Any:
        format, role, dtype = context
        stored = inner["stored_values"], inner["stored_scales"]
        return FORMATS[format]._wrap(*stored, Role(*role), dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{self.format} weight of shape {tuple(self.shape)}, which reads as {self.dtype}"

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._copied_to(None)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As plain data in plain order, so that a file depends on nothing here but one name."""
        values, scales = self.plain()
        saved = self.saved_values(values), scales
        return _quantized_weight, (STATE_FORMAT, self.format, *saved, tuple(self.role), self.dtype)


def _quantized_weight(
    version: int, format: str, values: Tensor, scales: Tensor, role: Any, dtype: torch.dtype
) -> QuantizedWeight:
    if version != STATE_FORMAT or format not in FORMATS:
        raise ValueError(f"this tilemul cannot read {format} weights of format {version}")
    kind, role = FORMATS[format], Role(*role)
    return kind.of(kind.loaded_values(values, role.shape[-1]), scales, role, dtype)


_quantized_weight.__module__ = "tilemul.torch"  # pickles name it


def _written(old: QuantizedWeight, new: Tensor) -> QuantizedWeight:
    """int4 needs calibration, so a weight that is changed has eight bits from then on."""
    if isinstance(new, QuantizedWeight) and new.role.is_transposed == old.role.is_transposed:
        return new
    return FORMATS["int8"].rewritten(old, new)


def _refuse_jit_trace() -> None:
    if not is_compiling() and torch._C._is_tracing() and not is_exporting_to_onnx():
        raise RuntimeError(NOT_FOR_TORCHSCRIPT)


def _has_kernel(x: Tensor) -> bool:
    is_usual = (x.is_cpu or x.is_cuda) and x.layout is torch.strided and not x.is_nested
    return is_usual and not is_exporting_to_onnx()


def _is_matrix(weight: Any) -> bool:
    """Whether it reads as (outputs, inputs)."""
    role = weight.role if isinstance(weight, QuantizedWeight) else None
    return role is not None and len(role.shape) == 2 and not role.is_transposed


_SETS_DATA = (Tensor.data.__set__,)  # type: ignore[attr-defined]
_SETS_REQUIRES_GRAD = Tensor.requires_grad_, Tensor.requires_grad.__set__  # type: ignore[attr-defined]
