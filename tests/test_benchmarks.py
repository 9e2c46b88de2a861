"""The manual's figures are those of benchmarks/results.json."""

import importlib
import re
import shutil
import sys
from pathlib import Path

import pytest

import tilemul as tm

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT))

from benchmarks import manual, runner  # noqa: E402

REMEDY = "run `python -m benchmarks`"


def read(path):
    return path.read_text(encoding="utf-8")


def test_the_manual_is_what_the_results_generate():
    results = manual.load()
    pages = manual.pages(results)
    assert [path.name for path, text in pages.items() if read(path) != text] == [], REMEDY
    assert manual.stale_charts(results) == [], REMEDY


def test_each_section_stands_once_in_the_manual():
    results = manual.load()
    shown = [name for text in manual.pages(results).values() for name in manual.BLOCK.findall(text)]
    assert sorted(shown) == sorted([*runner.SECTIONS, "headlines"])
    assert set(results["sections"]) <= set(runner.SECTIONS)


def test_no_speed_up_is_typed_by_hand():
    for path, text in manual.pages(manual.load()).items():
        assert re.findall(r"\d\.\d+x\b", manual.BLOCK.sub("", text)) == [], path.name


@pytest.mark.slow
@pytest.mark.parametrize("module", runner.MODULES)
def test_the_sections_exist_and_give_their_method(module):
    for package in "dask", "scipy", "torch", "transformers", "triton":
        pytest.importorskip(package)
    sections = importlib.import_module(f"benchmarks.{module}")
    assert all(getattr(sections, name).__doc__ for name in runner.MODULES[module].split())


@pytest.fixture
def copy(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    for folder in "docs", "benchmarks":
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "README.md", tmp_path)
    monkeypatch.setattr(manual, "ROOT", tmp_path)
    return tmp_path


def test_a_run_replaces_that_of_its_section(copy):
    before = manual.load()["sections"]
    for hardware, speedup in ("6502", 7.77), ("Z80", 8.88):
        rows = [
            {"Program": name, "Speed-up": speedup, "Speed-up over the timeout": over_timeout}
            for name, over_timeout in [("DMRG, quimb", 6.66), ("A new one", 5.55)]
        ]
        run = {"hardware": hardware, "date": "1976-07-01", "versions": {"tilemul": "9.9"}}
        run |= {"method": "Once.", "rows": rows}
        manual.store("untuned", run)
    assert manual.load()["sections"] == before | {"untuned": run}
    assert manual.stale_charts(manual.load()) == ["whole"]
    manual.write()
    assert manual.stale_charts(manual.load()) == []
    readme, performance = read(copy / "README.md"), read(copy / "docs/performance.md")
    assert "7.77x" not in readme + performance
    assert re.search(r"not tuned for.*8\.88x.*5\.55-6\.66x", readme)
    assert "| A new one | 8.88x | 5.55x |" in performance
    assert "benchmarks untuned`: tilemul 9.9 on Z80, 1976-07-01. Once." in performance


def test_a_headline_without_rows_is_an_error():
    results = manual.load()
    results["sections"]["resnet"]["rows"] = []
    with pytest.raises(ValueError, match="no row of resnet"):
        manual.pages(results)


@pytest.mark.slow
def test_the_runner_measures_one_section(copy):
    runner.main(["threads"])
    run = manual.load()["sections"]["threads"]
    assert run["versions"]["tilemul"] == tm.__version__ and run["versions"]["numpy"]
    assert all(0 < row["Speed-up"][0] <= row["Speed-up"][1] for row in run["rows"])
    assert run["date"] in read(copy / "docs/performance.md")
