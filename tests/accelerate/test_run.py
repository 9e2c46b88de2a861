"""`tilemul run`, beside `python` itself."""

import ctypes
import os
import signal
import subprocess
import sys
import zipapp

import numpy as np
import pytest
from systems import windows_only

STATE = """
import os, sys
import numpy
print(sys.argv, sys.path, sys.flags, __name__, globals().get("__file__"), sorted(globals()))
print(__spec__ and __spec__.name, sys.modules["__main__"].__dict__ is globals())
print({k: v for k, v in sorted(os.environ.items()) if k != "OPENBLAS_THREAD_TIMEOUT"})
print(type(numpy.__loader__), sys.meta_path[-1], sys.modules.get("sitecustomize"))
"""
PRODUCT = "a = numpy.ones((200, 200)); print((a @ a).sum())"


@pytest.fixture
def python(tmp_path):
    def run(*arguments, **variables):
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=tmp_path,
            env=os.environ | variables,
            input="import numpy; print(input)",
            capture_output=True,
            text=True,
            timeout=300,
        )
        return done.returncode, done.stdout, done.stderr

    return run


@pytest.mark.parametrize(
    "program",
    [
        ["package/__main__.py", "--report", "-h", "--", "a b", ""],
        ["-m", "package", "--ver"],
        ["package.pyz"],
        ["-c", STATE, "x"],
        ["-"],
        ["absent.py"],
        ["-m", "absent"],
    ],
    ids=lambda program: program[0],
)
def test_a_program_starts_as_under_python(python, tmp_path, program):
    (tmp_path / "package").mkdir()
    (tmp_path / "package/__main__.py").write_text(STATE)
    zipapp.create_archive(tmp_path / "package")
    assert python("-m", "tilemul", "run", *program) == python(*program)


@pytest.mark.parametrize(
    "end", ["raise SystemExit(7)", "numpy.ones(2) @ numpy.ones(3)", "(", "raise KeyboardInterrupt"]
)
def test_a_program_ends_as_under_python(python, tmp_path, end):
    (tmp_path / "script.py").write_text(f"import numpy\n{PRODUCT}\n{end}")
    expected = python("script.py")
    assert expected[0] != 0
    assert python("-m", "tilemul", "run", "script.py") == expected


def test_pythons_flags_and_the_users_own_start_up_stay(python, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    expected = python("-X", "utf8", "-OB", "-c", STATE, PYTHONPATH=path)
    assert repr(str(tmp_path / "sitecustomize.py")) in expected[1]
    assert python("-X", "utf8", "-OBm", "tilemul", "run", "-c", STATE, PYTHONPATH=path) == expected


@pytest.mark.parametrize("first", ["numpy", "tilemul, numpy", "numpy.linalg"])
def test_the_report_comes_last_even_after_a_failure(python, first):
    code = f"import {first}\n{PRODUCT}\nraise SystemExit('the end')"
    status, printout, errors = python("-m", "tilemul", "run", "--report", "-c", code)
    assert (status, printout) == (1, "8000000.0\n")
    assert errors.startswith("the end\nProducts took")
    assert " 1  tilemul\n" in errors


def test_a_program_may_set_its_threads_before_it_imports_numpy(python):
    code = """
import os
os.environ["OMP_NUM_THREADS"] = "7"
import numpy, tilemul
print(tilemul.get_num_threads(), os.environ["OPENBLAS_THREAD_TIMEOUT"])
"""
    ours = python("-m", "tilemul", "run", "-c", code, OPENBLAS_THREAD_TIMEOUT="9")
    assert ours == (0, "7 9\n", "")


OWN_MODULES = ["random", "string", "copy", "threading", "json", "heapq", "threadpoolctl", "tilemul"]


@pytest.mark.parametrize("place", ["beside the script", "working folder", "PYTHONPATH"])
@pytest.mark.parametrize("first", ["numpy", "random, numpy"])
def test_a_program_keeps_its_own_modules_of_well_known_names(python, tmp_path, place, first):
    folder = tmp_path if place == "working folder" else tmp_path / "program"
    folder.mkdir(exist_ok=True)
    names = OWN_MODULES if place == "beside the script" else OWN_MODULES[:-2]
    for name in names:
        (folder / f"{name}.py").write_text(f"print('my {name}')")
    long_einsum = "print(numpy.einsum('ij,jk,kl,lm->im', *numpy.ones((4, 20, 20))).sum())"
    (folder / "main.py").write_text(
        f"import {first}\n{PRODUCT}\n{long_einsum}\nimport {', '.join(names)}"
    )
    variables = (
        {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])} if place == "PYTHONPATH" else {}
    )
    expected = python(folder / "main.py", **variables)
    if expected[0] and np.__version__.startswith("1."):
        pytest.skip("this NumPy itself needs the standard `random`")
    status, printout, report = python(
        "-m", "tilemul", "run", "--report", folder / "main.py", **variables
    )
    assert (status, printout) == (0, expected[1])
    assert " 2  tilemul\n" in report


def test_a_program_without_numpy(python):
    errors = python("-m", "tilemul", "run", "--report", "-c", "pass")[2]
    assert errors == "The program never imported NumPy.\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script"),
        (["--reports", "x.py"], "--reports"),
        (["-E", "x.py"], "shut it out"),
        (["-W", "error", "-Xdev", "-uIc", "pass"], "shut it out"),
    ],
)
def test_mistakes(python, arguments, message):
    status, _, errors = python("-m", "tilemul", "run", *arguments)
    assert status == 2
    assert message in errors


def test_flags_of_the_program_are_not_taken_for_pythons(python):
    assert python("-m", "tilemul", "run", "-WignoreI", "-X", "I", "-c", "pass", "-E")[0] == 0


WAITING = """
import sys, time, numpy
try:
    print("ready", flush=True)
    time.sleep(60)
except KeyboardInterrupt:
    sys.exit(5)
"""


def test_killing_the_command_ends_the_program():
    command = [sys.executable, "-m", "tilemul", "run", "-c", WAITING + "print('still there')"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "ready\n"
        process.kill()
        assert process.stdout.read() == ""


def press_ctrl_c_in_a_console():
    ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)  # a parent may have it ignored
    signal.signal(signal.SIGINT, lambda *_: None)
    command = [sys.executable, "-m", "tilemul", "run", "-c", WAITING]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "ready\n"
        os.kill(0, signal.CTRL_C_EVENT)
    assert process.returncode == 5


@windows_only
def test_ctrl_c_is_the_programs_to_handle():
    subprocess.run(
        [sys.executable, "-c", "import test_run; test_run.press_ctrl_c_in_a_console()"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        creationflags=subprocess.CREATE_NO_WINDOW,  # a console of its own
        check=True,
    )


def test_without_a_report_nothing_is_noted_until_the_program_asks(python):
    program = f"""
import numpy, tilemul
{PRODUCT}
handle = tilemul.accelerate()
a @ a
profiles = tilemul._accelerate._handle._listeners
calls = [[tally.calls for tally in profile.runners.values()] for profile in profiles]
assert calls == [[1], [1]], calls
"""
    assert python("-m", "tilemul", "run", "-c", program)[::2] == (0, "")
