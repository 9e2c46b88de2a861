"""The Python blocks of each page run in order, as one program, and what it names exists."""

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
PAGES = [ROOT / f"{name}.md" for name in ("README", "CONTRIBUTING", "CHANGELOG")]
PAGES += sorted((ROOT / "docs").rglob("*.md"))
SLOW_TO_START = {"torch", "distributed", "pyscf"}


def read(path):
    return path.read_text(encoding="utf-8")


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def program(page):
    """The page with all but its code blanked, so that a traceback gives the page's own lines."""
    lines, is_code = [], False
    for line in read(page).splitlines():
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
            page, id=name_of(page), marks=[pytest.mark.slow] * bool(imports(page) & SLOW_TO_START)
        )
        for page in PAGES
        if program(page).strip()
    ],
)
def test_the_code_runs(page, tmp_path):
    if missing := [name for name in imports(page) if not find_spec(name)]:
        pytest.skip(f"needs {', '.join(missing)}")
    source = tmp_path / "page.txt"  # a page may be too long for a command line on Windows
    source.write_text(program(page), encoding="utf-8")
    start = f"import os, pathlib; os.chdir({str(tmp_path)!r})"
    run = f"exec(compile(pathlib.Path('page.txt').read_bytes(), {str(page)!r}, 'exec'))"
    python(f"{start}; {run}", TILEMUL_CACHE_DIR=str(tmp_path))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", read(page), flags=re.S), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", read(page), flags=re.S)
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_commands_exist():
    text = "\n".join(read(page) for page in PAGES)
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
    text = "".join(read(path) for path in sources if path.suffix in (".py", ".cpp"))
    names = set(re.findall(r'"((?:TILEMUL|OMP|OPENBLAS|XDG)_[A-Z_]+)"', text))
    table = read(ROOT / "docs/tuning-and-threads.md").split("## Environment variables")[1]
    assert "TILEMUL_ISA" in names
    assert [name for name in names if f"`{name}`" not in table] == []


def test_the_reference_has_every_command():
    commands = re.search(r"{(.*?)}", _cli._parser().format_usage())[1].split(",")
    assert re.findall(r"<!-- help: (\w+) -->", read(ROOT / "docs/reference/cli.md")) == commands
