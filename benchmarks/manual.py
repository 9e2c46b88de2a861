"""results.json, and the tables and charts that the README and the manual get from it.

A section has one run for each processor, the newest first. A page shows it between the comments
`<!-- results: NAME -->` and `<!-- end -->`.
"""

import hashlib
import json
import re
from functools import partial
from pathlib import Path
from typing import Any

Run = dict[str, Any]
Results = dict[str, Any]

ROOT = Path(__file__).parents[1]
FORMAT_VERSION = 1
BLOCK = re.compile(r"<!-- results: (\w+) -->\n.*?<!-- end -->", re.S)
# Each image, and the sections whose newest runs it draws.
CHARTS = {
    "whole": ["programs", "models"],
    "peers": ["products"],
    "density": ["density"],
    "attention": ["tokens"],
}
# The README's table: the work, its baseline, a section, and a pattern for the names of its rows.
HEADLINES = [
    ("Unchanged PySCF, quimb and scikit-fem programs", "Plain `python`", "programs",
     "PySCF|quimb|scikit-fem"),
    ("Unchanged programs on sparse matrices", "Plain `python`", "programs", "sparse"),
    ("NumPy's and SciPy's filters", "The same", "filters", ""),
    ("Decoding with a small language model", "Eager PyTorch", "models", "SmolLM2: next token"),
    ('The same with `weights="int8"`', "Eager PyTorch in float32", "models",
     "SmolLM2 int8: next token"),
    ("Large batches through a dense model", "Eager PyTorch", "models", "encode 16x64"),
    ("ResNet-50", "ONNX Runtime", "resnet", ""),
    ("A training step with a tenth of the blocks", "`nn.Linear`", "training_step", "10%"),
    ("Windowed attention", "The best way in PyTorch", "attention", "window"),
    ("Causal attention", "The same", "attention", "causal"),
    ("SciPy's own sparse matrix times a vector", "Plain SciPy", "in_place", ""),
    ("The same, after `from_scipy`", "SciPy's CSR and BSR", "scipy", ""),
    ("Tensor contractions", "The fastest of NumPy, PyTorch and TBLIS", "products", "tccg|everyday"),
    ("Stacks of matrices", "The fastest of NumPy, PyTorch and a numba loop", "products", "stacks"),
    ("Large dense products", "The fastest of NumPy, PyTorch and ONNX Runtime", "products",
     "`large|`huge"),
    ("Layers of few rows", "ONNX Runtime, which packs its weights ahead", "products", "`rows"),
]  # fmt: skip


def load() -> Results:
    results = json.loads((ROOT / "benchmarks/results.json").read_text())
    if results["version"] != FORMAT_VERSION:
        raise ValueError(f"results.json has version {results['version']}, not {FORMAT_VERSION}")
    return results


def store(name: str, run: Run) -> None:
    """It replaces the section's run on the same hardware, and any that has no speed-up to add."""
    results = load()
    others = [
        x
        for x in results["sections"].get(name, [])
        if x["hardware"] != run["hardware"] and any(map(_is_speed_up, _headings(x)))
    ]
    results["sections"][name] = [run, *others]
    a_row_a_line = re.sub(r"\n {6,}|\n {5}(?=})", " ", json.dumps(results, indent=1))
    (ROOT / "benchmarks/results.json").write_text(f"{a_row_a_line}\n")


def _processor(results: Results, run: Run) -> str:
    return results["processors"].get(run["hardware"], run["hardware"])


def _by_name(run: Run) -> dict[str, dict[str, Any]]:
    return {next(iter(row.values())): row for row in run["rows"]}


def _is_speed_up(heading: str) -> bool:
    return "speed-up" in heading.lower()


