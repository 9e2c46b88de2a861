"""Reads what `handle.report()` prints."""

import re


def calls_by_place(report):
    """Such as {"tilemul": 3, "NumPy: too small to gain": 1}."""
    table = report.partition("ran on\n")[2].partition("   seconds")[0]
    rows = re.findall(r"^ *\S+ +([\d,]+)  (.+)$", table, re.MULTILINE)
    return {place: int(calls.replace(",", "")) for calls, place in rows}


def calls_on_tilemul(handle):
    return calls_by_place(handle.report()).get("tilemul", 0)
