"""Sections from the suites of `tilemul bench`."""

import contextlib
from statistics import geometric_mean

import tilemul as tm
from benchmarks.harness import Rows
from tilemul._bench import _report
from tilemul._bench._cases import Einsum
from tilemul._bench._race import Race, Result
from tilemul._bench._suites import SUITES, Suite, joined

TITLES = {
    "large": "squares of 512 to 2048",
    "huge": "squares of 2304 and 3584",
    "complex": "complex numbers",
    "small": "squares of 4 to 128",
    "deepbench": "DeepBench's layers",
    "rows": "layers of 1 to 96 rows",
    "thin": "thin matrices",
    "batched": "stacks of 3x3 to 64x64",
    "stacks": "stacks of 2x2 to 6x6",
    "gram": "Gram matrices",
    "half": "half precision",
    "integer": "integers",
    "int8": "uint8 times int8, into int32",
    "tccg": "TCCG's contractions",
    "everyday": "everyday einsum",
    "training": "block-sparse training",
    "barabasi-albert": "block-sparse with hubs",
}
OUTER = Einsum("bd,ac->bcad", ((16, 582), (8, 18)))


def _race(cases: Suite, rounds: int, seconds: float = 0.05) -> list[Result]:
    results = []
    with contextlib.closing(Race("cpu", tm.get_num_threads(), rounds, seconds)) as race:
        for case, kind in cases.items():
            results.append(race.run(case, kind))
            print(_report.row(results[-1], 45), flush=True)
            if "speedup" not in results[-1]:
                raise RuntimeError(f"{case} failed: {results[-1]['failed']}")
    return results


def _mean_and_worst(results: list[Result], key: str = "speedup") -> dict[str, float]:
    ratios = [result[key] for result in results]
    return {"Speed-up": geometric_mean(ratios), "Worst speed-up": min(ratios)}


def products() -> Rows:
    """The best of three turns of 30 ms. A suite's speed-up is the geometric mean of its cases'."""
    kinds = _report.by_kind(_race(joined(SUITES, *TITLES) | {OUTER: "outer"}, 3, 0.03))
    for kind, title in TITLES.items():
        row = {"Suite": f"`{kind}`: {title}", "Cases": len(kinds[kind])}
        yield row | _mean_and_worst(kinds[kind]) | {"chart": _report.speeds(kinds[kind])}
    shares = _mean_and_worst(kinds["training"], "share_of_dense_rate")
    yield {"Suite": "`training`, for each stored block, beside tilemul's dense product"} | shares
    yield {"Suite": "An outer product", "Worst speed-up": kinds["outer"][0]["speedup"]}


def orders() -> Rows:
    """The suites `rows` and `linear`, in the best of five turns."""
    plain, transposed = (_race(SUITES[name], 5) for name in ("rows", "linear"))
    for x, y in zip(plain, transposed, strict=True):
        yield {
            "Case": x["name"],
            "Speed-up of `x @ W`": x["speedup"],
            "Speed-up of `x @ W.T`": y["speedup"],
        }


def _rates(cases: Suite) -> Rows:
    for result in _race(cases, 6):
        rate = result["flops"] / result["seconds"]["tilemul"] / 1e9
        yield {"Case": result["name"], "GFLOP/s": rate, "Speed-up": result["speedup"]}


def attention() -> Rows:
    """The best of six turns."""
    return _rates(joined(SUITES, "window", "causal", "grouped"))


def convolutions() -> Rows:
    """The best of six turns. PyTorch may take channels-last tensors; ours are contiguous."""
    return _rates(SUITES["convolutions"])


def _curves(suite: str, rounds: int) -> Rows:
    for result in _race(SUITES[suite], rounds):
        chart = {key: result[key] for key in ("name", suite, "seconds")}
        yield {"Case": result["name"], "chart": chart}


def density() -> Rows:
    """The best of three turns."""
    return _curves("density", 3)


def tokens() -> Rows:
    """The best of six turns."""
    return _curves("tokens", 6)
