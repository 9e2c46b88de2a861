"""Draw the README's chart from what programs.py and models.py wrote with --json.

python benchmarks/chart.py programs.json models.json docs/images/whole.png
"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

from tilemul._bench import _cpu

TIMES = "\N{MULTIPLICATION SIGN}"
PANELS = [
    ("NumPy programs under  python -m tilemul run", "speed over plain python"),
    ("PyTorch models after  tt.accelerate(model)", "speed over eager PyTorch"),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in "programs", "models", "image":
        parser.add_argument(name, type=Path)
    options = parser.parse_args()
    figure = Figure(figsize=(11.5, 4.2), layout="constrained")
    paths = options.programs, options.models
    for ax, path, (title, baseline) in zip(figure.subplots(1, 2), paths, PANELS, strict=True):
        speedups = json.loads(path.read_text())
        names = sorted(speedups, key=speedups.get)
        bars = ax.barh(names, [speedups[name] - 1 for name in names], 0.66, 1, color="#174ea6")
        for bar, name in zip(bars, names, strict=True):
            end = max(speedups[name], 1), bar.get_center()[1]
            text = f"{speedups[name]:.2f}{TIMES}"
            ax.annotate(text, end, (5, 0), textcoords="offset points", va="center")
        ax.axvline(1, color="#333333", linewidth=0.8, linestyle="--")
        most = max(speedups.values())
        ticks = [x for x in (1, 2, 5, 10, 20, 50) if x < most]
        ax.set(xscale="log", xlim=(0.8, most**1.25), xlabel=baseline)
        ax.set_xticks(ticks, [f"{x}{TIMES}" for x in ticks])
        ax.set_title(title, fontsize="medium", fontweight="bold", loc="right")
        ax.minorticks_off()
        ax.tick_params(axis="y", length=0)
        ax.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(_cpu.describe(), fontsize="small", color="#666666")
    figure.savefig(options.image, dpi=130, facecolor="white")


if __name__ == "__main__":
    main()
