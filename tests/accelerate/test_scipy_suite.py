"""SciPy's own installed tests of `sparse` and `sparse.linalg`, with the engine forced on.

`make scipy-suite` runs them all. This takes those that multiply most for their time.
"""

import os

from installed_tests import ACCELERATED, failures

SOLVERS = "_isolve.tests.test_lsmr", "_isolve.tests.test_minres", "tests.test_interface"
SLICE = "scipy.sparse.tests.test_base", *(f"scipy.sparse.linalg.{name}" for name in SOLVERS)
PRODUCTS = "not test_base or (CSR or CSC or BSR) and (matvec or matmat or matmul or test_pow)"


def test_under_accelerate(tmp_path):
    if os.environ.get("ALL_SCIPY_TESTS"):
        failed, printout = failures(tmp_path, ["scipy.sparse"], ACCELERATED, 5000)
    else:
        failed, printout = failures(tmp_path, SLICE, ACCELERATED, 100, "-k", PRODUCTS)
    assert not failed, printout
