"""A benchmark report as a chart."""

from __future__ import annotations

from statistics import geometric_mean
from typing import Any

from matplotlib.figure import Figure

from tilemul._bench._race import Result
from tilemul._bench._report import by_group, fastest_ways

_LIBRARIES = {
    "tilemul": ("tilemul", "#174ea6"),
    "numpy": ("NumPy", "#9aa5b1"),
    "torch": ("PyTorch", "#e8a268"),
    "pytblis": ("TBLIS", "#8fbf9f"),
    "scipy": ("SciPy", "#b9a0d0"),
    "onnxruntime": ("ONNX Runtime", "#c96a6a"),
    "numba": ("numba", "#6fc0d4"),
}
_GROUPS = {
    "large": "large matrices",
    "small": "small matrices",
    "deepbench": "DeepBench layers",
    "thin": "thin matrices",
    "batched": "stacks of matrices",
    "half": "half precision",
    "integer": "integers",
    "complex": "complex numbers",
    "rows": "few rows",
    "stacks": "tiny stacks",
    "gram": "Gram matrices",
    "int8": "int8 layers",
    "huge": "huge matrices",
    "tccg": "TCCG contractions",
    "everyday": "everyday einsum",
    "training": "block-sparse training",
    "barabasi-albert": "block-sparse, hubs",
    "window": "windowed attention",
    "causal": "causal attention",
    "experts": "mixtures of experts",
    "lists": "lists of matrices",
}
_VARIANTS = {"chunks": "by chunks of queries"}
_DARK = "#333333"
_SLOWEST_SHOWN = 0.2  # a slower peer is drawn here


def _style(library: str) -> dict[str, Any]:
    label, color = _LIBRARIES.get(library, (library, _DARK))
    return {"label": label, "color": color}


def _curve(ax: Any, name: str, points: list[tuple[float, float]], is_dashed: bool) -> None:
    library, _, variant = name.partition("-")
    style = _style(library)
    style["label"] = f"{style['label']} {_VARIANTS.get(variant, variant.upper())}".strip()
    ax.plot(*zip(*points, strict=True), "o--" if is_dashed else "o-", markersize=4, **style)


def _ours_first(name: str) -> tuple[bool, str]:
    return name != "tilemul", name


def _times(factor: float, form: str = "g") -> str:
    return f"{factor:{form}}\N{MULTIPLICATION SIGN}"


def _label_factors(axis: Any, low: float, high: float) -> None:
    factors = [digit * 10.0**power for power in range(-3, 3) for digit in (1, 2, 5)]
    ticks = [factor for factor in factors if low <= factor <= high]
    axis.set_ticks(ticks, [_times(tick) for tick in ticks])
    axis.set_ticks([], minor=True)


def _speeds(results: list[Result]) -> dict[str, float]:
    """Each library's speed over the fastest peer's, if it ran every one of the cases."""
    ratios: dict[str, list[float]] = {}
    for result in results:
        times = result["seconds"]
        for library, name in {"tilemul": "tilemul", **fastest_ways(result)}.items():
            ratios.setdefault(library, []).append(
                result["speedup"] * times["tilemul"] / times[name]
            )
    complete = {name: found for name, found in ratios.items() if len(found) == len(results)}
    return {name: geometric_mean(found) for name, found in complete.items()}


def _draw_speeds(ax: Any, rows: list[tuple[str, list[Result]]]) -> None:
    """In each row, a bar from the fastest peer to tilemul, and a dot for each peer."""
    speeds = [_speeds(results) for _, results in rows]
    ours = [speed["tilemul"] for speed in speeds]
    for place, speed in enumerate(speeds):
        text, end = _times(speed["tilemul"], ".2f"), max(1, *speed.values())
        ax.annotate(text, (end, place), (7, 0), textcoords="offset points", va="center")
    gains = [speed - 1 for speed in ours]
    handles = [ax.barh(range(len(rows)), gains, 0.66, left=1, **_style("tilemul"))]
    for library in sorted({name for speed in speeds for name in speed} - {"tilemul"}):
        points = [
            (max(speed[library], _SLOWEST_SHOWN), place)
            for place, speed in enumerate(speeds)
            if library in speed
        ]
        xs, ys = zip(*points, strict=True)
        handles.append(ax.scatter(xs, ys, 48, edgecolors="white", zorder=3, **_style(library)))
    ax.axvline(1, color=_DARK, linewidth=0.8, linestyle="--")
    ax.set_yticks(range(len(rows)), [label for label, _ in rows])
    ax.tick_params(axis="y", length=0)
    slowest = min(min(speed.values()) for speed in speeds)
    low, high = min(max(slowest, _SLOWEST_SHOWN), *ours) / 1.1, max(1.2, *ours)
    ax.set(xscale="log", xlim=(low, high * (high / low) ** 0.13), ylim=(len(rows) - 0.4, -0.6))
    _label_factors(ax.xaxis, *ax.get_xlim())
    if slowest < _SLOWEST_SHOWN:
        labels = [label.get_text() for label in ax.get_xticklabels()]
        ax.set_xticklabels(
            [f"\N{LESS-THAN OR EQUAL TO}{x}" if x == _times(_SLOWEST_SHOWN) else x for x in labels]
        )
    ax.set_xlabel("speed relative to the fastest peer (geometric mean)")
    ax.legend(
        handles=handles, loc="lower left", bbox_to_anchor=(0, 1), ncols=5, frameon=False,
        columnspacing=1, handletextpad=0.4, handlelength=1.2, borderaxespad=0,
    )  # fmt: skip


