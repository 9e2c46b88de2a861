"""The named sets of cases that `tilemul bench` runs on a CPU."""

from __future__ import annotations

from importlib.util import find_spec

from tilemul._bench._cases import (
    Attention,
    Case,
    Conv,
    Einsum,
    Gram,
    Grouped,
    Listed,
    Matmul,
    Quantized,
    Sparse,
)

Suite = dict[Case, str]  # each case, and the name of the kind that it is summarized under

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

_REALS = "float32", "float64"
_HALVES = ["float16", "bfloat16"] if find_spec("ml_dtypes") else ["float16"]
_BACKWARD = [False, True] if find_spec("torch") else [False]
_TRAINING_PRODUCTS = "x@W", "x@W.T", "x.T@dy"
_HEADS = {"b": 8, "h": 12, "q": 128, "k": 128, "d": 64}


def _squares(sides: list[int], *dtypes: str) -> list[Case]:
    return [Matmul((n, n), (n, n), dtype) for dtype in dtypes for n in sides]


def _stacks(sizes: list[tuple[int, int, int]]) -> list[Case]:
    return [Matmul((c, k, k), (c, k, n), dtype) for dtype in _REALS for c, k, n in sizes]


def _tccg(line: str) -> Case:
    _family, subscripts, *extents = line.split()
    labels = sorted(set(filter(str.isalpha, subscripts)))
    sizes = dict(zip(labels, map(int, extents), strict=True))
    return Einsum.of_sizes(subscripts, "float64", "C", **sizes)


def joined(suites: dict[str, Suite], *names: str) -> Suite:
    return {case: kind for name in names for case, kind in suites[name].items()}


