"""The autotuner and its store of verdicts."""
