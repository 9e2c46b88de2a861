import io
import os
import pickle
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from isolated import isolated
from sparse_cases import DTYPES, assert_same, random_matrix
from systems import posix_only

import tilemul as tm

FORMAT_1 = Path(__file__).with_name("format-1.npz")
FORMAT_1_MATRIX = np.array([[1, 2, 3, 0, 0], [4, 5, 6, 0, 0], [7, 8, 9, 10, 11]], np.float32)


def altered(source, **changes):
    """An .npz file in memory with some arrays replaced: by an array, raw bytes, or nothing."""
    stream = io.BytesIO()
    with np.load(source) as arrays, zipfile.ZipFile(stream, "w") as archive:
        for name, array in {**arrays, **changes}.items():
            if isinstance(array, bytes):
                archive.writestr(f"{name}.npy", array)
            elif array is not None:
                with archive.open(f"{name}.npy", "w") as member:
                    np.save(member, array)
    return stream


def bare_header(shape):
    stream = io.BytesIO()
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream, header)
    return stream.getvalue()


def test_format_1_still_loads():
    w = tm.BlockSparse.load(FORMAT_1)
    assert w.layout == tm.Layout([[1, 0], [1, 1]], (2, 3), (3, 5))
    assert_same(w.to_dense(), FORMAT_1_MATRIX, np.float32)


def test_the_first_pickles_still_load():
    layout, w = pickle.loads(FORMAT_1.with_suffix(".pickle").read_bytes())
    assert layout == w.layout == tm.Layout([[1, 0], [1, 1]], (2, 3), (3, 5))
    assert_same(w @ np.eye(5, dtype=np.float32), FORMAT_1_MATRIX, np.float32)


@pytest.mark.parametrize("dtype", [*DTYPES, np.int32, ">f4"])
@pytest.mark.parametrize("density", [0, 0.5])
def test_round_trip(rng, tmp_path, dtype, density):
    w, dense = random_matrix(rng, dtype=dtype, density=density)
    for matrix, expected in (w, dense), (w.H, dense.conj().T):
        matrix.save(tmp_path / "w")
        loaded = tm.BlockSparse.load(str(tmp_path / "w"))
        assert loaded.layout == matrix.layout and loaded.values.flags.writeable
        assert_same(loaded.to_dense(), expected, np.dtype(dtype).type)
    assert os.listdir(tmp_path) == ["w"]
    with np.load(tmp_path / "w", allow_pickle=False) as arrays:
        assert dict(arrays)["tilemul_format"] == 1


def test_open_files(rng):
    w, dense = random_matrix(rng)
    stream = io.BytesIO()
    w.save(stream)
    assert_same(tm.BlockSparse.load(stream).to_dense(), dense)


def test_a_failed_save_keeps_the_old_file(rng, tmp_path, monkeypatch):
    w, dense = random_matrix(rng)
    w.save(tmp_path / "w.npz")

    def run_out_of_space(file, **arrays):
        file.write(b"PK")
        raise OSError("no space left")

    monkeypatch.setattr(np, "savez", run_out_of_space)
    with pytest.raises(OSError, match="no space"):
        w.T.save(tmp_path / "w.npz")
    assert os.listdir(tmp_path) == ["w.npz"]
    assert_same(tm.BlockSparse.load(tmp_path / "w.npz").to_dense(), dense)


def test_missing_places_are_named(rng, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.npz"):
        tm.BlockSparse.load(tmp_path / "absent.npz")
    with pytest.raises(FileNotFoundError, match=r"absent.+w\.npz"):
        random_matrix(rng)[0].save(tmp_path / "absent" / "w.npz")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"tilemul_format": 2}, "format version 2"),
        ({"tilemul_format": None}, "neither"),
        ({"rows": None}, "no array named 'rows'"),
        ({"rows": [0, 1, 2]}, "index 2 in rows"),
        ({"rows": [0.0, 1, 1]}, "integers"),
        ({"cols": [0, 1, 1]}, "duplicate"),
        ({"cols": [0, 1, 0]}, "row-major"),
        ({"block": [0, 3]}, "block"),
        ({"shape": [3]}, "two integers"),
        ({"shape": [2**62, 2**62]}, "too large"),
        ({"shape": [10**10, 5]}, "too large"),
        ({"dtype": "float64"}, "dtype is 'float64'"),
        ({"dtype": "bool", "values": np.ones((3, 2, 3), bool)}, "cannot hold bool"),
        ({"values": np.ones((2, 2, 3), "f4")}, "values must have shape"),
        ({"values": np.array([print], object)}, "pickled"),
        ({"values": bare_header((2**40, 2, 3))}, "claims shape"),
        ({"values": b"no array at all"}, "magic string"),
    ],
)
def test_inconsistent_files(changes, cause):
    with pytest.raises(ValueError, match=cause):
        tm.BlockSparse.load(altered(FORMAT_1, **changes))


