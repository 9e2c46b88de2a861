"""A recorded graph against the same calls made one by one, bit for bit, on inexact numbers."""

import numpy as np
from exact import FLOATS, bits

import tilemul as tm

_EINSUMS = ["ij,jk->ik", "ij,kj->ki", "ij,ij->ij", "ij->ji", "ij,jk,kl->il", "ii,jk->jk"]


def _views(memory, n):
    """Square views of one array, which overlap in many ways."""
    return [
        memory[:n, :n],
        memory[n:, :n],
        memory[:n, n:],
        memory[n:, n:],
        memory[n:, n:].T,
        memory[::2, ::2],
        memory[1::2, ::2],
        memory[n // 2 : n // 2 + n, :n][::-1],
    ]


def _play(script, backend, memory, n, weight):
    values = _views(memory, n)
    for call, reads, writes, alpha, beta in script:
        operands = [values[read % len(values)] for read in reads]
        options = {"alpha": alpha}
        if writes is not None:
            options.update(out=values[writes % len(values)], beta=beta)
        if call == "matmul":
            result = backend.matmul(*operands[:2], **options)
        elif call == "sparse":
            result = backend.matmul(weight, operands[0], **options)
        else:
            if call.count(",") > 1 and reads[0] % 2:
                options["memory_limit"] = n * n // 3
            result = backend.einsum(call, *operands[: call.count(",") + 1], **options)
        if writes is None:
            values.append(result.T if beta else result)
    # Temporaries can be seen only through an `out`.
    copies = np.zeros((len(values), n, n), memory.dtype)
    for value, copy in zip(values[-2:], copies, strict=False):
        backend.einsum("ij->ij", value, out=copy)
    return copies[:2]


def against_eager(draw):
    n, dtype = min(max(draw.sizes(3)[0], 1), 120), draw.choice(FLOATS)
    script = [
        (
            draw.choice([*_EINSUMS, "matmul", "matmul", "matmul", "sparse"]),
            [draw.randrange(1000) if draw.chance(0.6) else -1 for _ in range(3)],
            draw.randrange(1000) if draw.chance(0.5) else None,
            draw.choice([1, 1, 0.3]),
            draw.choice([0, 0, 1, -0.7]),
        )
        for _ in range(draw.randint(1, 8))
    ]
    draw.note(n=n, dtype=dtype, script=script)
    rng = np.random.default_rng(draw.getrandbits(32))

    def noise(*shape):
        parts = rng.standard_normal((2, *shape)) / (2 * n**0.5)
        return (parts[0] + 1j * parts[1] if dtype.kind == "c" else parts[0]).astype(dtype)

    layout = tm.Layout(rng.random((-(-n // 4),) * 2) < 0.6, 4, (n, n))
    weight = tm.BlockSparse(layout, noise(layout.nblocks, 4, 4))
    graph, recorded = tm.Graph(), np.zeros((2 * n, 2 * n), dtype)
    seen = _play(script, graph, recorded, n, weight)
    for _ in range(2):
        recorded[...] = eager = noise(2 * n, 2 * n)
        graph.run()
        assert bits(seen) == bits(_play(script, tm, eager, n, weight)), "a temporary differs"
        assert bits(recorded) == bits(eager), "the arrays differ"
