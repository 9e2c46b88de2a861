"""libtilemul_cuda, on a GPU or with a stand-in driver. `bash .ci/run cuda` builds and runs it."""

import ctypes
import itertools
import os
import random
import re
import subprocess
from pathlib import Path

import pytest
import stand_in
import torch

from tilemul.torch._backends.triton import _chips, _tiles

if "TILEMUL_CUDA_BUILD" not in os.environ:
    pytest.skip("TILEMUL_CUDA_BUILD names no folder with the library", allow_module_level=True)

ROOT, BUILD = Path(__file__).parents[2], Path(os.environ["TILEMUL_CUDA_BUILD"])
ON_GPU = torch.cuda.is_available()
CODES = {torch.float32: 1, torch.float16: 5, torch.bfloat16: 6}
ROW_MAJOR, COLUMN_MAJOR, PLAIN, TRANSPOSED, CONJUGATED = 101, 102, 111, 112, 113
INVALID, NO_DRIVER, NO_CONTEXT, UNSUPPORTED, DRIVER_ERROR = 1, 64, 65, 66, 67
needs_stand_in = pytest.mark.skipif(ON_GPU, reason="the real driver is loaded")


class Scalar(ctypes.Structure):
    _fields_ = ("real", ctypes.c_double), ("imag", ctypes.c_double)


LIBRARY = ctypes.CDLL(BUILD / "libtilemul_cuda.so")
LIBRARY.tilemul_last_error.restype = ctypes.c_char_p
INT, SIZE, POINTER = ctypes.c_int32, ctypes.c_int64, ctypes.c_void_p
DEFAULTS = {
    **{"dtype": (INT, 5), "order": (INT, ROW_MAJOR), "op_a": (INT, PLAIN), "op_b": (INT, PLAIN)},
    **{"m": (SIZE, 64), "n": (SIZE, 64), "k": (SIZE, 64), "alpha": (Scalar, Scalar(1))},
    **{"a": (POINTER, 1024), "lda": (SIZE, 64), "b": (POINTER, 2048), "ldb": (SIZE, 64)},
    **{"beta": (Scalar, Scalar(0)), "c": (POINTER, 4096), "ldc": (SIZE, 64)},
    **{"stream": (POINTER, None), "candidate": (INT, -1)},
}
LIBRARY.tilemul_cuda_gemm.argtypes = [kind for kind, _ in DEFAULTS.values()]


def gemm(**given):
    """The status, and any message."""
    status = LIBRARY.tilemul_cuda_gemm(*(given.get(x, y) for x, (_, y) in DEFAULTS.items()))
    return status, LIBRARY.tilemul_last_error().decode() if status else ""


def count_candidates(dtype):
    count = INT()
    assert LIBRARY.tilemul_cuda_gemm_count_candidates(CODES[dtype], ctypes.byref(count)) == 0
    return count.value


@pytest.fixture(scope="module")
def loaded_driver(tmp_path_factory):
    return None if ON_GPU else stand_in.Driver(BUILD / "kernels", tmp_path_factory.mktemp("cuda"))


@pytest.fixture(autouse=True)
def driver(loaded_driver):
    if loaded_driver:
        loaded_driver.reset()
    yield loaded_driver
    if loaded_driver and loaded_driver.errors:
        raise loaded_driver.errors[0]


