"""The kernels compile for real chips, to the instructions that they are written for."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu_tiles.py"
DTYPES = {80: ["float16", "float32"], 90: ["bfloat16", "tf32"]}
MULTIPLYING = {"gemm", "spmm", "sddmm", "forward", "backward"}
OTHERS = {"reduce", "add_segments", "block_norms", "list_tiles", "check_ends"}
# ptxas trades a few bytes for occupancy, and more in these. GELU's spills come after the loop.
MOST_SPILLED = {
    "gelu": 320,
    "cube of 1460": 128,
    "attention 64 layout": 160,
    "int8, 4096 rows": 128,
}
# These also load a bias, scales or masks, or have rows that are no whole vectors.
WITH_NARROW_LOADS = ("vocabulary", "gelu", "int8", "attention", "cube of 1460")


@pytest.fixture(scope="module")
def reports():
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    runs = [
        subprocess.Popen(
            [sys.executable, SCRIPT, "--quick", "--json", "--arch", str(arch), "--dtype", *dtypes],
            env=environment,
            stdout=subprocess.PIPE,
        )
        for arch, dtypes in DTYPES.items()
    ]
    outputs = [run.communicate()[0] for run in runs]
    assert [run.returncode for run in runs] == [0, 0]
    return [json.loads(line) for output in outputs for line in output.splitlines()]


def test_each_kernel_and_type_compiles_and_fits(reports):
    for dtype in DTYPES[80] + DTYPES[90]:
        assert {r["kernel"] for r in reports if r["dtype"] == dtype} == MULTIPLYING | OTHERS
    assert [r for r in reports if not r["fits"]] == []
    assert [r for r in reports if r["spilled"] > MOST_SPILLED.get(r["case"], 64)] == []


def test_products_use_tensor_cores_and_wide_loads(reports):
    for report in reports:
        if report["dtype"] == "float32":
            assert report["multiply"] == "fma", report  # no TF32 unless it is allowed
        elif report["kernel"] in MULTIPLYING and report["case"] != "scores":
            large = report["arch"] == 90 and int(report["tile"].split("x")[0]) >= 64
            assert report["multiply"] == ("wgmma" if large else "mma.sync"), report
            assert not report["serialised"], report
            if not report["case"].startswith(WITH_NARROW_LOADS):
                assert report["loads"] in (["async16"], ["tma"]), report
        elif report["kernel"] in ("reduce", "add_segments", "block_norms"):
            assert "vector16" in report["loads"], report
        if (
            report["kernel"] not in ("list_tiles", "check_ends")
            and report["case"] != "cube of 1460"
        ):
            assert {"tma", "async16", "vector16"} & set(report["loads"]), report


def test_the_assertion_on_offsets_is_compiled(reports):
    assert {r["kernel"] for r in reports if r["asserts"]} == {"check_ends"}


def test_awkward_shapes_keep_the_chip_busy(reports):
    hopper = {r["case"]: r for r in reports if r["dtype"] == "bfloat16"}
    assert (hopper["vocabulary"]["spilled"], hopper["vocabulary"]["stores"]) == (0, 16)
    assert hopper["cube of 1460"]["programs"] == 132
    assert (hopper["batched"]["loads"], hopper["batched"]["programs"]) == (["tma"], 132)
    assert hopper["block 32 crowded"]["tile"].split("x")[1] == "128"
