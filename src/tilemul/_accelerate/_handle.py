"""`accelerate`, its handle, and the IPython extension."""

from __future__ import annotations

from contextlib import ExitStack, suppress
from typing import Any

from tilemul import _native, _patches
from tilemul._accelerate import _filters, _products, _scipy
from tilemul._accelerate._profile import Profile, Tally, product_of
from tilemul._accelerate._workers import Workers

# They hear of the products: a profile for each handle that has not been undone.
_listeners: list[Profile | Workers] = []
_shells: dict[Any, Handle] = {}
_OTHER_PROCESSES = "Nor are worker processes, which `tilemul run --report` covers."


def _record(
    function: int,
    decision: _native.Decision,
    argument: Any,
    operands: list[Any],
    calls: int,
    seconds_each: float,
) -> None:
    product = product_of(function, decision, argument, operands)
    tally = Tally(calls, calls * seconds_each, calls > 1)
    for listener in _listeners:
        listener.add(product, tally)


_native.record_calls_with(_record)


class Handle:
    """What `accelerate` returns. Used in a `with` statement, it calls `undo` when the block ends.

    Examples:
        >>> with tm.accelerate() as handle:
        ...     handle
        <tilemul.accelerate: in force>
        >>> handle
        <tilemul.accelerate: undone>
    """

    def __init__(self) -> None:
        with ExitStack() as patches:
            patches.push(_products.hook_products())
            patches.push(_patches.SCIPY_PRODUCTS.apply({"scipy.sparse": _scipy.stand_ins_for}))
            filters = dict.fromkeys(_filters.LIBRARIES, _filters.stand_ins_for)
            patches.push(_patches.FILTERS.apply(filters))
            patches.push(_patches.NUMPY_RESULT_MEMORY.apply())
            patches.push(_patches.OPENBLAS_TIMEOUT.apply())
            patches.push(_patches.PYSCF_AND_COTENGRA.apply())
            self._patches = patches.pop_all()
        self._profile, self._remark = Profile(), _patches.OPENBLAS_TIMEOUT.remark
        self._workers: Workers | None = None
        _listeners.append(self._profile)
        _native.restart_sampling()
        _native.set_is_worker(False)  # whoever calls this wants all threads

    def undo(self) -> None:
        """End this handle's acceleration, and stop adding to its report.

        Handles may be undone in any order. NumPy and SciPy are restored when the last one is. A
        second call does nothing.

        Examples:
            >>> handle = tm.accelerate()
            >>> handle.undo()
            >>> handle
            <tilemul.accelerate: undone>
        """
        with suppress(ValueError):
            _listeners.remove(self._profile)
        self._profile.close()
        self._patches.close()

    def report(self) -> str:
        """Describe where the time in products went, from `accelerate` until now or until `undo`.

        The report gives the share of the time that was spent in products, which library ran them
        and why, and the heaviest shapes. It covers all threads of this process. For worker
        processes too, use `tilemul run --report`.

        Returns:
            A text for people to read. Its wording may change between releases.

        Examples:
            >>> a = np.ones((2000, 4, 4))
            >>> with tm.accelerate() as handle:
            ...     squares = a @ a
            >>> "tilemul  matmul 2000x4x4, 2000x4x4 float64" in handle.report()
            True
        """
        lines = self._profile.report(self._workers.summaries() if self._workers else [])
        unseen = None if self._workers else _OTHER_PROCESSES
        remarks = self._remark, *_scipy.remarks, *_filters.remarks.values()
        return "\n".join(filter(None, [*lines, unseen, *remarks]))

    def __enter__(self) -> Handle:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        return f"<tilemul.accelerate: {'in force' if self._profile in _listeners else 'undone'}>"


def accelerate() -> Handle:
    """Run NumPy's and SciPy's products on tilemul from now on, wherever that is faster.

    It takes effect in every module and thread, also for names that were imported earlier. It
    covers:

    - `@`, `ndarray.dot`, and NumPy's `matmul`, `dot`, `einsum`, `tensordot`, `inner`, `vdot`,
      `vecdot`, `matvec` and `vecmat`;
    - the products of SciPy's CSR, CSC and BSR matrices;
    - the direct convolutions and correlations of NumPy, `scipy.signal` and `scipy.ndimage`.

    Results keep their types and layouts, and bad arguments their exceptions. Sums are added in
    another order, so their last bits can differ. A call that would not gain stays with NumPy or
    SciPy.

    It also shortens the time for which OpenBLAS's idle threads spin, and keeps up to 64 MiB of
    freed results for reuse.

    Returns:
        A `Handle`, with `undo()` and `report()`. It is also a context manager.

    Examples:
        >>> poses = np.ones((2000, 4, 4))
        >>> with tm.accelerate():
        ...     twice = poses @ poses
        >>> np.array_equal(twice, poses @ poses)
        True
    """
    return Handle()


def for_run(is_worker: bool, started: float, reports: str, fast_complex: bool) -> Handle:
    """For a process of `tilemul run`. `reports` is the workers' folder, or empty for no report."""
    handle = Handle()
    handle._profile.count_from(started)
    _native.set_is_worker(is_worker)
    _native.set_fast_complex(fast_complex)
    if reports:
        handle._workers = Workers(reports, is_worker)
        _listeners.append(handle._workers)
    else:
        _native.stop_sampling()  # until the program asks for a handle of its own
    return handle


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext tilemul`"""
    if shell not in _shells:
        _shells[shell] = accelerate()


def unload_ipython_extension(shell: Any) -> None:
    """`%unload_ext tilemul`"""
    if shell in _shells:
        _shells.pop(shell).undo()
