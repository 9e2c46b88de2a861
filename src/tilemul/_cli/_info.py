"""`tilemul info`: what a bug report needs to say about the installation and the machine."""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import json
import platform

import tilemul as tm
from tilemul._tuning import _store

_PACKAGES = (
    "numpy opt_einsum ml_dtypes scipy threadpoolctl torch triton dask pytblis onnxruntime numba "
    "matplotlib"
)


def installed_versions() -> dict[str, str]:
    versions = {"tilemul": tm.__version__, "python": platform.python_version()}
    for package in _PACKAGES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def run(options: argparse.Namespace) -> int:
    facts = {
        "platform": platform.platform(),
        **tm.config(),
        "tuning_verdicts": sum(map(len, _store.read().values())),
        "versions": installed_versions(),
    }
    if options.json:
        print(json.dumps(facts, indent=1))
        return 0
    for name, value in facts.items():
        if isinstance(value, dict):
            value = [f"{key} {entry}" for key, entry in value.items()]
        text = ", ".join(map(str, value)) if isinstance(value, list | tuple) else value
        print(f"{name.replace('_', ' '):30}{text}")
    return 0