@pytest.fixture
def multiply(draw, check):
    """Checks one product, and all memory around c. `flaws` are added to the named arguments."""

    def multiply(dtype, order, ops, sides, candidate=-1, beta=-1, flaws=()):
        given, views = dict(zip("mnk", sides, strict=True)), []
        for name, (rows, cols), op in zip("abc", ("mk", "kn", "mn"), (*ops, PLAIN), strict=True):
            is_by_rows = (order == ROW_MAJOR) == (op == PLAIN)
            shape = (given[rows], given[cols])[:: 1 if is_by_rows else -1]
            leading = -(-shape[1] // 8) * 8 + 8 + (f"ld{name}" in flaws)
            buffer = draw(shape[0] * leading + 16, dtype=dtype).fill_(torch.nan)
            start = 8 + (name in flaws)
            view = buffer.as_strided(shape, (leading, 1), start)
            if beta or name != "c":
                view.copy_(draw(*shape))
            views.append(view if is_by_rows else view.T)
            given |= {name: buffer[start:].data_ptr(), f"ld{name}": leading}
        a, b, c = views
        expected = buffer.double()
        inside = expected.as_strided(c.shape, c.stride(), c.storage_offset())
        inside.copy_(0.5 * a.double() @ b.double() + (beta and beta * c.double()))
        given |= {"op_a": ops[0], "op_b": ops[1], "alpha": Scalar(0.5), "beta": Scalar(beta)}
        assert gemm(dtype=CODES[dtype], order=order, candidate=candidate, **given) == (0, "")
        check(buffer.nan_to_num(0.125), expected.nan_to_num(0.125))

    return multiply


@pytest.mark.parametrize("major", [None] if ON_GPU else [8, 9])
@pytest.mark.parametrize("dtype", CODES)
@pytest.mark.parametrize("is_aligned", [True, False])
def test_every_kernel(driver, multiply, major, dtype, is_aligned):
    if driver:
        driver.set(major=major)
    count, rng = count_candidates(dtype), random.Random(0)
    for candidate, *ops in itertools.product(range(count), *[(PLAIN, TRANSPOSED)] * 2):
        sides = (4104, 4120, 4136) if ON_GPU else ((24, 72, 72, 136)[candidate], 72, 24)
        sides = [side - (not is_aligned) for side in sides]
        multiply(dtype, ROW_MAJOR, ops, sides, candidate, beta=rng.choice([0, 1, -2]))
    if driver:
        assert {launch.moves_vectors for launch in driver.launches} == {is_aligned}
        assert len({launch.tile for launch in driver.launches}) >= count - (not is_aligned)


@pytest.mark.parametrize("seed", range(30))
def test_random_products(multiply, seed):
    rng = random.Random(seed)
    dtype, order = rng.choice(list(CODES)), rng.choice([ROW_MAJOR, COLUMN_MAJOR])
    ops = rng.choices([PLAIN, PLAIN, TRANSPOSED, CONJUGATED], k=2)
    sides = [rng.choice([0, 1, 7, 8, 40, 40, 136, 136, 264]) for _ in "mnk"]
    candidate, beta = rng.randrange(-1, count_candidates(dtype)), rng.choice([0, 1, -2])
    multiply(dtype, order, ops, sides, candidate, beta)


@pytest.mark.parametrize("order", [ROW_MAJOR, COLUMN_MAJOR])
@pytest.mark.parametrize("flaw", [None, "a", "b", "c", "lda", "ldb", "ldc", "m", "n", "k"])
def test_one_misalignment_rules_vectors_out(driver, multiply, order, flaw):
    multiply(torch.float16, order, (PLAIN, PLAIN), [16 + (x == flaw) for x in "mnk"], flaws=[flaw])
    if driver:
        is_harmless = flaw in (None, "m" if order == ROW_MAJOR else "n")
        assert [launch.moves_vectors for launch in driver.launches] == [is_harmless]


def test_offsets_beyond_32_bits(draw, check):
    b, c = draw(16, 24), draw(10, 24)
    a = b.new_empty(2**31 + 2**28 + 16).as_strided((10, 16), (2**28, 1)).copy_(draw(10, 16))
    pointers = {name: x.data_ptr() for name, x in zip("abc", (a, b, c), strict=True)}
    assert gemm(m=10, n=24, k=16, lda=2**28, ldb=24, ldc=24, **pointers) == (0, "")
    check(c, a.double() @ b.double())


@needs_stand_in
@pytest.mark.parametrize("capability", [89, 90])
def test_the_rule_is_the_package_s(driver, capability):
    chip, driver.replays = _chips.CHIPS[capability], False
    driver.set(major=capability // 10, multiprocessors=chip.multiprocessors)
    for candidate in range(count_candidates(torch.float16)):
        gemm(candidate=candidate)
    offered = [launch.tile for launch in driver.launches]
    for m, n, k in itertools.product([128, 200, 1024, 8192], [64, 1024, 8192], [512, 4096]):
        assert gemm(m=m, n=n, k=k, lda=k, ldb=n, ldc=n, stream=77) == (0, "")
        ranked = _tiles.candidates(_tiles.Shape(1, m, n, k, 2, "half"), chip)
        whole = [(x.rows, x.cols) for x in ranked if (x.kernel, x.splits) == ("gemm", 1)]
        tile, stream = driver.launches[-1].tile, driver.launches[-1].stream
        assert (tile, stream) == (next(x for x in whole if x in offered), 77)
    chosen = {launch.tile for launch in driver.launches[len(offered) :]}
    assert len(chosen) >= len(offered) - 1


@needs_stand_in
def test_a_kernel_is_loaded_once_and_prepared_for_each_device(driver):
    driver.replays = False
    assert gemm(candidate=3) == (0, "")
    loads = driver.get("loads")
    driver.set(device=1)
    assert gemm(candidate=3) == (0, "")
    assert (driver.get("loads"), len(driver.launches)) == (loads, 2)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"candidate": 4}, "candidate is 4, but must be from -1 to 3"),
        ({"candidate": -2}, "candidate is -2"),
        ({"dtype": 2}, "takes float16, bfloat16 and float32, not float64"),
        ({"dtype": 99}, "no tilemul_dtype"),
        ({"order": 0}, "no tilemul_order"),
        ({"op_b": 0}, "op_b is 0"),
        ({"k": -1}, "k is negative"),
        ({"lda": 63}, "lda is 63, but must be at least 64"),
        ({"b": None}, "b is NULL"),
        ({"c": 1024}, "c overlaps a"),
        ({"b": 2049}, "b is not aligned"),
        ({"alpha": Scalar(1, 1)}, "alpha has an imaginary part"),
        ({"m": 2**26, "n": 2**26, "ldb": 2**26, "ldc": 2**26}, "too many for one launch"),
    ],
)
def test_bad_arguments(draw, driver, given, message):
    draw(1)  # which makes a context
    status, text = gemm(**given)
    assert status == INVALID
    assert message in text
    assert not (driver and driver.launches)


