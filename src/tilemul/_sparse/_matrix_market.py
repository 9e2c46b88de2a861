"""Reads Matrix Market files through SciPy, after checking every line.

`scipy.io.mmread` stops reading a number at the first character that it does not know, so it takes
"2.0D+01" and "2,5" for 2. It also ignores extra columns, and allocates whatever a header claims.
"""

from __future__ import annotations

import importlib
import io
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, TextIO

import numpy as np

from tilemul._rules._blocks import as_shape
from tilemul._sparse._scipy import scipy_sparse

_LONGEST_LINE = 1 << 20
_CHARACTERS_AT_ONCE = 1 << 22

# A line's pattern is the line with every digit replaced by 0. Files have few of them.
_AS_PATTERN = bytes.maketrans(b"123456789", b"000000000")
_INDEX, _INTEGER = rb"\+?0+", rb"[+-]?0+"
_REAL = rb"[+-]?(?:(?:0+(?:\.0*)?|\.0+)(?:[ed][+-]?0+)?|inf(?:inity)?|nan)"
_FIELDS = {
    "real": ([_REAL], "a real number"),
    "double": ([_REAL], "a real number"),
    "complex": ([_REAL, _REAL], "a real and an imaginary part"),
    "integer": ([_INTEGER], "an integer"),
    "unsigned-integer": ([_INDEX], "an integer without a sign"),
    "pattern": ([], "no value"),
}
# For an array: how many of a square's diagonals, from the main one down, are left out.
_SYMMETRIES = {"general": None, "symmetric": 0, "hermitian": 0, "skew-symmetric": 1}
_COMMENTS = re.compile(rb"%[^\n]*")
_FORTRAN_EXPONENTS = bytes.maketrans(b"dD", b"ee")


class _Header(NamedTuple):
    format: str
    field: str
    symmetry: str
    sizes: list[int]
    lines: int

    def entries(self) -> int:
        if self.format == "coordinate":
            return self.sizes[2]
        if (skipped := _SYMMETRIES[self.symmetry]) is None:
            return self.sizes[0] * self.sizes[1]
        side = max(self.sizes[0] - skipped, 0)
        return side * (side + 1) // 2


def _line(text: TextIO) -> str:
    line = text.readline(_LONGEST_LINE)
    if len(line) == _LONGEST_LINE:
        raise ValueError(f"it has a line of over {_LONGEST_LINE} characters")
    return line


def _read_header(text: TextIO) -> _Header:
    lines = enumerate(iter(lambda: _line(text), ""), 1)
    banner = next((line for _, line in lines if line.strip()), "")
    words = banner.lower().split()
    if not words or words[0] not in ("%%matrixmarket", "%matrixmarket"):
        raise ValueError(
            "it is truncated, damaged, or neither an .npz file nor Matrix Market text, which "
            f"starts with %%MatrixMarket and not {banner[:30]!r}"
        )
    choices = ["matrix"], ["coordinate", "array"], list(_FIELDS), list(_SYMMETRIES)
    for word, allowed in zip([*words[1:], "", "", "", ""], choices, strict=False):
        if word not in allowed:
            raise ValueError(f"its banner has {word!r} where it needs {' or '.join(allowed)}")
    kind, field, symmetry = words[2:5]
    if (kind, field) == ("array", "pattern"):
        raise ValueError("its banner names an array that has no values")

    contents = ((number, line.partition("%")[0].split()) for number, line in lines)
    number, sizes = next((line for line in contents if line[1]), (0, []))
    if not number:
        raise ValueError("it is truncated before the line of sizes")
    names = ["rows", "columns", "entries"][: 3 if kind == "coordinate" else 2]
    if len(sizes) != len(names) or not all(size.isdecimal() for size in sizes):
        raise ValueError(
            f"line {number} must give the numbers of {', '.join(names)}, "
            f"not {' '.join(sizes)[:80]!r}"
        )
    header = _Header(kind, field, symmetry, [int(size) for size in sizes], number)
    height, width = as_shape(header.sizes[:2])
    if symmetry != "general" and height != width:
        raise ValueError(f"it is {symmetry}, but has {height} rows and {width} columns")
    return header


def _checked_lines(text: TextIO, header: _Header) -> Iterator[bytes]:
    """The entries, many lines at a time, as `mmread` reads them right."""
    numbers, expected = _FIELDS[header.field]
    if header.format == "coordinate":
        numbers, expected = [_INDEX, _INDEX, *numbers], f"a row, a column and {expected}"
    entry = re.compile(rb"[ \t]*" + rb"[ \t]+".join(numbers) + rb"[ \t]*", re.IGNORECASE)
    lines_before, count = header.lines, 0
    while characters := text.read(_CHARACTERS_AT_ONCE):
        chunk = _COMMENTS.sub(b"", (characters + _line(text)).encode())
        patterns = chunk.translate(_AS_PATTERN).splitlines()
        odd = {pattern for pattern in set(patterns) if not entry.fullmatch(pattern)}
        lines_before, count = lines_before + len(patterns), count + len(patterns)
        if odd:
            lines = chunk.splitlines()
            for i, pattern in enumerate(patterns):
                if pattern in odd and pattern.strip():
                    raise ValueError(
                        f"line {lines_before - len(lines) + i + 1} must hold {expected}, "
                        f"separated by spaces, not {lines[i].decode()[:80]!r}"
                    )
            lines = [line for line in lines if line.strip()]
            chunk, count = b"\n".join([*lines, b""]), count - len(patterns) + len(lines)
        yield chunk.translate(_FORTRAN_EXPONENTS, b"+")
    if count != header.entries():
        raise ValueError(
            f"it has {count} entries, but line {header.lines} announces {header.entries()}"
            + (": it may be truncated" if count < header.entries() else "")
        )


def _check_one_triangle(matrix: Any, header: _Header) -> None:
    """`mmread` puts the file's own entries first, and would double those that are listed twice."""
    rows, cols = matrix.row[: header.entries()], matrix.col[: header.entries()]
    below, above = rows > cols, rows < cols
    if below.any() and above.any():
        lower, upper = rows[below] + 1j * cols[below], cols[above] + 1j * rows[above]
        if len(twice := np.intersect1d(lower, upper)):
            row, col = int(twice[0].real) + 1, int(twice[0].imag) + 1
            raise ValueError(
                f"it is {header.symmetry}, but lists both ({row}, {col}) and ({col}, {row}): "
                "a file with both triangles must be called general"
            )


def read(text: TextIO) -> Any:
    """As one of SciPy's sparse matrices."""
    sparse, header, checked = scipy_sparse(), _read_header(text), io.BytesIO()
    banner = f"%%MatrixMarket matrix {header.format} {header.field} {header.symmetry}"
    checked.write(f"{banner}\n{' '.join(map(str, header.sizes))}\n".encode())
    checked.writelines(_checked_lines(text, header))
    if not header.entries():
        return sparse.coo_array(tuple(header.sizes[:2]))
    checked.write(b"\n")
    checked.seek(0)
    try:
        matrix = importlib.import_module("scipy.io").mmread(checked)
    except (ValueError, OverflowError) as error:  # its line numbers are those of the checked text
        cause = re.sub(r"Line (\d+)", lambda found: f"entry {int(found[1]) - 2}", str(error))
        raise ValueError(
            f"{cause} Rows and columns count from 1." if "index" in cause else cause
        ) from error
    if header.format == "array":
        return sparse.coo_array(matrix)
    if header.symmetry != "general":
        _check_one_triangle(matrix, header)
    return matrix
