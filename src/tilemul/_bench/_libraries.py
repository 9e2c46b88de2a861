"""How each library computes each kind of case, on any device.

A contestant is a library and perhaps a variant, as in "numpy" or "torch-bsr".
"""

from __future__ import annotations

import importlib
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import tilemul as tm
from tilemul._bench._cases import Attention, Case, Conv, Einsum, Grouped, Listed, Quantized, Sparse

Function = Callable[..., Any]
Product = tuple[Function, list[Any]]  # with its operands

_CHUNK = 128  # queries at a time, for the peers that skip what a window hides


class _Contestant(NamedTuple):
    library: str
    variant: str
    module: Any
    device: str | None  # of its tensors; None if it takes NumPy's arrays

    def convert(self, array: NDArray[Any]) -> Any:
        if self.device is None:
            return array
        torch = importlib.import_module("torch")
        if array.dtype.name == "bfloat16":
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(self.device)
        return torch.from_numpy(array).to(self.device)


def _onnxruntime(runtime: Any, a: NDArray[Any], b: NDArray[Any]) -> Function:
    """`b` is a constant of the model, which the runtime packs once, untimed."""
    onnx = importlib.import_module("onnx")
    is_float = a.dtype.kind == "f"
    names = ("float", "float", "MatMul") if is_float else ("uint8", "int32", "MatMulInteger")
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 13]>'
        "layer ({}[M, K] a) => ({}[M, N] c) {{ c = {}(a, b) }}".format(*names)
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ascontiguousarray(b), "b"))
    settings = runtime.SessionOptions()
    settings.intra_op_num_threads = tm.get_num_threads()
    runtime.disable_telemetry_events()
    session = runtime.InferenceSession(model.SerializeToString(), settings)
    return lambda a, _: session.run(None, {"a": np.ascontiguousarray(a)})[0]


def _numba(numba: Any, rows: int, depth: int, columns: int) -> Any:
    """A parallel loop over a stack, compiled for these sides."""

    def multiply(left: NDArray[Any], right: NDArray[Any]) -> NDArray[Any]:
        products = np.empty((len(left), rows, columns), left.dtype)
        for entry in numba.prange(len(left)):
            x, y = left[entry], right[entry]
            for row in range(rows):
                for column in range(columns):
                    total = x[row, 0] * y[0, column]
                    for step in range(1, depth):
                        total += x[row, step] * y[step, column]
                    products[entry, row, column] = total
        return products

    return numba.njit(multiply, parallel=True, fastmath=True)


def _matmul(case: Case, who: _Contestant, a: Any, b: Any) -> Any:
    if who.library == "onnxruntime":
        return _onnxruntime(who.module, a, b)
    if who.library == "numba":
        return _numba(who.module, a.shape[1], a.shape[2], b.shape[2])
    if isinstance(case, Quantized) and who.library == "numpy":
        return lambda a, b: np.matmul(a, b, dtype=np.float64).astype(np.int32)
    return partial(tm.matmul, dtype=np.int32) if isinstance(case, Quantized) else who.module.matmul


def _einsum(case: Einsum, who: _Contestant) -> Function:
    if who.library == "pytblis":
        return partial(who.module.contract, case.subscripts)
    einsum = partial(who.module.einsum, case.subscripts)
    if who.device:
        return (lambda *xs: einsum(*xs).contiguous()) if case.order == "C" else einsum
    if who.library == "numpy" and who.variant != "loop":
        return lambda *xs: np.asarray(einsum(*xs, optimize=True), order=case.order)
    return partial(einsum, order=case.order)


def _in_float32(function: Function, who: _Contestant) -> Function:
    if who.device:
        return lambda *xs: function(*[x.float() for x in xs]).to(xs[0].dtype)
    return lambda *xs: function(*[x.astype(np.float32) for x in xs]).astype(xs[0].dtype)


def _sddmm(case: Sparse, who: _Contestant) -> Function:
    layout, module = case.layout(), who.module
    if who.variant == "gather":
        rows, cols = who.convert(layout.rows.copy()), who.convert(layout.cols.copy())

        def strips(x: Any) -> Any:
            return x.reshape(case.batch, -1, case.block).swapaxes(0, 1)

        return lambda x, dy: strips(x)[rows].swapaxes(1, 2) @ strips(dy)[cols]
    if who.variant == "csr":
        ones = np.ones((layout.nblocks, *layout.block), case.dtype)
        pattern = who.convert(tm.BlockSparse(layout, ones).to_dense()).to_sparse_csr()
        sampled = partial(module.sparse.sampled_addmm, pattern, beta=0)
        return lambda x, dy: sampled(x.T.contiguous(), dy.T.contiguous().T)
    if who.library != "tilemul" or who.variant == "dense":
        return lambda x, dy: module.matmul(x.T, dy)
    if who.device:
        return lambda x, dy: module.sampled_matmul(x.T, dy, layout)
    return lambda x, dy: tm.sampled_matmul(x.T, dy, layout).values


def _spmm(case: Sparse, who: _Contestant, values: NDArray[Any], x: Any) -> Product:
    w: Any = tm.BlockSparse(case.layout(), values)
    is_left, is_sparse = case.product == "W@x", (who.library, who.variant) == ("tilemul", "")
    if is_sparse and who.device:
        options = {"layout": w.layout, "axis": int(not is_left), "transpose": case.product != "x@W"}
        return partial(who.module.sparse_matmul, **options), [x, who.convert(values)]
    if who.variant not in ("bsr", "csr"):
        w = w if is_sparse else who.convert(w.to_dense())
        return who.module.matmul, [w, x] if is_left else [x, w if case.product == "x@W" else w.T]
    # These keep the sparse operand on the left, so it is transposed for them, untimed.
    w = w.T if case.product == "x@W" else w
    if who.library == "scipy":
        w = w.to_scipy()
    elif who.variant == "csr":
        w = who.convert(w.to_dense()).to_sparse_csr()
    else:
        w = w.to_torch().to(who.device)
    if who.device == "cuda" and not is_left:
        return who.module.nn.functional.linear, [x, w]
    return (lambda w, x: w @ x) if is_left else (lambda w, x: (w @ x.T).T), [w, x]


