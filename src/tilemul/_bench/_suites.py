"""The named sets of cases that `tilemul bench` runs on a CPU."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from typing import Literal

from tilemul._bench._cases import (
    Attention,
    Case,
    Einsum,
    Gram,
    Grouped,
    Listed,
    Matmul,
    Quantised,
    Sparse,
)

# Shapes from Baidu Research's DeepBench, turned row-major: M, K, N and the transposed operand.
_DEEPBENCH = """
1 512 512,        4 512 512,        16 512 512 a,     1 512 1024,       32 512 1024,
700 512 1024 b,   1 1024 3072,      2 1024 3072,      16 1024 3072,     16 1024 3072 b,
64 1024 3072,     64 1024 3072 b,   1500 1280 128,    1 1408 128,       1 1536 4608,
2 1536 4608,      16 1536 4608,     16 1760 1760 b,   64 1760 1760,     128 1760 1760,
1500 2048 35,     1500 2048 1024,   16 2048 2048,     64 2048 2048 b,   128 2048 2048 b,
4 2048 6144,      32 2048 6144 b,   1500 2560 35,     32 2560 2560 b,   64 2560 2560,
1 2560 7680,      16 2560 7680 b,   128 2560 7680 b,  32 2816 8448 b,   32 4096 4096 b,
64 4096 4096 b
"""

# 24 of the 48 contractions of Springer and Bientinesi's TCCG benchmark, turned row-major and sized
# by its rule at 16 MiB in place of 200: family, subscripts, sizes in alphabetical order of labels.
_TCCG = """
ccsd     ca,bc->ba          1464 1448 1464
ccsd     dac,bcd->ba        144 128 144 144
ccsd     da,cdb->cba        144 144 128 128
ccsd     cda,bd->cba        144 128 128 144
ccsd     fbea,ecfd->dcba    48 40 40 48 40 40
ccsd     fcea,edfb->dcba    48 48 40 40 40 40
ccsd     fdea,ecfb->dcba    48 48 40 40 40 40
ccsd     bfea,ecdf->dcba    48 40 40 40 40 48
ccsd     bfae,cedf->dcba    48 40 40 40 48 48
ccsd     dfae,cebf->dcba    48 40 40 40 48 48
ao2mo    be,dcea->dcba      48 40 40 40 48
intensli adb,cd->cba        144 144 24 144
intensli aebd,ce->dcba      48 40 24 48 48
intensli dabe,ec->dcba      48 40 24 40 48
intensli afbce,df->edcba    24 20 20 24 24 24
ccsd_t   aged,cbfg->fedcba  24 12 12 24 12 12 24
ccsd_t   cged,bafg->fedcba  24 12 12 24 12 12 24
ccsd_t   bgfd,caeg->fedcba  24 12 12 24 12 12 24
ccsd_t   agfe,cbdg->fedcba  24 12 12 12 24 12 24
ccsd_t   cgfe,badg->fedcba  24 12 12 12 24 12 24
ccsd_t   cadg,bgfe->fedcba  24 12 12 12 24 12 24
ccsd_t   baeg,cgfd->fedcba  24 12 12 24 12 12 24
ccsd_t   cbeg,agfd->fedcba  24 12 12 24 12 12 24
ccsd_t   cafg,bged->fedcba  24 12 12 24 12 12 24
"""

_TRAINING_PRODUCTS: tuple[Literal["x@W", "x@W.T", "x.T@dy"], ...] = ("x@W", "x@W.T", "x.T@dy")


def _squares(group: str, sides: list[int], dtypes: list[str]) -> list[Case]:
    return [Matmul(group, (n, n), (n, n), dtype) for dtype in dtypes for n in sides]


def _deepbench() -> list[Case]:
    lines = [line.split() for line in _DEEPBENCH.split(",")]
    return [
        Matmul("deepbench", (int(m), int(k)), (int(k), int(n)), transposed="".join(transposed))
        for m, k, n, *transposed in lines
    ]


def _thin() -> list[Case]:
    return [
        Matmul("thin", (4096, 4096), (4096,)),
        Matmul("thin", (4, 4096), (4096, 4096), transposed="b"),
        Matmul("thin", (1_000_000, 8), (8, 8)),
        Matmul("thin", (16, 500_000), (500_000, 16)),
        Matmul("thin", (200_000, 32), (32, 3), "float64"),
    ]


def _batched() -> list[Case]:
    stacks = [(200_000, 3, 3), (100_000, 4, 1), (50_000, 8, 8), (5000, 32, 32), (400, 64, 64)]
    return [
        Matmul("batched", (count, side, side), (count, side, columns), dtype)
        for dtype in ("float32", "float64")
        for count, side, columns in stacks
    ]


def _half() -> list[Case]:
    dtypes = ["float16", "bfloat16"] if importlib.util.find_spec("ml_dtypes") else ["float16"]
    return [
        Matmul("half", (rows, side), (side, side), dtype, transposed)
        for dtype in dtypes
        for rows, side, transposed in [(384, 384, ""), (1, 2048, "b"), (16, 1024, "b")]
    ]


def _rows() -> list[Case]:
    layers = [(1, 1536, 1536), (4, 1024, 4096), (12, 768, 2304), (24, 2048, 1024), (48, 512, 2048)]
    return [Matmul("rows", (m, k), (k, n)) for m, k, n in [*layers, (96, 1024, 1024)]]


def _stacks() -> list[Case]:
    sides = [(2, 2), (3, 1), (3, 3), (4, 4), (5, 5), (6, 6)]
    return [
        Matmul("stacks", (count := 1_500_000 // k**2, k, k), (count, k, n), dtype)
        for dtype in ("float32", "float64")
        for k, n in sides
    ]


def _gram() -> list[Case]:
    return [
        Gram("gram", (n, k), (k, n), dtype)
        for dtype in ("float32", "float64")
        for k, n in [(30_000, 150), (1500, 1500), (400, 2500)]
    ]


def _int8() -> list[Case]:
    layers = [(1, 4096, 4096), (8, 1024, 4096), (32, 2048, 2048), (384, 768, 3072)]
    return [Quantised("int8", (m, k), (k, n), "int8", "b") for m, k, n in layers]


def _tccg() -> list[Case]:
    cases: list[Case] = []
    for line in _TCCG.strip().splitlines():
        _family, subscripts, *extents = line.split()
        labels = sorted(set(filter(str.isalpha, subscripts)))
        sizes = dict(zip(labels, map(int, extents), strict=True))
        cases.append(Einsum.of_sizes("tccg", subscripts, "float64", sizes, "C"))
    return cases


def _everyday() -> list[Case]:
    attention = {"b": 8, "h": 12, "q": 128, "k": 128, "d": 64}
    qubits = {"a": 64, "b": 8, "c": 2, "d": 16, "e": 4, "f": 2, "g": 16, "x": 2, "y": 2}
    idioms = [
        ("bhqd,bhkd->bhqk", "float32", attention),
        ("bqhd,bkhd->bhqk", "float32", attention),
        ("pd,pd->p", "float32", {"p": 2_000_000, "d": 3}),
        ("nij,nj->ni", "float64", {"n": 500_000, "i": 3, "j": 3}),
        ("i,ij,j->", "float64", {"i": 4, "j": 4}),
        ("ni,ij,nj->n", "float64", {"n": 100_000, "i": 16, "j": 16}),
        ("kag,kbg->ab", "float64", {"k": 32, "a": 96, "b": 96, "g": 2048}),
        ("abx,bcy,cdz,daw->xyzw", "float64", dict.fromkeys("abcd", 16) | dict.fromkeys("wxyz", 4)),
        ("abcdefg,xycf->abxdeyg", "complex128", qubits),
        ("ij,ji->", "float64", {"i": 2000, "j": 2000}),
    ]
    return [Einsum.of_sizes("everyday", *idiom) for idiom in idioms]


def _training() -> list[Case]:
    return [
        Sparse("training", product, 2048, batch, block, density)
        for block, batch in [(16, 32), (32, 32), (16, 256), (32, 256)]
        for density in (0.05, 0.2, 0.5)
        for product in _TRAINING_PRODUCTS
    ]


def _density() -> list[Case]:
    densities = 0.05, 0.1, 0.2, 0.3, 0.5, 0.8
    return [Sparse("density", "W@x", 12288, 32, 32, density) for density in densities]


def _barabasi_albert() -> list[Case]:
    return [
        Sparse("barabasi-albert", product, 4096, 64, 32, density, "barabasi-albert")
        for density in (0.05, 0.2)
        for product in _TRAINING_PRODUCTS
    ]


def _passes() -> list[bool]:
    """Without the backward pass, and with it if PyTorch is there to run one."""
    return [False, True] if importlib.util.find_spec("torch") else [False]


def _attention(group: str, sizes: list[tuple[int, int, int, int | None]]) -> list[Case]:
    return [Attention(group, *each, backward) for each in sizes for backward in _passes()]


def _tokens() -> list[Case]:
    return [Attention("tokens", 8, 512 << doublings, 64, 256) for doublings in range(6)]


def _experts() -> list[Case]:
    mixtures = [(16, 32, 1024, 512), (512, 32, 1024, 512), (4096, 16, 512, 768)]
    return [Grouped("experts", *each, backward) for each in mixtures for backward in _passes()]


def _joined(*names: str) -> Callable[[], list[Case]]:
    return lambda: [case for name in names for case in SUITES[name]()]


def _quick() -> list[Case]:
    """The middle case of each kind."""
    kinds = [SUITES[name]() for name in (*_DENSE, "tccg", "everyday", "training")]
    return [cases[len(cases) // 2] for cases in kinds]


_DENSE = "large", "small", "deepbench", "thin", "batched", "half", "integer", "complex"
_SPECIALISTS = "rows", "stacks", "gram", "int8", "huge"

SUITES: dict[str, Callable[[], list[Case]]] = {
    "quick": _quick,
    "dense": _joined(*_DENSE),
    "large": lambda: _squares("large", [512, 1024, 2048], ["float32", "float64"]),
    "small": lambda: _squares("small", [4, 16, 23, 64, 128], ["float32", "float64"]),
    "deepbench": _deepbench,
    "thin": _thin,
    "batched": _batched,
    "half": _half,
    "integer": lambda: _squares("integer", [384], ["int8", "int32", "int64"]),
    "complex": lambda: _squares("complex", [96, 768], ["complex64", "complex128"]),
    "specialists": _joined(*_SPECIALISTS),
    "rows": _rows,
    "stacks": _stacks,
    "gram": _gram,
    "int8": _int8,
    "huge": lambda: _squares("huge", [2304, 3584], ["float32", "float64"]),
    "einsum": _joined("tccg", "everyday"),
    "tccg": _tccg,
    "everyday": _everyday,
    "sparse": _joined("training", "barabasi-albert", "density"),
    "training": _training,
    "barabasi-albert": _barabasi_albert,
    "density": _density,
    "attention": _joined("window", "causal", "tokens"),
    "window": lambda: _attention("window", [(12, 2048, 64, 128), (4, 8192, 128, 1024)]),
    "causal": lambda: _attention("causal", [(12, 512, 64, None), (4, 2048, 128, None)]),
    "tokens": _tokens,
    "grouped": _joined("experts", "lists"),
    "experts": _experts,
    "lists": lambda: [Listed("lists", *each) for each in [(4000, 12), (1500, 40), (200, 150)]],
    "all": _joined("dense", "specialists", "einsum", "sparse", "attention", "grouped"),
}
