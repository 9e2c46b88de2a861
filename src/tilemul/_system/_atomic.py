"""Writing a file as `open` would, but so that a failure leaves the old contents whole."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from typing import IO

Path = str | os.PathLike[str]


def _copy_permissions(source: str, old: os.stat_result, draft: str) -> None:
    """A private file stays private."""
    if sys.platform == "win32":
        from tilemul._system._windows import copy_access_list

        with contextlib.suppress(OSError):  # not every file system has them
            copy_access_list(source, draft)
        return
    with contextlib.suppress(OSError):
        os.chmod(draft, old.st_mode & 0o777)
        os.chown(draft, -1, old.st_gid)
    with contextlib.suppress(OSError):  # its access list and other attributes
        shutil.copystat(source, draft)


@contextlib.contextmanager
def _renaming(path: Path, old: os.stat_result | None) -> Iterator[IO[bytes]]:
    target = os.path.realpath(path)  # write through a link
    draft = os.path.join(os.path.dirname(target), f".tilemul-{os.urandom(8).hex()}.tmp")
    try:
        with open(draft, "xb") as file:
            if old is not None:
                _copy_permissions(target, old, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        try:
            os.replace(draft, target)
        except PermissionError:  # Windows renames nothing over a file that someone has open
            with open(draft, "rb") as file, _open_as_it_is(path) as opened:
                _copy_over(file, opened)
    except OSError as error:
        if error.filename == draft:
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        raise
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)


@contextlib.contextmanager
def _copying(target: IO[bytes]) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as draft:
        yield draft
        _copy_over(draft, target)


def _open_as_it_is(path: Path) -> IO[bytes]:
    """This refuses whatever `open` would, but truncates nothing."""
    return open(os.open(path, os.O_WRONLY), "wb", buffering=0)


def _copy_over(draft: IO[bytes], target: IO[bytes]) -> None:
    size, old = draft.seek(0, os.SEEK_END), os.fstat(target.fileno())
    is_regular = stat.S_ISREG(old.st_mode)
    if is_regular and size > old.st_size:  # the new end first: the disk may be full
        draft.seek(old.st_size)
        target.seek(old.st_size)
        try:
            _copy(draft, target)
        except OSError:
            target.truncate(old.st_size)
            raise
        target.seek(0)
    draft.seek(0)
    _copy(draft, target)
    if is_regular:
        target.truncate(size)


def _copy(source: IO[bytes], target: IO[bytes]) -> None:
    with open(target.fileno(), "wb", closefd=False) as buffered:  # it retries short writes
        shutil.copyfileobj(source, buffered)


def _can_be_renamed_over(path: Path, old: os.stat_result) -> bool:
    """False for a pipe, a device or a mounted file, and one with hard links or another owner."""
    if not stat.S_ISREG(old.st_mode) or old.st_nlink != 1:
        return False
    if sys.platform == "win32":
        return True
    if old.st_uid != os.geteuid():
        return False
    folder = os.path.dirname(os.path.realpath(path))
    return os.access(folder, os.W_OK, effective_ids=True) and os.stat(folder).st_dev == old.st_dev


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Yield a new file, whose contents go to `path` if the block ends without an error.

    Where a rename can do that, a reader sees the old contents or the new, never a part.
    """
    with contextlib.ExitStack() as stack:
        try:
            target = stack.enter_context(_open_as_it_is(path))
        except FileNotFoundError:
            folder, name = os.path.split(path)
            if not name or not os.path.isdir(folder or "."):
                raise
            way = _renaming(path, None)
        else:
            old = os.fstat(target.fileno())
            if _can_be_renamed_over(path, old):
                target.close()
                way = _renaming(path, old)
            else:
                way = _copying(target)
        yield stack.enter_context(way)
