"""The kernels compile for real chips, to the instructions that they are written for."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu_tiles.py"


@pytest.fixture(scope="module")
def reports():
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    dtypes = ["--dtype", "bfloat16", "float16", "float32"]
    command = [sys.executable, SCRIPT, "--quick", "--json", *dtypes]
    runs = [
        subprocess.Popen([*command, "--arch", arch], env=environment, stdout=subprocess.PIPE)
        for arch in ("80", "90")
    ]
    outputs = [run.communicate()[0] for run in runs]
    assert [run.returncode for run in runs] == [0, 0]
    return [json.loads(line) for output in outputs for line in output.splitlines()]


def test_each_kernel_and_type_compiles_and_fits(reports):
    kernels = {"gemm", "reduce", "apply", "join", "sampled", "norms"}
    for arch in (80, 90):
        for dtype in ("bfloat16", "float16", "float32"):
            assert {
                r["kernel"] for r in reports if (r["arch"], r["dtype"]) == (arch, dtype)
            } == kernels
    assert [r for r in reports if not r["fits"]] == []
    assert [r for r in reports if r["spilled"] > 64] == []  # ptxas trades a few bytes for occupancy


def test_half_precision_uses_tensor_cores_and_wide_loads(reports):
    for report in reports:
        if report["dtype"] == "float32":
            assert report["multiply"] == "fma", report  # no TF32 unless it is allowed
        elif report["kernel"] in ("gemm", "apply", "sampled"):
            large = report["arch"] == 90 and int(report["tile"].split("x")[0]) >= 64
            assert report["multiply"] == ("wgmma" if large else "mma.sync"), report
            assert report["loads"] in (["async16"], ["tma"]), report
        else:
            assert "vector16" in report["loads"], report
