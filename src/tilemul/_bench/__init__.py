"""Benchmark cases, and their race between libraries."""