def _draw_density(ax: Any, results: list[Result]) -> None:
    """Speed-up over the fastest dense peer, against density."""
    curves: dict[str, list[tuple[float, float]]] = {}
    for result in results:
        times = result["seconds"]
        dense = min(times[name] for name in ("numpy", "torch") if name in times)
        for name in times.keys() - {"numpy", "torch", "tilemul-dense"}:
            curves.setdefault(name, []).append((result["density"], dense / times[name]))
    densities = [result["density"] for result in results]
    ax.plot(densities, [1 / d for d in densities], ":", color=_DARK, label="ideal, 1 / density")
    for name in sorted(curves, key=_ours_first):
        _curve(ax, name, curves[name], name.endswith("-csr"))
    ax.axhline(1, color=_DARK, linewidth=0.8, linestyle="--")
    ax.set(xscale="log", yscale="log", xlabel="density of blocks", ylabel="speed-up over dense")
    ax.set_xticks(densities, [f"{d:.0%}" for d in densities])
    _label_factors(ax.yaxis, *ax.get_ylim())
    ax.minorticks_off()
    ax.set_title(results[0]["name"].rpartition(" ")[0], fontsize="medium")
    ax.legend(frameon=False, fontsize="small")


def _draw_tokens(ax: Any, results: list[Result]) -> None:
    """Attention's time against the tokens."""
    curves: dict[str, list[tuple[float, float]]] = {}
    for result in results:
        for name, seconds in result["seconds"].items():
            curves.setdefault(name, []).append((result["tokens"], 1000 * seconds))
    for name in sorted(curves, key=_ours_first):
        _curve(ax, name, curves[name], name.endswith("-chunks"))
    ax.set(xscale="log", yscale="log", xlabel="tokens", ylabel="milliseconds")
    tokens = [result["tokens"] for result in results]
    ax.set_xticks(tokens, [f"{count:,}" for count in tokens])
    ax.yaxis.set_major_formatter("{x:,g}")
    ax.minorticks_off()
    sizes, _, pattern = results[0]["name"].partition(" ")
    heads, _, features = sizes.split("x")
    ax.set_title(f"attention, {heads} heads of {features}, {pattern}", fontsize="medium")
    ax.legend(frameon=False, fontsize="small")


_CURVES = {"density": _draw_density, "tokens": _draw_tokens}


def save(report: dict[str, Any], path: str) -> None:
    """Chart a report, as `--json` writes it: a row per group, or per case if there is one group."""
    groups = by_group(report["results"])
    curves = [(draw, groups.pop(group)) for group, draw in _CURVES.items() if group in groups]
    rows = [(_GROUPS.get(group, group), results) for group, results in groups.items()]
    if len(rows) == 1:
        rows = [(result["name"], [result]) for result in rows[0][1]]
    panels = bool(rows) + len(curves)
    height = max(1.5 + 0.27 * len(rows), 4 if curves else 0)
    figure = Figure(figsize=(3 + 4 * panels, height), layout="constrained")
    axes = figure.subplots(1, panels, squeeze=False)[0]
    if rows:
        _draw_speeds(axes[0], rows)
    for ax, (draw, results) in zip(axes[bool(rows) :], curves, strict=True):
        draw(ax, results)
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
    caption = f"{report['hardware']}, threads: {report['threads']}"
    figure.supxlabel(caption, fontsize="small", color="#666666")
    figure.savefig(path, dpi=150, facecolor="white")
