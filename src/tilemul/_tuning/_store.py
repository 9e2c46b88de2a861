"""The tuner's verdicts, in one JSON file that all of a user's processes share.

A verdict is the name of the candidate plan that won. Whoever looks it up matches it against their
own list of candidates, so nothing in the file can produce an invalid plan.
"""

from __future__ import annotations

import os
import sys

from tilemul._system._atomic import replacing
from tilemul._system._warnings import warn

FORMAT_VERSION = 1
MAX_VERDICTS_PER_DEVICE = 20_000  # the oldest go first
_MAX_FILE_BYTES = 64 << 20

Verdicts = dict[str, dict[str, str]]  # device -> problem -> choice

_in_use: Verdicts | None = None  # read from the file at the first lookup


def path() -> str:
    """Where the verdicts lie. The version is in the name, so that releases can share a folder."""
    folder = os.environ.get("TILEMUL_CACHE_DIR")
    if not folder:
        usual = {
            "darwin": "~/Library/Caches",
            "win32": os.environ.get("LOCALAPPDATA") or r"~\AppData\Local",
        }.get(sys.platform, "~/.cache")
        folder = os.path.join(os.environ.get("XDG_CACHE_HOME") or usual, "tilemul")
    return os.path.join(os.path.expanduser(folder), f"tuning-v{FORMAT_VERSION}.json")


def enabled() -> bool:
    text = os.environ.get("TILEMUL_USE_TUNING", "").strip()
    if text not in ("", "0", "1"):
        warn(f"tilemul ignores TILEMUL_USE_TUNING={text!r}: it is neither 0 nor 1", RuntimeWarning)
    return text != "0"


def _parse(text: bytes) -> Verdicts:
    import json  # most processes have no file, and should not pay for the import

    if len(text) > _MAX_FILE_BYTES:
        raise ValueError("it is too large")
    document = json.loads(text)
    if not isinstance(document, dict) or document.get("tilemul_tuning") != FORMAT_VERSION:
        raise ValueError(f"it is not a tuning file of format {FORMAT_VERSION}")
    verdicts = document.get("verdicts")
    if not isinstance(verdicts, dict) or not all(
        isinstance(choices, dict) and all(isinstance(choice, str) for choice in choices.values())
        for choices in verdicts.values()
    ):
        raise ValueError("its verdicts are malformed")
    return verdicts


def read() -> Verdicts:
    """What the file holds now; nothing, with a warning, if it cannot be used."""
    file_path = path()
    if not os.path.isfile(file_path):
        return {}
    try:
        with open(file_path, "rb") as file:
            return _parse(file.read(_MAX_FILE_BYTES + 1))
    except (OSError, ValueError, RecursionError) as error:
        warn(f"ignoring the tuning in {file_path}: {error}", RuntimeWarning)
        return {}


def in_use() -> Verdicts:
    """The verdicts that this process follows."""
    global _in_use
    if _in_use is None:
        try:
            _in_use = read() if enabled() else {}
        except Warning:  # turned into an error, it is still raised only once
            _in_use = {}
            raise
    return _in_use


def forget() -> None:
    """Read the environment and the file again at the next lookup."""
    global _in_use
    _in_use = None


def lookup(device: str, problem: str) -> str | None:
    """The stored choice for a problem on a CPU or GPU model, if there is one."""
    choices = in_use().get(device)
    return choices.get(problem) if choices else None


def _write(device: str, new: dict[str, str]) -> None:
    import json

    import filelock  # only a process that tunes should pay for the import

    file_path = path()
    os.makedirs(os.path.dirname(file_path), exist_ok=True)
    if os.path.exists(file_path) and not os.path.isfile(file_path):  # a pipe would never answer
        raise OSError("it is not a regular file")
    # The lock has a file of its own, because the other is replaced while it is held.
    with filelock.FileLock(f"{file_path}.lock"):
        verdicts = read()
        old = [entry for entry in verdicts.get(device, {}).items() if entry[0] not in new]
        verdicts[device] = dict([*old, *new.items()][-MAX_VERDICTS_PER_DEVICE:])
        document = {"tilemul_tuning": FORMAT_VERSION, "verdicts": verdicts}
        with replacing(file_path) as file:
            file.write(json.dumps(document, indent=1).encode() + b"\n")


def record_all(device: str, choices: dict[str, str]) -> None:
    """Store choices, by problem, for this process and later ones. A failed write only warns."""
    if enabled():
        in_use().setdefault(device, {}).update(choices)
    try:
        _write(device, choices)
    except OSError as error:
        warn(f"cannot store the tuning in {path()}: {error}", RuntimeWarning)


def record(device: str, problem: str, choice: str) -> None:
    record_all(device, {problem: choice})
