"""results.json, and the tables and charts that the README and the manual get from it.

Each section has one run. A page shows it between the comments `<!-- results: NAME -->` and
`<!-- end -->`.
"""

import hashlib
import json
import re
from functools import partial
from pathlib import Path
from typing import Any

Row = dict[str, Any]
Run = dict[str, Any]
Results = dict[str, Any]

ROOT = Path(__file__).parents[1]
FORMAT_VERSION = 2
BLOCK = re.compile(r"<!-- results: (\w+) -->\n.*?<!-- end -->", re.S)
# Each image, and the sections that it draws.
CHARTS = {
    "whole": ["untuned", "models"],
    "peers": ["products"],
    "density": ["density"],
    "attention": ["tokens"],
}

# A baseline is a name, and a column of speed-ups or two columns of times to divide.
PYTHON = ("plain `python`", "Speed-up")
TIMEOUT = ("`python` with the timeout", "Speed-up over the timeout")
EAGER = ("eager PyTorch", "Speed-up")
EAGER_TIMES = ("eager PyTorch", "Eager, ms", "tilemul, ms")
ONNX = ("ONNX Runtime", "Speed-up")
PEERS = ("the fastest other library", "Speed-up")
# The README's table: the work, a section, a pattern for the names of its rows, and two baselines.
HEADLINES = [
    ("Everyday programs that it was not tuned for", "untuned", "", PYTHON, TIMEOUT),
    ("Programs that guided its tuning: PySCF, quimb, scikit-fem and others", "programs", "",
     PYTHON, TIMEOUT),
    ("Language models: prompts and decoding", "models", r"^\w+: (prompt|next)", EAGER, None),
    ('Language models with `weights="int8"`', "models", "int8", ("eager float32", "Speed-up"),
     None),
    ("Training steps of transformers", "models", "train", EAGER, None),
    ("Text and image encoders", "onnx_runtime", "float32", EAGER_TIMES, ONNX),
    ('Encoders with `weights="int8"`', "onnx_runtime", "int8",
     ("eager float32", *EAGER_TIMES[1:]), ("ONNX Runtime's int8", "Speed-up")),
    ("ResNet-50", "resnet", "", EAGER_TIMES, ONNX),
    ("Large dense products, on average", "products", "`large|`huge", None, PEERS),
    ("One layer of few rows, with its weights in the cache", "orders", "", None,
     (PEERS[0], "Speed-up of `x @ W.T`")),
    ("`tt.matmul` of 8x8 tensors", "tensors", "^`matmul`$",
     ("eager PyTorch", "PyTorch", "tilemul"), None),
]  # fmt: skip


def load() -> Results:
    results = json.loads((ROOT / "benchmarks/results.json").read_text(encoding="utf-8"))
    if results["version"] != FORMAT_VERSION:
        raise ValueError(f"results.json has version {results['version']}, not {FORMAT_VERSION}")
    return results


def store(name: str, run: Run) -> None:
    """It replaces the section's run."""
    results = load()
    results["sections"][name] = run
    a_row_a_line = re.sub(r"\n {5,}|\n {4}(?=})", " ", json.dumps(results, indent=1))
    (ROOT / "benchmarks/results.json").write_text(f"{a_row_a_line}\n", encoding="utf-8")


def _conditions(results: Results, *runs: Run) -> str:
    def listed(values: list[str]) -> str:
        return " and ".join(sorted(set(values)))

    version = listed([x["versions"]["tilemul"] for x in runs])
    hardware = listed([results["processors"].get(x["hardware"], x["hardware"]) for x in runs])
    dates = sorted(x["date"] for x in runs)
    return f"tilemul {version} on {hardware}, {' to '.join(sorted({dates[0], dates[-1]}))}"


def _by_name(run: Run) -> dict[str, Row]:
    return {next(iter(row.values())): row for row in run["rows"]}


