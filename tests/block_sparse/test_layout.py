import contextlib
import copy
import io
import pickle

import numpy as np
import pytest

import tilemul as tm

MASK = np.array([[1, 0, 1], [0, 0, 0], [0, 1, 1]], bool)


def test_attributes():
    layout = tm.Layout(MASK, block=(4, 8), shape=(9, 24))
    assert (layout.rows.tolist(), layout.cols.tolist()) == ([0, 0, 2, 2], [0, 2, 1, 2])
    assert (layout.block, layout.shape, layout.nblocks) == ((4, 8), (9, 24), 4)
    assert layout.density == 4 / 9
    assert np.array_equal(layout.mask, MASK)
    assert repr(layout) == "Layout(shape=(9, 24), block=(4, 8), nblocks=4, density=0.444)"
    assert tm.Layout(MASK).shape == (96, 96)
    assert tm.Layout(np.asfortranarray(MASK), 5) == tm.Layout(MASK.astype(int).tolist(), (5, 5))


@pytest.mark.parametrize("dtype", ["i1", "u1", "i4", ">i4", "u8"])
def test_from_blocks_sorts(dtype):
    rows, cols = np.array([2, 0, 2, 0], dtype), np.array([2, 2, 1, 0], dtype)
    assert tm.Layout.from_blocks(rows, cols, block=4, shape=(12, 12)) == tm.Layout(MASK, 4)
    assert tm.Layout.from_blocks(rows, cols, block=4) == tm.Layout(MASK, 4)


def test_from_blocks_builds_no_mask():
    last = 2**27 - 1
    layout = tm.Layout.from_blocks([last, 0], [last, 5], block=1, shape=(last + 1, last + 1))
    assert (layout.rows.tolist(), layout.cols.tolist()) == ([0, last], [5, last])
    assert layout._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize("shape", [(8, 8), (0, 8), (8, 0), (0, 0)])
def test_no_blocks(shape):
    layout = tm.Layout.from_blocks([], [], block=4, shape=shape)
    assert (layout.nblocks, layout.density, layout.mask.any()) == (0, 0, False)
    assert layout._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("rows", "cols", "shape", "cause"),
    [
        ([3], [0], (12, 12), "index 3 in rows"),
        ([0], [-1], (12, 12), "index -1 in cols"),
        (np.array([2**63], "u8"), [0], (12, 12), "in rows is out of range"),
        ([1, 1], [2, 2], (12, 12), r"duplicate block \(1, 2\)"),
        ([0, 1], [0], (12, 12), "rows has 2 entries but cols has 1"),
        ([0.5], [0], (12, 12), "integers"),
        ([[0]], [[0]], (12, 12), "one-dimensional"),
        ([0], [0], (-4, 4), "below 0"),
        ([0], [0], (4, 4, 4), "two entries"),
        ([0], [0], (2**70, 4), "too large"),
        ([0], [0], (2**35, 4), "too large"),
    ],
)
def test_bad_blocks(rows, cols, shape, cause):
    with pytest.raises(ValueError, match=cause):
        tm.Layout.from_blocks(rows, cols, block=4, shape=shape)


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ((MASK[0],), ValueError, "two-dimensional"),
        ((MASK, 0), ValueError, "block"),
        ((MASK, 2.5), TypeError, "block"),
        ((MASK, 4, (13, 12)), ValueError, r"needs a mask of shape \(4, 3\)"),
        ((MASK, 4, (8, 12)), ValueError, r"needs a mask of shape \(2, 3\)"),
        (([["x"]],), TypeError, "truth values"),
    ],
)
def test_bad_mask(arguments, error, cause):
    with pytest.raises(error, match=cause):
        tm.Layout(*arguments)


def test_cannot_be_changed():
    mask, rows, cols = MASK.copy(), *MASK.nonzero()
    for layout in tm.Layout(mask, 4), tm.Layout.from_blocks(rows, cols, 4, (12, 12)):
        for exposed in layout.rows, layout.cols, layout.mask:
            with contextlib.suppress(ValueError):
                exposed.flags.writeable = True
                exposed[...] = 99
        for name in "rows", "cols", "mask", "block", "shape", "nblocks":
            with pytest.raises(AttributeError):
                setattr(layout, name, 1)
        mask[...] = rows[...] = cols[...] = 0
        assert layout == tm.Layout(MASK, 4)


def test_equality_and_pickling():
    layout = tm.Layout(MASK, 4)
    twins = {layout, pickle.loads(pickle.dumps(layout)), copy.deepcopy(layout)}
    others = {tm.Layout(MASK.T, 4), tm.Layout(MASK, (4, 5)), tm.Layout(MASK, 4, (11, 12)), "text"}
    assert len(twins) == 1
    assert len(twins | others) == 5


def test_pictures_show_the_mask():
    pytest.importorskip("matplotlib")
    from matplotlib.figure import Figure
    from matplotlib.image import imread

    layout = tm.Layout(MASK, 4)
    pixels = imread(io.BytesIO(layout._repr_png_()))
    step = len(pixels) // 3
    assert np.array_equal(pixels[::step, ::step, 0] < 0.5, MASK)
    ax = Figure().subplots()
    assert layout.plot(ax) is ax
    assert np.array_equal(ax.images[0].get_array()[..., 0] < 128, MASK)
