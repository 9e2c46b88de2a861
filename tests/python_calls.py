"""Which of tilemul's Python functions a piece of code runs."""

import contextlib
import os
import sys

import tilemul

_FOLDER = os.path.dirname(tilemul.__file__)


@contextlib.contextmanager
def python_calls():
    """Yields a list that fills with their names."""
    names = []

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(_FOLDER):
            names.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        yield names
    finally:
        sys.setprofile(None)
