"""A sparse matrix, its views and a graph, while its values are written and assigned anew."""

import copy
import pickle

import numpy as np
from exact import assert_same, wide

import tilemul as tm
from fuzz.sparse import as_dense, random_layout


def between_calls(draw):
    draw.budget = min(draw.budget, 20_000)
    rows, columns, count = draw.sizes(3)
    layout, kinds = random_layout(draw, (rows, columns)), draw.choice(["fd", "fdF"])

    def new_values():
        return draw.placed(draw.values((layout.nblocks, *layout.block), draw.choice(kinds)))

    w = tm.BlockSparse(layout, new_values())
    views = [w, w.T, w.H, w.T.T]
    if draw.chance(0.2):
        views = draw.choice([copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])(views)
    x, y = draw.operand((layout.shape[1], count), "f"), np.empty((layout.shape[1], count), "D")
    hidden, graph = np.empty((layout.shape[0], count), "D"), tm.Graph()
    graph.matmul(views[0], x, out=hidden)
    graph.matmul(views[2], hidden, out=y)

    current, script = views[0].values, []
    for _ in range(draw.randint(1, 6)):
        script.append(action := draw.choice(["assign", "assign", "write", "negate"]))
        draw.note(script=script)
        if action == "assign":
            draw.choice(views).values = current = new_values()
        elif action == "write":
            current[...] = draw.values(current.shape, current.dtype)
        else:
            draw.choice(views).values *= -1
        if draw.chance(0.7):
            dense = as_dense(layout, wide(current))
            for view, expected in zip(views, [dense, dense.T, dense.conj().T, dense], strict=True):
                assert view.values is current
                assert_same(view @ np.ones(view.shape[1]), expected.sum(1))
            graph.run()
            assert_same(y, dense.conj().T @ (dense @ wide(x)))