@needs_stand_in
@pytest.mark.parametrize(
    ("state", "status", "message"),
    [
        ({"context_result": 3}, NO_CONTEXT, "no CUDA context"),
        ({"context_result": 201}, NO_CONTEXT, "no CUDA context"),
        ({"context_result": 2}, DRIVER_ERROR, "context's device: out of memory"),
        ({"context_result": 700}, DRIVER_ERROR, "context's device: 700"),
        ({"major": 7, "minor": 5}, UNSUPPORTED, "capability 7.5"),
        ({"major": 10}, UNSUPPORTED, "capability 10.0"),
    ],
)
def test_what_the_machine_lacks(driver, state, status, message):
    driver.set(**state)
    found, text = gemm()
    assert (found, driver.launches) == (status, [])
    assert message in text


def test_every_kernel_is_assembled_for_cuda_12():
    """CUDA 13 writes version 8 of the ABI into the ELF header, which older drivers refuse."""
    images = [path.read_bytes() for path in (BUILD / "kernels").glob("*.cubin")]
    assert {image[8] for image in images} == {7}


def compiled(folder, source, *flags):
    includes = [f"-I{ROOT / x}/include" for x in ("cuda", "core/capi")]
    libraries = [BUILD / "libtilemul_cuda.so", BUILD.parent / "core/libtilemul.so"]
    paths = [f"-Wl,-rpath,{x.parent}" for x in libraries]
    warnings = ["-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]
    command = ["cc", *warnings, *includes, source, "-o", folder / "program", *libraries, *paths]
    subprocess.run([*command, *flags], check=True)
    return folder / "program"


@needs_stand_in
def test_a_missing_driver_is_a_status(tmp_path):
    (source,) = re.findall(r"```c\n(.*?)```", (ROOT / "docs/gpu.md").read_text(), re.S)
    main = "int main(void) { return multiply(1, 1, 1, (void*)16, (void*)32, (void*)48, NULL); }\n"
    (tmp_path / "manual.c").write_text(source + main)
    (tmp_path / "libcuda.so.1").touch()  # which hides any other
    program = compiled(tmp_path, tmp_path / "manual.c")
    result = subprocess.run([program], capture_output=True, env={"LD_LIBRARY_PATH": tmp_path})
    assert result.returncode == NO_DRIVER
    assert b"no driver for CUDA 12 or later" in result.stderr


def test_the_example(driver, tmp_path, capfd):
    source, flags = ROOT / "examples/cuda_gemm.c", ["-isystem", stand_in.DRIVER_HEADERS]
    if ON_GPU:
        from triton.backends.nvidia.driver import libcuda_dirs

        flags += [*(f"-L{x}" for x in libcuda_dirs()), "-l:libcuda.so.1"]
        assert subprocess.call([compiled(tmp_path, source, *flags)]) == 0
    else:  # in this process, which has the interpreter
        program = ctypes.CDLL(compiled(tmp_path, source, *flags, "-shared", "-fPIC", driver.path))
        assert program.main() == 0
        program.fflush(None)
    assert capfd.readouterr().out.count(": 0 wrong") == 4


def test_every_function_is_in_the_manual():
    header, manual = (ROOT / x for x in ("cuda/include/tilemul_cuda.h", "docs/gpu.md"))
    names = set(re.findall(r"tilemul_cuda_\w+|TILEMUL_CUDA_\w\w+", header.read_text()))
    assert len(names) == 6
    assert [name for name in names if f"`{name}`" not in manual.read_text()] == []