_FEW_ROWS = [(1, 1536, 1536), (4, 1024, 4096), (12, 768, 2304), (24, 2048, 1024), (48, 512, 2048)]
_FEW_ROWS += [(96, 1024, 1024)]
_KINDS: dict[str, list[Case]] = {
    "large": _squares([512, 1024, 2048], *_REALS),
    "small": _squares([4, 16, 23, 64, 128], *_REALS),
    "deepbench": [
        Matmul((int(m), int(k)), (int(k), int(n)), transposed="".join(transposed))
        for m, k, n, *transposed in map(str.split, _DEEPBENCH.split(","))
    ],
    "thin": [
        Matmul((4096, 4096), (4096,)),
        Matmul((4, 4096), (4096, 4096), transposed="b"),
        Matmul((1_000_000, 8), (8, 8)),
        Matmul((16, 500_000), (500_000, 16)),
        Matmul((200_000, 32), (32, 3), "float64"),
    ],
    "batched": _stacks(
        [(200_000, 3, 3), (100_000, 4, 1), (50_000, 8, 8), (5000, 32, 32), (400, 64, 64)]
    ),
    "half": [
        Matmul((rows, side), (side, side), dtype, transposed)
        for dtype in _HALVES
        for rows, side, transposed in [(384, 384, ""), (1, 2048, "b"), (16, 1024, "b")]
    ],
    "integer": _squares([384], "int8", "int32", "int64"),
    "complex": _squares([96, 768], "complex64", "complex128"),
    "rows": [Matmul((m, k), (k, n)) for m, k, n in _FEW_ROWS],
    "linear": [Matmul((m, k), (k, n), transposed="b") for m, k, n in _FEW_ROWS],
    "stacks": _stacks(
        [(1_500_000 // k**2, k, n) for k, n in [(2, 2), (3, 1), (3, 3), (4, 4), (5, 5), (6, 6)]]
    ),
    "gram": [
        Gram((n, k), (k, n), dtype)
        for dtype in _REALS
        for k, n in [(30_000, 150), (1500, 1500), (400, 2500)]
    ],
    "int8": [
        Quantized((m, k), (k, n), "int8", "b")
        for m, k, n in [(1, 4096, 4096), (8, 1024, 4096), (32, 2048, 2048), (384, 768, 3072)]
    ],
    "huge": _squares([2304, 3584], *_REALS),
    "tccg": list(map(_tccg, _TCCG.strip().splitlines())),
    "everyday": [
        Einsum.of_sizes("bhqd,bhkd->bhqk", "float32", **_HEADS),
        Einsum.of_sizes("bqhd,bkhd->bhqk", "float32", **_HEADS),
        Einsum.of_sizes("pd,pd->p", "float32", p=2_000_000, d=3),
        Einsum.of_sizes("nij,nj->ni", "float64", n=500_000, i=3, j=3),
        Einsum.of_sizes("i,ij,j->", "float64", i=4, j=4),
        Einsum.of_sizes("ni,ij,nj->n", "float64", n=100_000, i=16, j=16),
        Einsum.of_sizes("kag,kbg->ab", "float64", k=32, a=96, b=96, g=2048),
        Einsum("abx,bcy,cdz,daw->xyzw", ((16, 16, 4),) * 4),
        Einsum("abcdefg,xycf->abxdeyg", ((64, 8, 2, 16, 4, 2, 16), (2,) * 4), "complex128"),
        Einsum.of_sizes("ij,ji->", "float64", i=2000, j=2000),
    ],
    "training": [
        Sparse(product, 2048, batch, block, density)
        for block, batch in [(16, 32), (32, 32), (16, 256), (32, 256)]
        for density in (0.05, 0.2, 0.5)
        for product in _TRAINING_PRODUCTS
    ],
    "barabasi-albert": [
        Sparse(product, 4096, 64, 32, density, "barabasi-albert")
        for density in (0.05, 0.2)
        for product in _TRAINING_PRODUCTS
    ],
    "density": [
        Sparse("W@x", 12288, 32, 32, density) for density in (0.05, 0.1, 0.2, 0.3, 0.5, 0.8)
    ],
    "window": [
        Attention(*sizes, backward)
        for sizes in [(12, 2048, 64, 128), (4, 8192, 128, 1024)]
        for backward in _BACKWARD
    ],
    "causal": [
        Attention(*sizes, None, backward)
        for sizes in [(12, 512, 64), (4, 2048, 128)]
        for backward in _BACKWARD
    ],
    "tokens": [Attention(8, 512 << n, 64, 256) for n in range(6)],
    "experts": [
        Grouped(*sizes, backward)
        for sizes in [(16, 32, 1024, 512), (512, 32, 1024, 512), (4096, 16, 512, 768)]
        for backward in _BACKWARD
    ],
    "lists": [Listed(4000, 12), Listed(1500, 40), Listed(200, 150)],
    "convolutions": [
        Conv((1, 3, 320, 320), 32, 3, 2),
        Conv((1, 128, 28, 28), 128, 3),
        Conv((1, 1024, 14, 14), 256, 1),
        Conv((8, 256, 14, 14), 512, 3, 2),
        Conv((2, 128, 2000), 128, 7),
        Conv((1, 8, 32, 32, 32), 16, 3),
        Conv((4, 192, 28, 28), 192, 3, groups=192),
        Conv((1, 96, 56, 56), 96, 7, groups=96),
        Conv((16, 32, 32, 32), 64, 3, backward=True),
        Conv((8, 128, 28, 28), 256, 3, 2, backward=True),
        Conv((4, 192, 28, 28), 192, 3, groups=192, backward=True),
    ] if find_spec("torch") else [],
}  # fmt: skip

_DENSE = "large", "small", "deepbench", "thin", "batched", "half", "integer", "complex"
SUITES = {kind: dict.fromkeys(cases, kind) for kind, cases in _KINDS.items()}
SUITES |= {
    "dense": joined(SUITES, *_DENSE),
    "specialists": joined(SUITES, "rows", "linear", "stacks", "gram", "int8", "huge"),
    "einsum": joined(SUITES, "tccg", "everyday"),
    "sparse": joined(SUITES, "training", "barabasi-albert", "density"),
    "attention": joined(SUITES, "window", "causal", "tokens"),
    "grouped": joined(SUITES, "experts", "lists"),
    "all": joined(SUITES, *_KINDS),
    "quick": {  # the middle case of each kind
        list(SUITES[kind])[len(SUITES[kind]) // 2]: kind
        for kind in (*_DENSE, "tccg", "everyday", "training")
    },
}