def _numpy_attention(q: Any, k: Any, v: Any, mask: Any) -> Any:
    scores = np.where(mask, q @ k.swapaxes(2, 3) * q.shape[3] ** -0.5, -np.inf)
    weights = np.exp(scores - scores.max(3, keepdims=True))
    return weights @ v / weights.sum(3, keepdims=True)


def _attention(case: Attention, who: _Contestant) -> Function:
    def sees(batch: Any, head: Any, query: Any, key: Any) -> Any:
        return (query >= key) & (query - key < case.window) if case.window else query >= key

    module = who.module
    if who.library == "tilemul":
        return partial(module.attention, causal=True, window=case.window)
    if who.library == "flex":
        flex = importlib.import_module("torch.nn.attention.flex_attention")
        mask = flex.create_block_mask(sees, None, None, case.tokens, case.tokens, who.device)
        module.compiler.reset()  # past a few shapes it would run uncompiled
        return partial(module.compile(flex.flex_attention, dynamic=False), block_mask=mask)
    attend: Any = _numpy_attention
    if who.library == "torch":
        attend = module.nn.functional.scaled_dot_product_attention
    if who.variant != "chunks" and case.window is None:
        return partial(attend, is_causal=True)
    chunks, step = [], _CHUNK if who.variant == "chunks" else case.tokens
    for first in range(0, case.tokens, step):
        end = min(first + step, case.tokens)
        rows, keys = slice(first, end), slice(max(first - (case.window or first), 0), end)
        chunks.append((rows, keys, who.convert(sees(0, 0, *np.ogrid[rows, keys]))))
    return lambda q, k, v: module.concatenate(
        [attend(q[:, :, r], k[:, :, c], v[:, :, c], mask) for r, c, mask in chunks], 2
    )


def _grouped(case: Grouped, who: _Contestant) -> Function:
    def loop(x: Any, w: Any, ends: Any) -> Any:
        split = who.module.tensor_split if who.device else np.split
        parts = zip(split(x, ends[:-1].tolist()), w, strict=True)
        return who.module.concatenate([rows @ weight for rows, weight in parts])

    name = "grouped_matmul" if who.library == "tilemul" else "_grouped_mm"
    multiply = loop if who.variant == "loop" else getattr(who.module, name)
    routings = itertools.cycle(who.convert(case.routings()))
    return lambda x, w: multiply(x, w.swapaxes(1, 2), next(routings))


def _conv(case: Conv, who: _Contestant, operands: list[Any]) -> Product:
    if who.variant == "channels-last":
        operands = [x.movedim(1, -1).contiguous().movedim(-1, 1) for x in operands]
    name = "conv" if who.library == "tilemul" else f"conv{len(case.x) - 2}d"
    options = {"stride": case.stride, "padding": case.taps // 2, "groups": case.groups}
    return partial(getattr(who.module, name), **options), operands


def _forward(case: Case, who: _Contestant) -> Product:
    arrays = case.operands()
    if isinstance(case, Listed):
        ours = who.library == "tilemul"
        return tm.grouped_matmul if ours else _each_product, [arrays[::2], arrays[1::2]]
    if isinstance(case, Sparse) and case.product != "x.T@dy":
        return _spmm(case, who, arrays[0], who.convert(arrays[1]))
    operands = list(map(who.convert, arrays))
    if isinstance(case, Sparse):
        return _sddmm(case, who), operands
    if isinstance(case, Conv):
        return _conv(case, who, operands)
    if isinstance(case, Attention):
        return _attention(case, who), operands
    if isinstance(case, Grouped):
        return _grouped(case, who), operands
    function = _einsum(case, who) if isinstance(case, Einsum) else _matmul(case, who, *operands)
    return _in_float32(function, who) if who.variant == "upcast" else function, operands


def _each_product(a: list[Any], b: list[Any]) -> list[Any]:
    return [left @ right for left, right in zip(a, b, strict=True)]


def _with_gradients(function: Function, upstream: Any, *operands: Any) -> list[Any]:
    leaves = [x.detach().requires_grad_() for x in operands]
    return list(importlib.import_module("torch").autograd.grad(function(*leaves), leaves, upstream))


def product(case: Case, contestant: str, device: str | None = None) -> Product:
    """With a device the operands are tensors there; without, NumPy's arrays where that can be."""
    library, _, variant = contestant.partition("-")
    takes_tensors = library == "torch" or case.backward or isinstance(case, Conv)
    device = device or ("cpu" if takes_tensors else None)
    modules = {"tilemul": "tilemul.torch", "flex": "torch"} if device else {}
    module = importlib.import_module(modules.get(library, library))
    who = _Contestant(library, variant, module, device)
    function, operands = _forward(case, who)
    if not case.backward:
        return function, operands
    (upstream,) = case.random(case.arrays()[1][:1])
    return partial(_with_gradients, function), [who.convert(upstream), *operands]


def to_numpy(result: Any) -> NDArray[Any]:
    if isinstance(result, list):
        return np.concatenate(list(map(to_numpy, result)), None)
    if hasattr(result, "cpu"):  # a tensor
        result = (result.float() if result.element_size() == 2 else result).cpu()
    return np.asarray(result)
