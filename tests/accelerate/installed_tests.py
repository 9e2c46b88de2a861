"""Runs a library's own installed tests in a fresh interpreter."""

import importlib.util
from xml.etree import ElementTree

import pytest
from isolated import python

_RUN = """
import os, numpy, pytest, tilemul
from profiles import calls_on_tilemul
from fuzz.accelerated import at_any_size

def run():
    pytest.main([*{arguments!r}, "--junitxml", {folder!r} + "/report.xml", "-q",
                 "-c", os.devnull, "-p", "no:cacheprovider", "--rootdir", {folder!r},
                 "--disable-warnings", "-m", "not slow and not xslow"])
"""
# The way to run them with the engine forced on. Past its first 128 calls, the profile only samples,
# and its count can be several times too low.
ACCELERATED = "with at_any_size() as handle: run()\nassert calls_on_tilemul(handle) > 100"


def failures(folder, modules, way, least_count, *options):
    """The names of the tests that fail, and what was printed. `way` is code that calls run()."""
    try:
        specs = [importlib.util.find_spec(name) for name in modules]
        paths = [(spec.submodule_search_locations or [spec.origin])[0] for spec in specs]
    except (ImportError, AttributeError):
        pytest.skip("this installation lacks these tests")
    printout = python(_RUN.format(arguments=[*paths, *options], folder=str(folder)) + way)
    cases = list(ElementTree.parse(folder / "report.xml").iter("testcase"))
    assert sum(case.find("skipped") is None for case in cases) >= least_count, printout
    failed = [case for case in cases if {x.tag for x in case} & {"failure", "error"}]
    return {case.get("name") for case in failed}, printout