def test_truncated_and_damaged_files(rng):
    good = FORMAT_1.read_bytes()
    for size in range(0, len(good), 37):
        with pytest.raises(ValueError, match="truncated"):
            tm.BlockSparse.load(io.BytesIO(good[:size]))
    for place in rng.integers(len(good), size=300):
        damaged = bytearray(good)
        damaged[place] ^= 1 << rng.integers(8)
        try:
            w = tm.BlockSparse.load(io.BytesIO(damaged))
        except ValueError:
            continue
        assert_same(w.to_dense(), FORMAT_1_MATRIX)  # the bit was one that does not matter


@pytest.mark.parametrize("form", ["bsr", "coo", "csc", "csr", "dia"])
@pytest.mark.parametrize("compressed", [True, False])
def test_scipy_files(rng, tmp_path, form, compressed):
    sparse = pytest.importorskip("scipy.sparse")
    _, dense = random_matrix(rng, (16, 32))
    path = tmp_path / "s.npz"
    sparse.save_npz(path, getattr(sparse, f"{form}_array")(dense), compressed)
    assert_same(tm.BlockSparse.load(path).to_dense(), dense)
    for changes in {"shape": [2**60, 32]}, {"shape": [2**35, 32]}, {"data": np.ones(3)}:
        with pytest.raises(ValueError, match="cannot load"):
            tm.BlockSparse.load(altered(path, **changes))


def scipy_file(form, shape, **arrays):
    np.savez(file := io.BytesIO(), format=form, shape=shape, **arrays)
    return file


@pytest.mark.parametrize("offset", [2**32, -(2**32), -(2**63), np.uint64(2**64 - 1), 3])
def test_a_diagonal_beyond_the_matrix_holds_nothing(offset):
    file = scipy_file("dia", (3, 3), data=np.ones((1, 3)), offsets=[offset])
    assert tm.BlockSparse.load(file).layout.nblocks == 0


@pytest.mark.parametrize("index", [2**32, np.uint64(2**32), -(2**32)])
def test_an_index_beyond_the_matrix_does_not_wrap(index):
    for file in [
        scipy_file("coo", (3, 3), data=[1.0], row=[index], col=[index]),
        scipy_file("csr", (1, 3), data=[1.0], indices=[index], indptr=[0, 1]),
        scipy_file("csc", (3, 1), data=[1.0], indices=[index], indptr=[0, 1]),
        scipy_file("bsr", (1, 3), data=[[[1.0]]], indices=[index], indptr=[0, 1]),
    ]:
        with pytest.raises(ValueError, match="cannot load"):
            tm.BlockSparse.load(file)


def load_huge_and_nearly_empty_matrices():
    import resource

    import scipy.io  # noqa: F401 (its memory must not count)

    side, unit = 2**28, 1 if sys.platform == "darwin" else 1024
    text = f"%%MatrixMarket matrix coordinate real general\n{side} {side} 2\n{side} 1 1\n{side} 1 2"
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for file in [
        scipy_file("dia", (side, side), data=np.ones((1, 3)), offsets=[0]),
        scipy_file("coo", (side, side), data=[1.0, 2], row=[0, side - 1], col=[5, side - 1]),
        scipy_file("csr", (1, side), data=[1.0, 2], indices=[0, side - 1], indptr=[0, 2]),
        scipy_file("csc", (side, 1), data=[1.0, 2], indices=[0, side - 1], indptr=[0, 2]),
        io.BytesIO(text.encode()),
    ]:
        assert tm.BlockSparse.load(file).values.sum() == 3
    assert (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * unit < 150e6


@posix_only
def test_a_tiny_file_takes_little_memory():
    isolated(load_huge_and_nearly_empty_matrices)
