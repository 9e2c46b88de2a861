"""NumPy's own installed tests of einsum, with ours in its place."""

import importlib.util
from xml.etree import ElementTree

import pytest
from isolated import python

# The tests that fail. docs/einsum-and-matmul.md gives the reasons.
EXCEPTIONS = {"test_einsum_0d_out", "test_output_order", "test_subscript_range"}

RUN = """
import numpy, pytest, tilemul
numpy.einsum = tilemul.einsum
pytest.main([{path!r}, "--junitxml", {folder!r} + "/report.xml", "-c", "/dev/null", "--noconftest",
             "-p", "no:cacheprovider", "--rootdir", {folder!r}])
"""


@pytest.mark.slow
def test_numpys_tests_of_einsum(tmp_path):
    try:
        path = importlib.util.find_spec("numpy._core.tests.test_einsum").origin
    except (ImportError, AttributeError):
        pytest.skip("this NumPy has no _core/tests")
    printout = python(RUN.format(path=path, folder=str(tmp_path)))
    cases = list(ElementTree.parse(tmp_path / "report.xml").iter("testcase"))
    assert len(cases) >= 75, printout
    # A case that failed, broke or was skipped has an element that says so.
    assert {case.get("name") for case in cases if len(case)} == EXCEPTIONS, printout
