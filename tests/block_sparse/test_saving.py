"""`save` treats its path as `open` would, and never leaves a bad file in place of a good one."""

import ctypes
import io
import os
import pickle
import signal
import stat
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from isolated import isolated
from systems import posix_only, windows_only

import tilemul as tm

SMALL, LARGE = (tm.BlockSparse.from_dense(np.eye(side) + 1, 4) for side in (8, 120))


def holds(file, w):
    return np.array_equal(tm.BlockSparse.load(file).to_dense(), w.to_dense())


def save_without_privileges():
    SMALL.save(stream := io.BytesIO())  # this imports modules while their files can be read
    assert holds(stream, SMALL)
    if os.geteuid() == 0:
        os.setuid(65534)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "w.npz")
        LARGE.save(path)
        path.chmod(0o444)
        with pytest.raises(PermissionError, match=r"w\.npz"):
            SMALL.save(path)
        assert holds(path, LARGE)
        path.chmod(0o640), os.chmod(folder, 0o555)
        SMALL.save(path)
        assert holds(path, SMALL) and stat.S_IMODE(path.stat().st_mode) == 0o640


@posix_only
def test_the_files_permissions_decide_and_not_its_folders():
    isolated(save_without_privileges)


@posix_only
def test_a_private_file_stays_private_if_its_attributes_cannot_be_copied(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError("refused")

    LARGE.save(path := tmp_path / "w.npz")
    path.chmod(0o600)
    monkeypatch.setattr(os, "listxattr", refuse, raising=False)
    SMALL.save(path)
    assert holds(path, SMALL) and stat.S_IMODE(path.stat().st_mode) == 0o600


@posix_only
def test_a_pipe_is_written_to(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor(1) as reader:
        received = reader.submit(pipe.read_bytes)
        LARGE.save(pipe)
    assert pipe.is_fifo() and holds(io.BytesIO(received.result()), LARGE)


@posix_only
def test_a_device_is_written_to():
    master, terminal = os.openpty()
    SMALL.save(name := os.ttyname(terminal))
    assert Path(name).is_char_device() and os.read(master, 2) == b"PK"
    os.close(master), os.close(terminal)


@pytest.mark.parametrize("link", [os.link, pytest.param(os.symlink, marks=posix_only)])
def test_every_name_of_a_file_sees_what_is_saved(tmp_path, link):
    SMALL.save(tmp_path / "first")
    link(tmp_path / "first", tmp_path / "second")
    for w in LARGE, SMALL:
        w.save(tmp_path / "second")
        assert holds(tmp_path / "first", w) and holds(tmp_path / "second", w)


def test_a_file_that_is_open_for_reading_is_replaced(tmp_path):
    LARGE.save(path := tmp_path / "größe 矩阵.npz")
    with open(path, "rb"):
        SMALL.save(path)
    assert holds(path, SMALL) and os.listdir(tmp_path) == [path.name]


@windows_only
def test_a_file_keeps_its_access_list(tmp_path):
    system, path = ctypes.windll.advapi32, str(tmp_path / "w.npz")

    def access_list():
        descriptor, size = ctypes.create_string_buffer(4096), ctypes.c_ulong()
        assert system.GetFileSecurityW(path, 4, descriptor, 4096, ctypes.byref(size))
        return descriptor.raw

    LARGE.save(path)
    usual, private = access_list(), ctypes.c_void_p()
    only_for_its_owner = "D:P(A;;FA;;;SY)(A;;FA;;;BA)(A;;FA;;;S-1-3-4)"
    system.ConvertStringSecurityDescriptorToSecurityDescriptorW(
        only_for_its_owner, 1, ctypes.byref(private), None
    )
    assert system.SetFileSecurityW(path, 4, private)
    before = access_list()
    SMALL.save(path)
    assert holds(path, SMALL) and access_list() == before != usual


def save_past_a_size_limit(folder):
    import resource

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    SMALL.save(path := Path(folder, "w.npz"))
    for is_linked in False, True:
        if is_linked:
            os.link(path, Path(folder, "twin"))
        with pytest.raises(OSError, match="too large"):
            LARGE.save(path)
        assert holds(path, SMALL) and len(os.listdir(folder)) == 1 + is_linked


@posix_only
def test_a_failed_write_keeps_the_old_file(tmp_path):
    isolated(save_past_a_size_limit, str(tmp_path))


@pytest.mark.parametrize(
    "name",
    [
        "new/",
        "new/.",
        "folder",
        "folder/",
        "w.npz/",
        pytest.param("new/../w.npz", marks=posix_only),
    ],
)
def test_the_name_of_a_folder_is_refused(tmp_path, name):
    (tmp_path / "folder").mkdir()
    SMALL.save(tmp_path / "w.npz")
    with pytest.raises(OSError, match=name.rstrip("/.")):
        LARGE.save(f"{tmp_path}/{name}")
    assert sorted(os.listdir(tmp_path)) == ["folder", "w.npz"] and holds(tmp_path / "w.npz", SMALL)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("name", "value"), [("shape", (4, 2, 8)), ("shape", -1), ("dtype", "f")])
def test_values_that_were_reshaped_in_place_are_refused(tmp_path, name, value):
    w = SMALL.prune(1)
    w.save(tmp_path / "w.npz")
    setattr(w.values, name, value)
    for use in lambda: w.save(tmp_path / "w.npz"), w.T.to_dense, lambda: pickle.dumps(w):
        with pytest.raises(ValueError, match="values must have"):
            use()
    assert holds(tmp_path / "w.npz", SMALL)
