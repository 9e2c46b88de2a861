"""Carries the profiles of worker processes to the report of `tilemul run`.

Pools end their workers by a signal, or only after the report. So each worker keeps a file up to
date, in which every tally has a line of a fixed length.
"""

from __future__ import annotations

import itertools
import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from tilemul import _native
from tilemul._accelerate._profile import MOST_PRODUCTS, Product, Summary, Tally

_LINE_BYTES = 512


class _WorkerFile:
    def __init__(self, folder: str) -> None:
        self._path = os.path.join(folder, f"{os.getpid()}-{time.monotonic_ns()}")
        self._busy_before = _native.busy_seconds()
        self._lines: dict[Any, tuple[int, str, Tally]] = {}
        self._free_lines = itertools.count(1)  # the first holds the busy seconds

    def add(self, product: Product, tally: Tally) -> None:
        rows: dict[int, Any] = {0: _native.busy_seconds() - self._busy_before}
        for table, key in ("runners", product.runner), ("products", product):
            if key not in self._lines and table == "products" and len(self._lines) > MOST_PRODUCTS:
                continue
            if key not in self._lines:
                self._lines.setdefault(key, (next(self._free_lines), str(key), Tally()))
            line, text, total = self._lines[key]
            total.add(tally)
            rows[line] = table, text, vars(total)
        # It is opened each time, since the program may close any descriptor. The folder is gone if
        # this worker has outlived the program.
        with suppress(OSError), open(os.open(self._path, os.O_RDWR | os.O_CREAT), "r+b", 0) as file:
            for line, row in rows.items():
                file.seek(line * _LINE_BYTES)
                file.write(json.dumps(row).encode()[:_LINE_BYTES].ljust(_LINE_BYTES))


class Workers:
    """In the program's own process this only reads. In any other, it writes what it is told of."""

    def __init__(self, folder: str, is_worker: bool) -> None:
        self._folder = folder
        self._file = _WorkerFile(folder) if is_worker else None
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=self._become_a_worker)

    def _become_a_worker(self) -> None:
        self._file = _WorkerFile(self._folder)
        _native.restart_sampling()

    def add(self, product: Product, tally: Tally) -> None:
        if self._file:
            self._file.add(product, tally)

    def summaries(self) -> list[Summary]:
        return [_read(path.read_bytes()) for path in Path(self._folder).glob("*")]


def _read(contents: bytes) -> Summary:
    tables: dict[str, dict[str, Tally]] = {"runners": {}, "products": {}}
    busy_seconds = 0.0
    for start in range(0, len(contents), _LINE_BYTES):
        with suppress(ValueError):  # a line that its worker is still writing
            row = json.loads(contents[start : start + _LINE_BYTES])
            if start:
                tables[row[0]].setdefault(row[1], Tally()).add(Tally(**row[2]))
            else:
                busy_seconds = row
    return Summary(busy_seconds, **tables)
