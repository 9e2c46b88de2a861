"""Who ran the products that a handle of `accelerate` has seen."""

from collections import Counter


def calls_by_decision(handle):
    """Such as {"tilemul": 3, "small": 1}. Any other name than "tilemul" is why it was passed on."""
    calls = Counter()
    for runner, tally in handle._profile.runners.items():
        calls[runner.decision.name] += tally.calls
    return dict(calls)


def calls_on_tilemul(handle):
    return calls_by_decision(handle).get("tilemul", 0)