def _cell(heading: str, value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    ends = dict.fromkeys(value if isinstance(value, list) else [value])
    return "-".join(f"{x:,}" for x in ends) + "x" * ("speed-up" in heading.lower())


def _markdown(headings: list[str], rows: list[list[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _section(results: Results, name: str) -> str:
    """A table and its caption. What a row has under "chart" is only drawn."""
    command = f"`python -m benchmarks {name}`"
    if not (run := results["sections"].get(name)):
        return f"No figures are stored yet; {command} measures them."
    caption = f"*{command}: {_conditions(results, run)}. {run['method']}*"
    headings = list({key: None for row in run["rows"] for key in row if key != "chart"})
    rows = [[_cell(key, row.get(key)) for key in headings] for row in run["rows"]]
    return f"{_markdown(headings, rows)}\n\n{caption}" if len(headings) > 1 else caption


def _speed_ups(rows: list[Row], baseline: str, column: str, divisor: str | None = None) -> str:
    figures = [row[column] / row[divisor] if divisor else row[column] for row in rows]
    ends = dict.fromkeys(f"{x:.{1 + (x < 10)}f}" for x in (min(figures), max(figures)))
    return f"**{'-'.join(ends)}x** over {baseline}"


def _headlines(results: Results) -> str:
    lines, runs = [], results["sections"]
    for work, section, pattern, *baselines in HEADLINES:
        rows = [row for name, row in _by_name(runs[section]).items() if re.search(pattern, name)]
        if not rows:
            raise ValueError(f"no row of {section} matches the headline's {pattern!r}")
        lines.append([work, *(_speed_ups(rows, *x) if x else "" for x in baselines)])
    table = _markdown(["Work", "Speed-up", "Beside a stronger baseline"], lines)
    used = {section: runs[section] for _, section, *_ in HEADLINES}
    command = f"`python -m benchmarks {' '.join(used)}`"
    return f"{table}\n\n*{command}: {_conditions(results, *used.values())}.*"


def pages(results: Results) -> dict[Path, str]:
    """The text that each page should have."""

    def block(match: re.Match[str]) -> str:
        text = _headlines(results) if match[1] == "headlines" else _section(results, match[1])
        return f"<!-- results: {match[1]} -->\n{text}\n<!-- end -->"

    paths = ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))
    return {path: BLOCK.sub(block, path.read_text(encoding="utf-8")) for path in paths}


def _digest(results: Results, image: str) -> str:
    """An image carries this, since its pixels would differ between versions of matplotlib."""
    runs = [results["sections"][name] for name in CHARTS[image]]
    drawn = _conditions(results, *runs), [x["rows"] for x in runs]
    return hashlib.sha256(json.dumps(drawn).encode()).hexdigest()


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
        "untuned": ("Untuned programs under  tilemul run", "plain python"),
        "models": ("PyTorch models after  tt.accelerate(model)", "eager PyTorch"),
        "products": ("", "the fastest peer"),
    }[name]
    speeds = {
        label.rpartition("`: ")[2].replace("`", ""): row.get("chart", {})
        | {"tilemul": row["Speed-up"]}
        for label, row in _by_name(run).items()
        if name != "products" or "Cases" in row
    }
    _charts.draw_bars(ax, dict(sorted(speeds.items(), key=lambda x: -x[1]["tilemul"])), baseline)
    ax.set_title(title, fontsize="medium", fontweight="bold", loc="right")


def write() -> None:
    from tilemul._bench import _charts

    results = load()
    for path, text in pages(results).items():
        if text != path.read_text(encoding="utf-8"):
            path.write_text(text, encoding="utf-8")
    for image in stale_charts(results):
        runs = {name: results["sections"][name] for name in CHARTS[image]}
        caption = _conditions(results, *runs.values())
        figure = _charts.figure_of([partial(_panel, *x) for x in runs.items()], caption)
        stamp = {"Comment": _digest(results, image)}
        figure.savefig(ROOT / f"docs/images/{image}.png", dpi=130, metadata=stamp)
