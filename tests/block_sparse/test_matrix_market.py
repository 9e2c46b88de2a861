"""`load` on Matrix Market files: as people write them, and as they get damaged."""

import gzip
import io

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from sparse_cases import assert_same, integers

import tilemul as tm

BANNER = "%%MatrixMarket matrix coordinate real general\n"
TEXT = BANNER + "% a comment\n2 3 2\n1 1 2.0E+01\n2 3 -1.5\n"
IS_OLD_SCIPY = np.lib.NumpyVersion(scipy.__version__) < "1.12.0"
MATRIX = [[20, 0, 0], [0, 0, -1.5]]


def loaded(text):
    return tm.BlockSparse.load(io.BytesIO(text if isinstance(text, bytes) else text.encode()))


@pytest.mark.parametrize("name", ["a.mtx", "A.MTX", "a.mtx.gz", "A.Mtx.GZ", "a"])
def test_any_name(tmp_path, name):
    compress = gzip.compress if name.lower().endswith("gz") else bytes
    (tmp_path / name).write_bytes(compress(TEXT.encode()))
    assert tm.BlockSparse.load(tmp_path / name).to_dense().tolist() == MATRIX
    with open(tmp_path / name, "rb") as file:
        tm.BlockSparse.load(file).save(tmp_path / "saved.mtx")
        assert not file.closed
    assert tm.BlockSparse.load(tmp_path / "saved.mtx").to_dense().tolist() == MATRIX


@pytest.mark.parametrize(
    "text",
    [
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        TEXT.replace("\n", " \n\n"),
        TEXT.replace(" ", " \t "),
        TEXT.replace("\n2 3 -", "\n% more\n  2 3 -"),
        TEXT.replace("2.0E+01", "+2.0D+01"),
        TEXT.replace("-1.5", "-.15d1 % last"),
        TEXT.replace("2 3 2", "2 3 3").replace("2.0E+01", "15\n1 1 5."),
        TEXT.upper(),
        TEXT.lower().rstrip(),
        TEXT.encode("utf-8-sig"),
        TEXT.replace("a comment", "Müller").encode("latin-1"),
    ],
)
def test_other_spellings(text):
    assert loaded(text).to_dense().tolist() == MATRIX


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.coo_array])
@pytest.mark.parametrize("dtype", [np.float64, np.int64, np.complex128])
@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric", "hermitian"])
def test_every_kind_that_scipy_writes(rng, form, dtype, symmetry):
    if IS_OLD_SCIPY and (form, dtype, symmetry) == (np.asarray, np.complex128, "skew-symmetric"):
        pytest.skip("this SciPy writes the diagonal too, which the format forbids")
    a = integers(rng, (7, 7), dtype)
    a += {"general": 0, "symmetric": a.T, "skew-symmetric": -a.T, "hermitian": a.conj().T}[symmetry]
    scipy.io.mmwrite(file := io.BytesIO(), form(a), symmetry=symmetry)
    assert_same(loaded(file.getvalue()).to_dense(), a, dtype)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("coordinate pattern symmetric\n3 3 2\n2 1\n2 3", [[0, 1, 0], [1, 0, 1], [0, 1, 0]]),
        ("coordinate integer general\n1 1 1\n1 1 9007199254740993", [[2**53 + 1]]),
        ("coordinate real general\n1 2 2\n1 1 -Inf\n1 2 1e-310", [[-np.inf, 1e-310]]),
        ("coordinate real general\n1 2 0", [[0, 0]]),
        ("array real general\n2 2\n1\n2\n3\n4", [[1, 3], [2, 4]]),
        ("array real general\n0 2", []),
    ],
)
def test_special_files(text, expected):
    assert loaded("%%MatrixMarket matrix " + text).to_dense().tolist() == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TEXT.replace("-1.5", "-1,5"), "line 5 must hold .* not '2 3 -1,5'"),
        (TEXT.replace("-1.5", "1.5-300"), "line 5"),
        (TEXT.replace("-1.5", "1.5e"), "line 5"),
        (TEXT.replace("-1.5", "1 2"), "line 5"),
        (TEXT.replace("-1.5", ""), "line 5"),
        (TEXT.replace("real", "integer"), "line 4 must hold a row, a column and an integer"),
        (TEXT.replace("real", "pattern"), "line 4"),
        (TEXT.replace("real", "quaternion"), "banner has 'quaternion'"),
        (TEXT.replace("1 1 2", "0 1 2"), "count from 1"),
        (TEXT.replace("2 3 -", "2 4 -"), "column index" if IS_OLD_SCIPY else "entry 2"),
        (TEXT.replace("2 3 2", "2 3"), "line 3 must give"),
        (TEXT.replace("2 3 2", "2 3 1"), "2 entries, but line 3 announces 1"),
        (TEXT.replace("2 3 2", f"2 3 {10**12}"), "truncated"),
        (TEXT.replace("2 3 2", f"2 {10**12} 2"), "too large"),
        (TEXT.replace("general", "symmetric"), "2 rows and 3 columns"),
        (BANNER.replace("general", "symmetric") + "2 2 2\n1 2 1\n2 1 1", "both triangles"),
        (BANNER.replace("coordinate", "array") + "100000 100000\n1", "truncated"),
        (BANNER, "truncated"),
        (TEXT.removeprefix(BANNER), "starts with %%MatrixMarket"),
        (gzip.compress(TEXT.encode(), mtime=0)[:-9], "ended before"),
    ],
)
def test_what_cannot_be_read_right_is_refused(text, cause):
    with pytest.raises(ValueError, match=cause):
        loaded(text)


def test_a_fault_far_into_a_file_is_found():
    lines = ["1 1 1." + "0" * 100] * 50_000
    with pytest.raises(ValueError, match="line 50003 must"):
        loaded("\n".join([BANNER + "1 1 50001", *lines, "1 1 1x"]))
