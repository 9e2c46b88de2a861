"""NumPy's own installed tests, with our einsum in the place of its own, and under `accelerate`."""

import pytest
from installed_tests import ACCELERATED, failures

pytestmark = pytest.mark.slow

REPLACED = "numpy.einsum = tilemul.einsum; run()"
FILES = [
    *(f"_core.tests.test_{x}" for x in ("einsum", "multiarray", "numeric", "regression", "ufunc")),
    *("_core.tests.test_overrides", "_core.tests.test_umath", "linalg.tests.test_linalg"),
    *("ma.tests.test_extras", "matrixlib.tests.test_defmatrix"),
]
MODULES = [f"numpy.{name}" for name in FILES]
PRODUCTS = "einsum or dot or matmul or inner or matvec or vecmat or Product or matrix_power"


def test_with_our_einsum(tmp_path):
    """docs/einsum-and-matmul.md gives the reasons for the exceptions."""
    failed, printout = failures(tmp_path, MODULES[:1], REPLACED, 75, "--noconftest")
    assert failed == {"test_einsum_0d_out", "test_output_order", "test_subscript_range"}, printout


def test_under_accelerate(tmp_path):
    options = "--noconftest", "-k", PRODUCTS
    failed, printout = failures(tmp_path, MODULES, ACCELERATED, 300, *options)
    assert not failed, printout
