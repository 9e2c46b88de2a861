"""Peers that are made for one kind of product: ONNX Runtime, and a loop compiled by numba."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tilemul as tm
from tilemul._bench._cases import Call, Gram, Matmul, Quantised

_LARGEST_LOOPED_SIDE = 8


def applicable(case: Matmul) -> dict[str, bool]:
    is_layer = len(case.a) == len(case.b) == 2 and not isinstance(case, Gram)
    is_stack = len(case.a) == len(case.b) == 3 and case.a[0] == case.b[0]
    is_tiny = max(case.a[1:] + case.b[1:], default=0) <= _LARGEST_LOOPED_SIDE
    return {
        "onnxruntime": is_layer and (case.dtype == "float32" or isinstance(case, Quantised)),
        "numba": is_stack and is_tiny and case.dtype in ("float32", "float64"),
    }


def onnxruntime_call(a: NDArray[Any], b: NDArray[Any]) -> Call:
    """`b` is a constant of the model, which the runtime packs once, untimed."""
    onnx, runtime = map(importlib.import_module, ("onnx", "onnxruntime"))
    if a.dtype.kind == "f":
        types, operator = ("float", "float"), "MatMul"
    else:
        types, operator = ("uint8", "int32"), "MatMulInteger"
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 13]>'
        f"layer ({types[0]}[M, K] a) => ({types[1]}[M, N] c) {{ c = {operator}(a, b) }}"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ascontiguousarray(b), "b"))
    settings = runtime.SessionOptions()
    settings.intra_op_num_threads = tm.get_num_threads()
    runtime.disable_telemetry_events()
    session = runtime.InferenceSession(model.SerializeToString(), settings)
    return lambda: session.run(None, {"a": np.ascontiguousarray(a)})[0]


def numba_call(a: NDArray[Any], b: NDArray[Any]) -> Call:
    """The sides are constants of the compiled loop."""
    numba = importlib.import_module("numba")
    rows, depth, columns = *a.shape[1:], b.shape[2]

    def multiply(left: NDArray[Any], right: NDArray[Any]) -> NDArray[Any]:
        products = np.empty((len(left), rows, columns), left.dtype)
        for entry in numba.prange(len(left)):
            x, y = left[entry], right[entry]
            for row in range(rows):
                for column in range(columns):
                    partial = x[row, 0] * y[0, column]
                    for step in range(1, depth):
                        partial += x[row, step] * y[step, column]
                    products[entry, row, column] = partial
        return products

    compiled = numba.njit(multiply, parallel=True, fastmath=True)
    return lambda: compiled(a, b)
