"""Imports and includes run down the layers that docs/architecture.md lists, and form no cycle."""

import ast
import graphlib
import re
from pathlib import Path

import tilemul

PACKAGE = Path(tilemul.__file__).parent
CORE = Path(__file__).parents[1] / "core"

# From the bottom up. A module belongs to the longest name that it starts with.
PYTHON_LAYERS = """
    _native _system _patches _rules _einsum _tuning _ops _sparse _numpy _accelerate _config layouts
    __init__ dask
    torch._checks torch._library torch._backends torch._dispatch torch._ops torch._autocast
    torch._dense torch._convolution torch._sparse torch._structured torch._plans
    torch._transformers torch._weights torch._layers torch._fusion torch._training
    torch._models torch
    _bench _cli __main__
"""
CORE_LAYERS = "base platform microkernels plan threads operand output ops graph capi"


def module_of(path):
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts)


MODULES = {module_of(path): path for path in PACKAGE.rglob("*.py")}


def names_imported_by(path):
    """Wherever the statement stands: in a function, or under `if TYPE_CHECKING`."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def modules_imported_by(path):
    for name in names_imported_by(path):
        package, *parts = name.split(".")
        if package == "tilemul":  # its last part is a module, a package, or a member of either
            candidates = parts, [*parts, "__init__"], parts[:-1], [*parts[:-1], "__init__"]
            yield next(x for x in map(".".join, candidates) if x in MODULES or x == "_native")


IMPORTS = {module: set(modules_imported_by(path)) for module, path in MODULES.items()}


def upward(edges, layers):
    def height(name):
        matches = [layer for layer in layers if f"{name}.".startswith(f"{layer}.")]
        assert matches, f"{name} is in none of the layers"
        return layers.index(max(matches, key=len))

    return sorted((user, used) for user, used in edges if height(used) > height(user))


def test_imports_run_down():
    edges = [(module, used) for module in IMPORTS for used in IMPORTS[module]]
    assert len(edges) > len(MODULES)
    assert upward(edges, PYTHON_LAYERS.split()) == []


def test_imports_form_no_cycle():
    graphlib.TopologicalSorter(IMPORTS).prepare()  # or it raises, and lists the cycle


def test_includes_run_down():
    edges = [
        (".".join(path.relative_to(CORE).parts), header.replace("/", "."))
        for path in CORE.rglob("*")
        if path.suffix in (".h", ".cpp", ".inc", ".in")
        for header in re.findall(r'^ *# *include "(.+/.+)"', path.read_text(), re.MULTILINE)
    ]
    assert len(edges) > 100
    assert upward(edges, CORE_LAYERS.split()) == []


def test_only_platform_includes_an_operating_systems_headers():
    portable = (
        r"nanobind/.*|structmember\.h|numpy/.*|std\w+\.h|immintrin\.h|cpuid\.h|arm_neon\.h|simde/.*"
    )
    includes = [
        (path, header)
        for path in [*CORE.rglob("*"), *(CORE.parent / "binding").rglob("*")]
        if path.suffix in (".h", ".cpp")
        for header in re.findall(r"^ *# *include <(.+\.h)>", path.read_text(), re.MULTILINE)
    ]
    users = {path.parent for path, header in includes if not re.fullmatch(portable, header)}
    assert users == {CORE / "platform/posix", CORE / "platform/windows"}
