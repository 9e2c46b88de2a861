"""Each public name describes its arguments, has an example that runs, and is in the reference."""

import doctest
import importlib
import inspect
import os
import re
import tempfile
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

import pytest
from isolated import isolated

REFERENCE = Path(__file__).parents[1] / "docs/reference"
OPTIONAL = "torch", "scipy", "matplotlib"  # an example that names one runs only if it is there
# Each public module, and the classes of what it returns, which users do not construct.
MODULES = {
    "tilemul": ["_accelerate._handle.Handle", "_numpy._plan.Plan", "_numpy._recording.Temporary"],
    "tilemul.layouts": [],
    "tilemul.dask": [],
    "tilemul.torch": ["_plans.Plan"],
}


def load(module):
    if module in ("tilemul.torch", "tilemul.dask"):
        pytest.importorskip(module.partition(".")[2])
    return importlib.import_module(module)


def exported(module):
    things = {name: getattr(load(module), name) for name in load(module).__all__}
    return {name: thing for name, thing in things.items() if callable(thing)}


def returned(module):
    paths = {name: f"{module}.{name}".rsplit(".", 1) for name in MODULES[module]}
    return {name: getattr(importlib.import_module(x), y) for name, (x, y) in paths.items()}


def members(kind):
    """Its methods and properties, with those that it inherits from tilemul's own classes."""
    for base in reversed(kind.__mro__):
        for name, member in vars(base).items() if base.__module__.startswith("tilemul") else ():
            is_public = not name.startswith("_") or name == "__call__"
            if is_public and (inspect.isroutine(member) or is_property(member)):
                yield name, getattr(kind, name)


def is_property(thing):
    return isinstance(thing, property | cached_property)


def public(module):
    things = exported(module) | returned(module)
    for name, kind in things.copy().items():
        if inspect.isclass(kind):
            things |= {f"{name}.{key}": member for key, member in members(kind)}
    return things


def docstring(thing):
    """Its own, and not one that is inherited. A class's includes that of its constructor."""
    parts = [thing, vars(thing).get("__init__")] if inspect.isclass(thing) else [thing]
    return "\n\n".join(inspect.cleandoc(x.__doc__) for x in parts if x and x.__doc__)


def undescribed(thing):
    section = "".join(re.findall(r"^Args:\n((?: .*\n|\n)*)", f"{docstring(thing)}\n", re.M))
    described = re.findall(r"^    \*{0,2}(\w+)(?: \(.*\))?:\s+\S", section, re.M)
    return [x for x in inspect.signature(thing).parameters if x not in ("self", *described)]


@pytest.mark.parametrize("module", MODULES)
def test_every_name_describes_its_arguments_and_has_an_example(module):
    faults = []
    for name, thing in public(module).items():
        if not docstring(thing):
            faults.append(f"{name} has no docstring")
        elif not is_property(thing) and name not in MODULES[module]:
            faults += [f"{name} does not describe {x}" for x in undescribed(thing)]
            faults += [f"{name} has no example"] * (">>> " not in docstring(thing))
    assert not faults, "\n".join(faults)


def run_examples(module, folder):
    aliases = {"np": "numpy", "tm": "tilemul"}
    if module == "tilemul.torch":
        aliases |= {"torch": "torch", "tt": module}
    names = {alias: importlib.import_module(name) for alias, name in aliases.items()}
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for name, thing in ({"": load(module)} | public(module)).items():
        if not all(find_spec(x) for x in OPTIONAL if x in docstring(thing).partition(">>>")[2]):
            continue
        os.chdir(tempfile.mkdtemp(dir=folder))
        parse = doctest.DocTestParser().get_doctest
        runner.run(parse(docstring(thing), names, f"{module}.{name}", None, None))
    assert runner.tries and not runner.failures


@pytest.mark.parametrize(
    "module", [pytest.param(x, marks=[pytest.mark.slow] * ("torch" in x)) for x in MODULES]
)
def test_the_examples_run(module, tmp_path):
    """In a new process, as they tune products and patch libraries."""
    load(module)
    isolated(run_examples, module, str(tmp_path), TILEMUL_CACHE_DIR=str(tmp_path))


@pytest.mark.parametrize("module", MODULES)
def test_the_reference_has_every_name_once(module):
    text = "\n".join(page.read_text(encoding="utf-8") for page in REFERENCE.glob("*.md"))
    shown = re.findall(r"^::: (\S+)$", text, re.M)
    names = [f"{module}.{name}" for name in [*exported(module), *MODULES[module]]]
    assert [name for name in names if shown.count(name) != 1] == []
