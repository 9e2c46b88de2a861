"""A one-line progress bar on standard error."""

from __future__ import annotations

import shutil
import sys

_BAR_WIDTH = 24


class Progress:
    """Shown on a terminal or in a notebook, and silent in logs and pipes."""

    def __init__(self, wanted: bool = True) -> None:
        on_screen = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        self._shown = wanted and on_screen
        self._drawn = 0

    def show(self, done: float, label: str) -> None:
        """Draw the bar with a share `done`, from 0 to 1."""
        done = min(max(done, 0), 1)
        line = f"[{'#' * round(done * _BAR_WIDTH):.<{_BAR_WIDTH}}] {done:4.0%} {label}"
        self._draw(line[: shutil.get_terminal_size().columns - 1])

    def clear(self) -> None:
        if self._drawn:
            self._draw("")

    def _draw(self, line: str) -> None:
        if self._shown:
            print(f"\r{line:{self._drawn}}\r", end="", file=sys.stderr, flush=True)
            self._drawn = len(line)

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *exception: object) -> None:
        self.clear()
