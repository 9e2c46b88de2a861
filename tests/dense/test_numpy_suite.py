"""NumPy's own installed tests of einsum, with ours in its place."""

import importlib.util
import re

import pytest
from isolated import python

# The tests that fail. docs/einsum-and-matmul.md gives the reasons.
EXCEPTIONS = {"test_einsum_0d_out", "test_output_order", "test_subscript_range"}

RUN = """
import numpy, pytest, tilemul
numpy.einsum = tilemul.einsum
pytest.main([{path!r}, "-q", "-rf", "--tb=line", "-c", "/dev/null", "--noconftest",
             "-p", "no:cacheprovider", "--rootdir", {folder!r}])
"""


@pytest.mark.slow
def test_numpys_tests_of_einsum(tmp_path):
    try:
        path = importlib.util.find_spec("numpy._core.tests.test_einsum").origin
    except (ImportError, AttributeError):
        pytest.skip("this NumPy has no _core/tests")
    report = python(RUN.format(path=path, folder=str(tmp_path)))
    assert int(re.search(r"(\d+) passed", report)[1]) > 40, report
    assert set(re.findall(r"^FAILED \S*::(\w+)", report, re.MULTILINE)) <= EXCEPTIONS, report
