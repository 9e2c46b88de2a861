"""The C library as the package ships it. tests/native tests what it computes."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tilemul as tm

ROOT = Path(__file__).parents[1]
HEADER = Path(tm.get_include(), "tilemul.h")
SUFFIX = {"darwin": "dylib", "win32": "dll"}.get(sys.platform, "so")
LIBRARY = os.path.join(tm.get_library_dir(), f"libtilemul.{SUFFIX}")

needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")


def compile_and_run(source, folder, **environment):
    program = folder / "program"
    flags = ["-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Werror", f"-I{tm.get_include()}"]
    linking = [f"-L{tm.get_library_dir()}", f"-Wl,-rpath,{tm.get_library_dir()}", "-ltilemul"]
    subprocess.run(["cc", *flags, source, "-o", program, *linking], check=True)
    return subprocess.run([program], capture_output=True, text=True, env=os.environ | environment)


@needs_compiler
def test_the_example_runs_without_python(tmp_path):
    result = compile_and_run(ROOT / "examples/c_interface.c", tmp_path, TILEMUL_NUM_THREADS="3")
    assert result.returncode == 0
    assert f"tilemul {tm.__version__}, {tm.config()['isa']}, 3 threads" in result.stdout


@needs_compiler
def test_a_bad_environment_is_a_status_and_no_abort(tmp_path):
    result = compile_and_run(ROOT / "examples/c_interface.c", tmp_path, TILEMUL_ISA="mmx")
    assert result.returncode == 1
    assert "TILEMUL_ISA is 'mmx'" in result.stderr


@needs_compiler
def test_the_manual_s_program(tmp_path):
    (source,) = re.findall(r"```c\n(.*?)```", (ROOT / "docs/c-interface.md").read_text(), re.S)
    (tmp_path / "manual.c").write_text(source)
    assert compile_and_run(tmp_path / "manual.c", tmp_path).stdout == "19 22 43 50\n"


def test_every_function_is_exported_and_in_the_manual():
    functions = re.findall(r"^\w[\w* ]* (tilemul_\w+)\(", HEADER.read_text(), re.M)
    manual = (ROOT / "docs/c-interface.md").read_text()
    assert "tilemul_gemm" in functions
    for name in functions:
        assert hasattr(ctypes.CDLL(LIBRARY), name)
        assert f"`{name}`" in manual


def test_python_and_c_share_one_pool():
    library = ctypes.CDLL(LIBRARY)
    tm.set_num_threads(5)
    assert library.tilemul_get_num_threads() == 5
    assert library.tilemul_set_num_threads(3) == 0
    assert tm.get_num_threads() == 3
