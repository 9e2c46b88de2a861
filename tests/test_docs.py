"""The Python blocks of each page run in order, as one program, and its links lead somewhere.

A block is left out if the line before it is `<!-- not run: REASON -->`.
"""

import re
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from isolated import python

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SLOW_TO_START = {"torch", "distributed", "pyscf"}


def program(page):
    """The page with all but its code blanked, so that a traceback gives the page's own lines."""
    lines, is_code, previous = [], False, ""
    for line in page.read_text().splitlines():
        if line.startswith("```"):
            is_code = line == "```python" and not previous.startswith("<!-- not run:")
        lines.append(line if is_code and not line.startswith("```") else "")
        previous = line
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.S)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
