"""The Python blocks of each page run in order, as one program, and what it names exists."""

import importlib
import inspect
import re
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from isolated import python

from tilemul import _cli
from tilemul._bench._suites import SUITES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
SLOW_TO_START = {"torch", "distributed", "pyscf"}


def program(page):
    """The page with all but its code blanked, so that a traceback gives the page's own lines."""
    lines, is_code = [], False
    for line in page.read_text().splitlines():
        if line.startswith("```"):
            is_code = line == "```python"
        lines.append(line if is_code and not line.startswith("```") else "")
    return "\n".join(lines)


def imports(page):
    found = re.findall(r"^(?:import|from) (?:tilemul\.(?=torch|dask))?(\w+)", program(page), re.M)
    return set(found) - sys.stdlib_module_names


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(
            page, id=page.name, marks=[pytest.mark.slow] * bool(imports(page) & SLOW_TO_START)
        )
        for page in PAGES
        if program(page).strip()
    ],
)
def test_the_code_runs(page, tmp_path):
    if missing := [name for name in imports(page) if not find_spec(name)]:
        pytest.skip(f"needs {', '.join(missing)}")
    start = f"import os; os.chdir({str(tmp_path)!r})"
    run = f"exec(compile({program(page)!r}, {str(page)!r}, 'exec'))"
    python(f"{start}; {run}", TILEMUL_CACHE_DIR=str(tmp_path))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.S)
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", prose):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_commands_exist():
    text = "\n".join(page.read_text() for page in PAGES)
    scripts = re.findall(r"python ((?:benchmarks|examples)/\S+\.py)", text)
    commands = re.findall(r"(?:^|`)tilemul ((?:bench|tune|info|demo)[^`#\n]*)", text, re.M)
    assert scripts and commands
    assert [script for script in scripts if not (ROOT / script).exists()] == []
    for command in commands:
        options = _cli._parse(shlex.split(command))
        if options.command == "bench" and not re.search(r"\dx\d", command):
            assert set(options.what) <= set(SUITES), command


def test_one_table_has_every_environment_variable():
    sources = [x for top in ("src", "core", "binding") for x in (ROOT / top).rglob("*")]
    text = "".join(path.read_text() for path in sources if path.suffix in (".py", ".cpp"))
    read = set(re.findall(r'"((?:TILEMUL|OMP|OPENBLAS|XDG)_[A-Z_]+)"', text))
    table = (ROOT / "docs/tuning-and-threads.md").read_text().split("## Environment variables")[1]
    assert "TILEMUL_ISA" in read
    assert [name for name in read if f"`{name}`" not in table] == []


@pytest.mark.parametrize("part", ["", ".layouts", ".torch", ".dask"])
def test_every_public_name_has_a_docstring(part):
    if part in (".torch", ".dask"):
        pytest.importorskip(part[1:])
    module = importlib.import_module(f"tilemul{part}")
    things = [getattr(module, name) for name in module.__all__ if name != "__version__"]
    for kind in list(filter(inspect.isclass, things)):
        members = [getattr(kind, name) for name in vars(kind) if not name.startswith("_")]
        things += [x for x in members if callable(x) or isinstance(x, property)]
    assert [thing for thing in things if not inspect.getdoc(thing)] == []
