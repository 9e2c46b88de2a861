import importlib.util

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["*"]


@pytest.fixture(autouse=True)
def seeded():
    importlib.import_module("torch").manual_seed(0)


@pytest.fixture(autouse=True)
def without_amx(monkeypatch):
    """Half types then run on our kernels on every processor."""
    monkeypatch.setattr("tilemul.torch._weights._amx.TYPES", ())


def pytest_terminal_summary(terminalreporter):
    """How many of the architectures that were tried are fused."""
    reports = {x.nodeid: x for x in terminalreporter.stats.get("passed", ()) if x.when == "call"}
    properties = [each for report in reports.values() for each in report.user_properties]
    if models := [blocks for name, blocks in properties if name == "fused blocks" and blocks]:
        terminalreporter.write_line(
            f"Of {len(models)} models with repeated blocks, {sum(map(all, models))} have all of "
            f"them fused, and {sum(map(any, models)) - sum(map(all, models))} some."
        )
