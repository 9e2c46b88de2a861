"""Warnings that point at the caller's line, however deep in tilemul they arise."""

from __future__ import annotations

import sys
import warnings
from types import FrameType


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "tilemul":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