def _cell(heading: str, value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    ends = dict.fromkeys(value if isinstance(value, list) else [value])
    return "-".join(f"{x:,}" for x in ends) + "x" * _is_speed_up(heading)


def _markdown(headings: list[str], rows: list[list[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _headings(run: Run) -> list[str]:
    """What a row has under "chart" is only drawn."""
    return list({key: None for row in run["rows"] for key in row if key != "chart"})


def _table(results: Results, runs: list[Run]) -> str:
    """All of the newest run, and the speed-ups of those on other processors."""
    columns = {}
    for run in runs:
        for heading in _headings(run)[1:]:
            if len(runs) > 1 and _is_speed_up(heading):
                columns[f"{heading} ({_processor(results, run)})"] = heading, _by_name(run)
            elif run is runs[0]:
                columns[heading] = heading, _by_name(run)
    rows = [
        [_cell("", name)]
        + [_cell(key, named.get(name, {}).get(key)) for key, named in columns.values()]
        for name in {name: None for run in runs for name in _by_name(run)}
    ]
    return _markdown([*_headings(runs[0])[:1], *columns], rows) if columns else ""


def _section(results: Results, name: str) -> str:
    command = f"`python -m benchmarks {name}`"
    if not (runs := results["sections"].get(name)):
        return f"No figures are stored yet; {command} measures them."
    sources = "; ".join(
        f"{_processor(results, x)}, {x['date']}{', carried over' * x.get('carried_over', False)}"
        for x in runs
    )
    parts = f"{command} ({sources}). {runs[0]['method']}", _table(results, runs)
    return "\n\n".join(filter(None, parts))


def _headlines(results: Results) -> str:
    found: list[dict[str, list[float]]] = [{} for _ in HEADLINES]
    for ranges, (_, _, section, pattern) in zip(found, HEADLINES, strict=True):
        for run in results["sections"][section]:
            rows = [row for name, row in _by_name(run).items() if re.search(pattern, name)]
            if figures := [row["Speed-up"] for row in rows if "Speed-up" in row]:
                ranges[_processor(results, run)] = [min(figures), max(figures)]
        if not ranges:
            raise ValueError(f"no row of {section} matches the headline's {pattern!r}")
    processors = sorted(set().union(*found))
    rows = [
        [work, *(_cell("Speed-up", ranges.get(x)) for x in processors), baseline]
        for ranges, (work, baseline, *_) in zip(found, HEADLINES, strict=True)
    ]
    return _markdown(["Work", *(f"On {x}" for x in processors), "Beside"], rows)


def pages(results: Results) -> dict[Path, str]:
    """The text that each page should have."""

    def block(match: re.Match[str]) -> str:
        text = _headlines(results) if match[1] == "headlines" else _section(results, match[1])
        return f"<!-- results: {match[1]} -->\n{text}\n<!-- end -->"

    paths = ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))
    return {path: BLOCK.sub(block, path.read_text()) for path in paths}


def _digest(results: Results, image: str) -> str:
    """An image carries this, since its pixels would differ between versions of matplotlib."""
    runs = [results["sections"][name][0] for name in CHARTS[image]]
    return hashlib.sha256(
        json.dumps([(x["hardware"], x["rows"]) for x in runs]).encode()
    ).hexdigest()


def stale_charts(results: Results) -> list[str]:
    return [
        image
        for image in CHARTS
        if _digest(results, image).encode() not in (ROOT / f"docs/images/{image}.png").read_bytes()
    ]


def _panel(name: str, run: Run, ax: Any) -> None:
    from tilemul._bench import _charts

    if name in ("density", "tokens"):
        getattr(_charts, f"draw_{name}")(ax, [row["chart"] for row in run["rows"]])
        return
    title, baseline = {
        "programs": ("NumPy programs under  python -m tilemul run", "plain python"),
        "models": ("PyTorch models after  tt.accelerate(model)", "eager PyTorch"),
        "products": ("", "the fastest peer"),
    }[name]
    speeds = {
        label.rpartition("`: ")[2]: row.get("chart", {}) | {"tilemul": row["Speed-up"]}
        for label, row in _by_name(run).items()
        if name != "products" or "Cases" in row
    }
    _charts.draw_bars(ax, dict(sorted(speeds.items(), key=lambda x: -x[1]["tilemul"])), baseline)
    ax.set_title(title, fontsize="medium", fontweight="bold", loc="right")


def write() -> None:
    from tilemul._bench import _charts

    results = load()
    for path, text in pages(results).items():
        path.write_text(text)
    for image in stale_charts(results):
        runs = {name: results["sections"][name][0] for name in CHARTS[image]}
        sources = {f"{_processor(results, x)}, threads: {x['threads']}": 0 for x in runs.values()}
        figure = _charts.figure_of([partial(_panel, *x) for x in runs.items()], "; ".join(sources))
        stamp = {"Comment": _digest(results, image)}
        figure.savefig(ROOT / f"docs/images/{image}.png", dpi=130, metadata=stamp)
