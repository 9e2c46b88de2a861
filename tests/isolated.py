"""Fresh interpreters, for tests of limits, signals, forks and the environment."""

import os
import subprocess
import sys

_THREAD_VARIABLES = "TILEMUL_NUM_THREADS", "OMP_NUM_THREADS"


def python(code, **variables):
    """What the code prints. It can import whatever this process can."""
    environment = {name: x for name, x in os.environ.items() if name not in _THREAD_VARIABLES}
    environment |= {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, "-X", "faulthandler", "-c", code],
        env=environment | variables,
        capture_output=True,
        text=True,
        timeout=1200,
    )
    assert done.returncode == 0, f"status {done.returncode}\n{done.stdout}{done.stderr}"
    return done.stdout.strip()


def isolated(function, *arguments, **variables):
    """Call a test module's function in a fresh interpreter."""
    name = function.__name__
    return python(f"from {function.__module__} import {name}; {name}(*{arguments!r})", **variables)
