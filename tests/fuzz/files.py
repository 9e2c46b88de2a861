"""Saved matrices come back as they were; a damaged file gives ValueError or a sound matrix."""

import io

import numpy as np
from exact import DTYPES, assert_same

import tilemul as tm
from fuzz.sparse import random_layout, random_matrix


def _with_damaged_bytes(draw, data):
    data = bytearray(data)
    for _ in range(draw.randint(1, 3)):
        at = draw.randrange(len(data))
        data[at : at + draw.choice([1, 1, 1, 8])] = draw.randbytes(draw.choice([0, 1, 1, 1]))
    return data[: draw.randrange(len(data))] if draw.chance(0.1) else data


def _with_damaged_array(draw, data):
    """The archive and its checksums stay sound, so this reaches the checks of the contents."""
    arrays = dict(np.load(io.BytesIO(data)))
    name = draw.choice(sorted(arrays))
    array, how = arrays.pop(name), draw.randrange(5)
    if how == 0:
        arrays[name] = array.ravel()[1:]
    elif how == 1:
        arrays[name] = np.zeros(array.shape, draw.choice(["f8", "u1", "U2", "?", "M8[s]"]))
    elif how > 2 and array.size and array.dtype == np.int64:
        array.flat[draw.randrange(array.size)] = draw.choice([-1, 0, 1, 2, 7, 2**62, -(2**63)])
        arrays[name] = array
    draw.note(array=name, became=arrays.get(name))
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


def saved(draw):
    draw.budget = min(draw.budget, 5_000)
    w = random_matrix(draw, random_layout(draw, draw.sizes(2)), draw.choice(DTYPES))
    w = w.H if draw.chance(0.2) else w
    w.save(file := io.BytesIO())
    if draw.chance(0.2):
        loaded = tm.BlockSparse.load(io.BytesIO(file.getvalue()))
        assert loaded.layout == tm.Layout(w.layout.mask, w.layout.block, w.shape)
        return assert_same(loaded.to_dense(), w.to_dense(), w.dtype.newbyteorder("="))

    damage = draw.choice([_with_damaged_bytes, _with_damaged_array])
    damaged = io.BytesIO(damage(draw, file.getvalue()))
    try:
        loaded = tm.BlockSparse.load(damaged)
    except ValueError:
        return
    if damage is _with_damaged_bytes:  # the checksums cover all that matters
        assert_same(loaded.to_dense(), w.to_dense())
    loaded.values[~np.isfinite(loaded.values)] = 0
    x = draw.values(loaded.shape[1:], np.float64)
    assert_same(loaded @ x, loaded.to_dense().astype(np.complex128) @ x)
