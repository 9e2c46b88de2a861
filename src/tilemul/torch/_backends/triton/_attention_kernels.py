"""Attention and its gradients by online softmax, a tile of scores at a time.

A program owns ROWS tokens of one side, queries or keys, and takes the others COLS at a time.
"""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl

from tilemul.torch._backends.triton._tile_ops import (
    banded,
    has_nan,
    inside,
    locate,
    multiply_add,
    offsets,
    store,
    tiles_along,
)

_TILES_AT_ONCE = tl.constexpr(32)
# So many heads start their longest tiles first, so that short ones fill the end of a launch. Their
# keys and values share the L2 cache.
_HEADS_AT_ONCE = tl.constexpr(8)
# A second pass takes so few tokens in a step, or its masks would make the first one spill too.
_SECOND_PASS_COLS = tl.constexpr(16)


@triton.jit
def _tokens(
    x: tl.tensor,
    indexers: tl.tuple,  # batch, heads, tokens, features
    batch: tl.tensor,
    head: tl.tensor,  # one, or one for each token
    token: tl.tensor,
    FEATURES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    at, mask = locate(x, indexers[2], token, indexers[3], tl.arange(0, FEATURES).to(token.dtype))
    heads = offsets(indexers[1], head)
    return at + offsets(indexers[0], batch) + (heads[:, None] if len(head.shape) else heads), mask


@triton.jit
def _loaded(
    x: tl.tensor,
    indexers: tl.tuple,
    batch: tl.tensor,
    head: tl.tensor,
    token: tl.tensor,
    FEATURES: tl.constexpr,
) -> tl.tensor:
    at, mask = _tokens(x, indexers, batch, head, token, FEATURES)
    return tl.load(at, mask, other=0.0)


@triton.jit
def list_tiles(
    blocks: tl.tensor,
    lists: tl.tensor,
    visibility: tl.tuple,  # see `Visibility`
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    SPAN: tl.constexpr,  # at least the blocks that COLS tokens touch
    INDEX: tl.constexpr,
) -> None:
    """Which of the other side's tiles meet the stored blocks of one of our own, for one head.

    A list holds how many lie before each tile and before the end, and then those that do: each as
    twice its number, plus one if it also meets an absent block.
    """
    own_tiles, tiles = (
        tiles_along(visibility.owns, ROWS, INDEX),
        tiles_along(visibility.others, COLS, INDEX),
    )
    program = tl.program_id(0).to(tl.int64)
    first_own = program % own_tiles * ROWS
    end_row = (tl.minimum(first_own + ROWS, visibility.owns) - 1) // visibility.own_block + 1
    blocks += program // own_tiles * visibility.head_stride
    lists += program * (2 * tiles + 1)
    count = 0
    for base in range(0, tiles, _TILES_AT_ONCE):
        tile = base + tl.arange(0, _TILES_AT_ONCE).to(INDEX)
        last = (tl.minimum(tile * COLS + COLS, visibility.others) - 1) // visibility.other_block
        first = tile * COLS // visibility.other_block
        cols = tl.minimum(first[:, None] + tl.arange(0, SPAN)[None, :], last[:, None]).to(tl.int64)
        some = tl.zeros((_TILES_AT_ONCE, SPAN), tl.int32)
        every = some + 1
        for row in range(first_own // visibility.own_block, end_row):
            stored = tl.load(blocks + row * visibility.own_stride + cols * visibility.other_stride)
            some, every = some | (stored != 0), every & (stored != 0)
        is_met = tl.max(some, 1) * (tile < tiles)
        before = count + tl.cumsum(is_met, 0) - is_met
        tl.store(lists + tile, before, tile < tiles)
        tl.store(lists + tiles + 1 + before, 2 * tile + 1 - tl.min(every, 1), is_met != 0)
        count += tl.sum(is_met)
    tl.store(lists + tiles, count)


@triton.jit
def _visible_tiles(
    lists: tl.tensor,
    visibility: tl.tuple,
    head: tl.tensor,
    first: tl.tensor,  # of our own tokens
    last: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """How many tiles it sees; the first, or its place in `lists`; and its own tokens' bounds."""
    tiles = tiles_along(visibility.others, COLS, first.dtype)
    begin = tl.minimum(tl.maximum(first + visibility.least, 0) // COLS, tiles)
    end = (
        tl.minimum(tl.maximum(last + visibility.most + 1, 0), visibility.others) + COLS - 1
    ) // COLS
    if lists is not None:
        own_tiles = tiles_along(visibility.owns, ROWS, first.dtype)
        listed = (head % visibility.lists * own_tiles + first // ROWS) * (2 * tiles + 1)
        begin = listed + tiles + 1 + tl.load(lists + listed + begin)
        end = listed + tiles + 1 + tl.load(lists + listed + end)
    return end - begin, begin, first, last


@triton.jit
def _steps(visible: tl.tuple, PIECES: tl.constexpr) -> tl.tensor:
    """At least 1: if a loop could be skipped, ptxas might wait for each tensor-core instruction."""
    return tl.maximum(visible[0] * PIECES, 1)


@triton.jit
def _tile_at(
    step: tl.tensor,
    visible: tl.tuple,
    lists: tl.tensor,
    visibility: tl.tuple,
    COLS: tl.constexpr,
    PIECES: tl.constexpr,  # the steps that a tile takes
) -> tuple[tl.tensor, tl.tensor]:
    """The other side's first token in a step, and whether the layout or band may hide any score."""
    count, begin, first, last = visible
    done = step // PIECES
    tile, piece, hides = begin + done, step - done * PIECES, False
    if lists is not None:
        entry = tl.load(lists + tile, count > 0, other=0)
        tile, hides = first * 0 + entry // 2, entry % 2 != 0
    start = tl.where(count > 0, tile, tiles_along(visibility.others, COLS, first.dtype)) * COLS
    hides |= (start < last + visibility.least) | (start + COLS - 1 > first + visibility.most)
    return start + piece * (COLS // PIECES), hides | (start + COLS > visibility.others)


@triton.jit
def _sees(
    blocks: tl.tensor,
    visibility: tl.tuple,
    head: tl.tensor,
    own: tl.tensor,
    start: tl.tensor,
    COLS: tl.constexpr,  # at most 64
) -> tl.tensor:
    """Which scores of a tile the causal band, the window and the layout leave visible."""
    other = start + tl.arange(0, COLS)
    sees = other[None, :] >= (own + visibility.least)[:, None]
    sees &= other[None, :] <= tl.minimum(own + visibility.most, visibility.others - 1)[:, None]
    if blocks is not None:  # as a bit for each block, since a pointer for each score would spill
        own_block = tl.minimum(own, visibility.owns - 1) // visibility.own_block
        rows = blocks + head * visibility.head_stride + own_block * visibility.own_stride
        first, bits = start // visibility.other_block, tl.zeros(own.shape, tl.int64)
        end = (
            tl.minimum(start + COLS, visibility.others) + visibility.other_block - 1
        ) // visibility.other_block
        for behind in range(end - first):
            bits = 2 * bits + (tl.load(rows + (end - 1 - behind) * visibility.other_stride) != 0)
        sees &= bits[:, None] >> (other // visibility.other_block - first)[None, :] & 1 != 0
    return sees


@triton.jit
def _is_real(
    key_mask: tl.tensor, visibility: tl.tuple, batch: tl.tensor, key: tl.tensor, keys: tl.tensor
) -> tl.tensor:
    at = key_mask + batch * visibility.batch_stride + key * visibility.key_stride
    return tl.load(at, key < keys, other=0) != 0


@triton.jit
def _scores(a: tl.tensor, b: tl.tensor, NEGATES: tl.constexpr, MODE: tl.constexpr) -> tl.tensor:
    """Without the scale's magnitude, which rounds less once the largest has been subtracted."""
    scores = multiply_add(tl.zeros((a.shape[0], b.shape[0]), tl.float32), a, b.T, MODE)
    return -scores if NEGATES else scores


@triton.jit
def _add_weighted(
    total: tl.tensor, weights: tl.tensor, terms: tl.tensor, sees: tl.tensor, MODE: tl.constexpr
) -> tl.tensor:
    """A hidden term has weight 0, and still makes NaN if it is not finite. With `sees`, such terms
    are left out, and the rows that do see one are marked by NaN."""
    if sees is not None:
        is_finite = tl.abs(terms.to(tl.float32)) < float("inf")
        is_bad = tl.min(is_finite.to(tl.int32), 1) == 0
        weights = tl.where(sees & is_bad[None, :], float("nan"), weights)
        terms = tl.where(is_finite, terms, 0.0).to(terms.dtype)
    return multiply_add(total, weights.to(terms.dtype) if MODE == "half" else weights, terms, MODE)


@triton.jit
def _write(at: tl.tensor, mask: tl.tensor, total: tl.tensor, AGAIN: tl.constexpr) -> tl.tensor:
    """A second pass leaves the rows that it has marked as the first wrote them."""
    if AGAIN:
        tl.debug_barrier()
        mask &= total == total
    store(at, mask, total, 1.0, None)
    return has_nan(total)


@triton.jit
def forward(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    key_mask: tl.tensor,  # this and the next two may be None
    blocks: tl.tensor,  # the layouts, as bools of (heads, block rows, block columns)
    lists: tl.tensor,  # see `list_tiles`
    out: tl.tensor,
    statistics: tl.tensor,  # each query's largest score and the inverse of its sum; or None
    factor: tl.tensor,  # the scale's magnitude, for powers of two
    q_indexers: tl.tuple,
    k_indexers: tl.tuple,
    v_indexers: tl.tuple,
    out_indexers: tl.tuple,
    visibility: tl.tuple,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,  # covers the features of q and k
    WIDTH: tl.constexpr,  # those of v
    HEADS_PER_KV: tl.constexpr,  # the heads that share a key head
    PACKED: tl.constexpr,  # the heads whose queries take turns in the rows: 1, or HEADS_PER_KV
    NEGATES: tl.constexpr,
    PASSES: tl.constexpr,  # 2 if anything is hidden; the second runs only for a result with NaN
    MODE: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    tiles = tiles_along(tl.cast(visibility.owns, INDEX) * PACKED, ROWS, INDEX)
    packs = q_indexers[1].size // PACKED
    program = tl.program_id(0).to(INDEX)
    stack, tile = banded(program, tl.num_programs(0) // tiles, tiles, _HEADS_AT_ONCE)
    first_row = (tiles - 1 - tile) * ROWS  # causal queries have most to do at the end
    batch, first_head = stack // packs, stack % packs * PACKED
    row = first_row + tl.arange(0, ROWS)
    own, head = row // PACKED, first_head + row % PACKED if PACKED > 1 else first_head
    first, last = (
        first_row // PACKED,
        tl.minimum((first_row + ROWS - 1) // PACKED, visibility.owns - 1),
    )
    visible = _visible_tiles(lists, visibility, first_head, first, last, ROWS, COLS)

    PIECES: tl.constexpr = (1, COLS // _SECOND_PASS_COLS)
    is_due = True
    for again in tl.static_range(PASSES):
        if is_due:
            queries = _loaded(q, q_indexers, batch, head, own, DEPTH)
            total = tl.zeros((ROWS, WIDTH), tl.float32)
            row_max = tl.full((ROWS,), -3.4028234663852886e38, tl.float32)
            row_sum = tl.zeros((ROWS,), tl.float32)
            for step in tl.range(_steps(visible, PIECES[again]), num_stages=1 if again else None):
                start, hides = _tile_at(step, visible, lists, visibility, COLS, PIECES[again])
                other = start + tl.arange(0, COLS // PIECES[again])
                keys = _loaded(k, k_indexers, batch, first_head // HEADS_PER_KV, other, DEPTH)
                scores = _scores(queries, keys, NEGATES, MODE)
                if key_mask is not None:
                    is_real = _is_real(key_mask, visibility, batch, other, visibility.others)[
                        None, :
                    ]
                    scores = tl.where(is_real, scores, -float("inf"))
                if again:
                    sees = _sees(blocks, visibility, first_head, own, start, _SECOND_PASS_COLS)
                    sees = sees if key_mask is None else sees & is_real
                    scores = tl.where(sees, scores, -float("inf"))
                elif hides:
                    seen = _sees(blocks, visibility, first_head, own, start, COLS)
                    scores = tl.where(seen, scores, -float("inf"))
                grown = tl.maximum(row_max, tl.max(scores, 1))
                weights = tl.exp2((scores - grown[:, None]) * factor)
                correction = tl.exp2((row_max - grown) * factor)
                row_sum, row_max = row_sum * correction + tl.sum(weights, 1), grown
                values = _loaded(v, v_indexers, batch, first_head // HEADS_PER_KV, other, WIDTH)
                total *= correction[:, None]
                total = _add_weighted(total, weights, values, sees if again else None, MODE)

            inverse = tl.where(row_sum == 0, 0.0, 1 / tl.where(row_sum == 0, 1.0, row_sum))
            if statistics is not None and not again:
                at_query = (
                    statistics + ((batch * q_indexers[1].size + head) * visibility.owns + own) * 2
                )
                tl.store(at_query, row_max, inside(q_indexers[2], own))
                tl.store(at_query + 1, inverse, inside(q_indexers[2], own))
            at, mask = _tokens(out, out_indexers, batch, head, own, WIDTH)
            is_due = _write(at, mask, total * inverse[:, None], again)


@triton.jit
def _of_queries(
    statistics: tl.tensor, deltas: tl.tensor, place: tl.tensor, mask: tl.tensor, AXIS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each query's row maximum, inverse row sum and delta, to broadcast along a tile's AXIS."""
    return (
        tl.expand_dims(tl.load(statistics + 2 * place, mask, other=0.0), AXIS),
        tl.expand_dims(tl.load(statistics + 2 * place + 1, mask, other=0.0), AXIS),
        tl.expand_dims(tl.load(deltas + place, mask, other=0.0), AXIS),
    )


@triton.jit
def _where(sees: tl.tensor, weights: tl.tensor, d_scores: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.where(sees, weights, 0.0), tl.where(sees, d_scores, 0.0)


@triton.jit
def backward(
    own_a: tl.tensor,  # q and the upstream gradient, or k and v
    own_b: tl.tensor,
    other_a: tl.tensor,  # the other two
    other_b: tl.tensor,
    key_mask: tl.tensor,
    blocks: tl.tensor,
    lists: tl.tensor,
    statistics: tl.tensor,
    deltas: tl.tensor,  # each query's result times its upstream gradient
    d_a: tl.tensor,  # the gradient of q, or of k
    d_b: tl.tensor,  # None, or that of v
    factor: tl.tensor,
    scale: tl.tensor,
    own_a_indexers: tl.tuple,
    own_b_indexers: tl.tuple,
    other_a_indexers: tl.tuple,
    other_b_indexers: tl.tuple,
    d_a_indexers: tl.tuple,
    d_b_indexers: tl.tuple,
    visibility: tl.tuple,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS_PER_KV: tl.constexpr,
    NEGATES: tl.constexpr,
    PASSES: tl.constexpr,
    MODE: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """Each side computes the scores again, so that no two programs add to one gradient."""
    OWNS_KEYS: tl.constexpr = d_b is not None
    tiles, own_heads = tiles_along(visibility.owns, ROWS, INDEX), own_a_indexers[1].size
    program = tl.program_id(0).to(INDEX)
    stack, tile = banded(program, tl.num_programs(0) // tiles, tiles, _HEADS_AT_ONCE)
    first = (tile if OWNS_KEYS else tiles - 1 - tile) * ROWS
    batch, own_head = stack // own_heads, stack % own_heads
    own, last = first + tl.arange(0, ROWS), tl.minimum(first + ROWS, visibility.owns) - 1

    PIECES: tl.constexpr = (1, COLS // _SECOND_PASS_COLS)
    is_due = True
    for again in tl.static_range(PASSES):
        if is_due:
            mine_a = _loaded(own_a, own_a_indexers, batch, own_head, own, DEPTH)
            mine_b = _loaded(own_b, own_b_indexers, batch, own_head, own, WIDTH)
            total_a = tl.zeros((ROWS, DEPTH), tl.float32)
            total_b = tl.zeros((ROWS, WIDTH), tl.float32)
            if not OWNS_KEYS:
                place = (batch * own_heads + own_head) * visibility.owns + own
                mine = _of_queries(statistics, deltas, place, own < visibility.owns, 1)
            for member in range(HEADS_PER_KV if OWNS_KEYS else 1):
                head = own_head * HEADS_PER_KV + member if OWNS_KEYS else own_head  # of the queries
                other_head = head if OWNS_KEYS else head // HEADS_PER_KV
                visible = _visible_tiles(lists, visibility, head, first, last, ROWS, COLS)
                steps = _steps(visible, PIECES[again])
                for step in tl.range(steps, num_stages=1 if again else None):
                    start, hides = _tile_at(step, visible, lists, visibility, COLS, PIECES[again])
                    other = start + tl.arange(0, COLS // PIECES[again])
                    theirs_a = _loaded(other_a, other_a_indexers, batch, other_head, other, DEPTH)
                    theirs_b = _loaded(other_b, other_b_indexers, batch, other_head, other, WIDTH)
                    if OWNS_KEYS:
                        at = (batch * own_heads * HEADS_PER_KV + head) * visibility.others + other
                        theirs = _of_queries(statistics, deltas, at, other < visibility.others, 0)
                    row_max, inverse, delta = theirs if OWNS_KEYS else mine
                    scores = _scores(mine_a, theirs_a, NEGATES, MODE)
                    weights = tl.exp2((scores - row_max) * factor) * inverse
                    d_scores = weights * (_scores(mine_b, theirs_b, False, MODE) - delta)
                    if key_mask is not None:
                        key, keys = (
                            (own, visibility.owns) if OWNS_KEYS else (other, visibility.others)
                        )
                        is_real = _is_real(key_mask, visibility, batch, key, keys)
                        is_real = is_real[:, None] if OWNS_KEYS else is_real[None, :]
                        weights, d_scores = _where(is_real, weights, d_scores)
                    if again:
                        sees = _sees(blocks, visibility, head, own, start, _SECOND_PASS_COLS)
                        sees = sees if key_mask is None else sees & is_real
                        weights, d_scores = _where(sees, weights, d_scores)
                    elif hides:
                        seen = _sees(blocks, visibility, head, own, start, COLS)
                        weights, d_scores = _where(seen, weights, d_scores)
                    if OWNS_KEYS:
                        total_b = _add_weighted(
                            total_b, weights, theirs_b, sees if again else None, MODE
                        )
                    total_a = _add_weighted(
                        total_a, d_scores, theirs_a, sees if again else None, MODE
                    )

            at_a, mask_a = _tokens(d_a, d_a_indexers, batch, own_head, own, DEPTH)
            is_due = _write(at_a, mask_a, total_a * scale, again)
            if OWNS_KEYS:
                at_b, mask_b = _tokens(d_b, d_b_indexers, batch, own_head, own, WIDTH)
                is_due |= _write(at_b, mask_b, total_b, again)
