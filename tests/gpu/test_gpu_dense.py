import functools
import random
import re

import pytest
import torch

import tilemul as tm
import tilemul.torch as tt
from tilemul.torch._backends.triton import _chips, _dense, _device, _indexing, _tiles

DTYPES = [torch.float16, torch.bfloat16, torch.float32]


def exact(subscripts, *operands):
    return torch.einsum(subscripts, *(t.cpu().double() for t in operands))


def shuffled(tensor, rng):
    """The same values at other strides, amid NaN, so that a stray read shows."""
    order = rng.sample(range(tensor.ndim), tensor.ndim)
    margins = [rng.choice([0, 0, 1, 8]) for _ in order]
    shape = [tensor.shape[dim] + margin for dim, margin in zip(order, margins, strict=True)]
    view = tensor.new_full(shape, float("nan"))[tuple(slice(margin, None) for margin in margins)]
    return view.permute([order.index(dim) for dim in range(tensor.ndim)]).copy_(tensor)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("a", "b"),
    [((37, 70), (70, 45)), ((70,), (70, 45)), ((45, 70), (70,)), ((2, 1, 17, 9), (3, 9, 20))],
)
def test_matmul_and_its_gradients(draw, check, a, b, dtype):
    operands = [draw(*shape, dtype=dtype).requires_grad_() for shape in (a, b)]
    wide = [t.detach().double().requires_grad_() for t in operands]
    result, expected = tt.matmul(*operands), wide[0] @ wide[1]
    check(result, expected)
    upstream = draw(*result.shape, dtype=dtype)
    result.backward(upstream)
    expected.backward(upstream.double())
    for ours, reference in zip(operands, wide, strict=True):
        check(ours.grad, reference.grad)


def forced(tile, subscripts, *operands, **options):
    """A plan with the tile whose name starts so."""
    plan = functools.partial(tt.plan, subscripts, *operands, **options)
    wants_tma = "tma" in tile or "persistent" in tile
    if wants_tma and _device.chip_of(operands[0].device).capability < 90:
        pytest.skip("needs Hopper")
    return plan(candidate=[text.startswith(tile) for text in plan().candidates].index(True))


def tiles(is_skewed):
    wanted = [x for x in _tiles.GEMM_TILES if (x.kernel == "gemm-skewed") == is_skewed]
    return pytest.mark.parametrize("tile", wanted, ids=str)


@tiles(is_skewed=False)
def test_every_tile_with_ragged_edges(draw, check, launches, tile):
    m, n, k = tile.rows + 8, tile.cols + 8, 2 * tile.depth + 8
    a, b, out = draw(m, k), draw(n, k).T, draw(m, n)
    plan = forced(str(tile).split(",")[0], "ij,jk->ik", a, b, alpha=2, beta=-1)
    expected = 2 * exact("ij,jk->ik", a, b) - out.cpu()
    check(plan(a, b, out=out), expected)
    used = launches[0][0].fixed
    assert (used["ROWS"], used["COLS"] + used["MORE_COLS"]) == (tile.rows, tile.cols)
    assert used["DESCRIPTORS"] == tile.uses_tma


@tiles(is_skewed=True)
def test_skewed_tiles_write_rows_of_any_alignment(draw, check, tile):
    width = 2 * tile.rows + tile.cols + 257  # so that the last tile is nearly empty
    a, b, buffer = draw(515, 16), draw(width, 16).T, draw(517, width + tile.warps // 2)
    expected, out = buffer.cpu().double(), buffer[:515, :width]
    expected[:515, :width] -= exact("ij,jk->ik", a, b)
    name = f"gemm-skewed {tile.rows}x{tile.cols}"
    forced(name, "ij,jk->ik", a, b, out=out, alpha=-1, beta=1)(a, b, out=out)
    check(buffer, expected)


def test_tiles_in_several_groups(draw, check):
    a, b = draw(170, 16), draw(16, 180)
    check(forced("gemm 16x64", "ij,jk", a, b)(a, b), exact("ij,jk", a, b))


@pytest.mark.parametrize("tile", ["gemm-tma", "gemm-persistent"])
@pytest.mark.parametrize("subscripts", ["bij,bjk->bik", "bji,kbj->bik"])
def test_the_copy_engine_serves_batches(draw, check, monkeypatch, tile, subscripts):
    chip = _device.chip_of(draw(1).device)._replace(multiprocessors=4)  # so they take turns
    monkeypatch.setattr(_device, "chip_of", lambda _: chip)
    size = {"b": 3, "i": 136, "j": 72, "k": 264}
    a, b = (draw(*map(size.get, term)) for term in subscripts[:7].split(","))
    check(forced(tile, subscripts, a, b)(a, b), exact(subscripts, a, b))


@pytest.mark.parametrize("flip_a", [False, True])
@pytest.mark.parametrize("flip_b", [False, True])
def test_tensor_descriptors_in_each_orientation(draw, check, flip_a, flip_b):
    a = draw(72, 136).T if flip_a else draw(136, 72)
    b = draw(40, 72).T if flip_b else draw(72, 40)
    check(forced("gemm-tma", "ij,jk", a, b)(a, b), exact("ij,jk", a, b))
    assert not any("tma" in text for text in tt.plan("ij,jk", a[1:, 1:], b[1:]).candidates)


@pytest.mark.parametrize(("rows", "cols", "depth"), [(20, 30, 2100), (1, 5, 9000), (1, 1, 40000)])
def test_split_k_into_a_strided_out(draw, check, rows, cols, depth):
    a, b = draw(rows, depth), draw(depth, cols)
    buffer = draw(cols, 2 * rows, dtype=torch.float32)
    expected, out = buffer.cpu().double(), buffer[:, ::2].T
    expected[:, ::2] = 3 * expected[:, ::2] + 0.5 * exact("ij,jk->ki", a, b)
    candidates = tt.plan("ij,jk->ik", a, b, out=out).candidates
    split = next(i for i, text in enumerate(candidates) if not text.endswith("K in 1"))
    tt.plan("ij,jk->ik", a, b, out=out, alpha=0.5, beta=3, candidate=split)(a, b, out=out)
    check(buffer, expected)


@pytest.mark.parametrize(
    ("subscripts", "sizes"),
    [
        ("fbea,ecfd->dcba", (8, 4, 6, 16, 2, 8)),
        ("adb,cd->cba", (24, 8, 20, 16)),  # the unit strides cross on N
        ("adb,cd->cba", (8, 4, 48, 16)),  # on M
        ("dac,bcd->ba", (20, 18, 8, 24)),  # on K
        ("abc,abd->cda", (3, 20, 17, 18)),  # the result's lies on the batch
        ("ab,ab->a", (70, 33)),
        ("aab,bc->c", (3, 4, 5)),
        ("a,b->ab", (33, 40)),
        ("abc->ca", (5, 6, 7)),
        ("aa->", (9,)),
        ("ab,bc,cd,d->a", (17, 18, 19, 20)),
    ],
)
def test_contractions(draw, check, subscripts, sizes):
    size = dict(zip("abcdef", sizes, strict=False))
    terms = subscripts.split("->")[0].split(",")
    operands = [draw(*(size[label] for label in term)) for term in terms]
    check(tt.einsum(subscripts, *operands), exact(subscripts, *operands))


@pytest.mark.parametrize("seed", range(6 if torch.cuda.is_available() else 20))
def test_random_contractions_at_random_strides(draw, check, seed):
    rng = random.Random(seed)
    roles = {
        label: rng.choice(["ac", "bc", "ab", "ab", "ac", "bc", "abc", "a"]) for label in "uvwxy"
    }
    size = {label: rng.choice([1, 2, 3, 4, 6, 8]) for label in roles}
    terms = [[label for label in rng.sample(list(roles), 5) if t in roles[label]] for t in "abc"]
    subscripts = "{},{}->{}".format(*map("".join, terms))
    dtype = rng.choice(DTYPES)
    a, b, out = (shuffled(draw(*(size[x] for x in term), dtype=dtype), rng) for term in terms)
    expected = exact(subscripts, a, b) - out.cpu()
    count = len(tt.plan(subscripts, a, b, out=out).candidates)
    plan = tt.plan(subscripts, a, b, out=out, beta=-1, candidate=rng.randrange(count))
    check(plan(a, b, out=out), expected)


def test_half_accumulates_in_float32(draw, check):
    ones = draw(4099, 17).fill_(1)
    out = draw(17, 17, dtype=torch.float32)
    check(tt.matmul(ones.T, ones, out=out), torch.full((17, 17), 4099.0))


def test_out_is_not_read_without_beta(draw, check):
    for depth in (9, 0):
        a, b = draw(17, depth), draw(depth, 13)
        check(tt.matmul(a, b, out=draw(17, 13).fill_(float("nan"))), exact("ij,jk", a, b))
    assert tt.matmul(draw(0, 3), draw(3, 4)).shape == (0, 4)


def test_out_may_overlap_an_operand(draw, check):
    a, b = draw(70, 70), draw(70, 70)
    expected = exact("ji,jk->ik", a, b)
    check(tt.matmul(a.T, b, out=a), expected)


def test_float32_is_exact_until_tf32_is_allowed_and_then_rounded(draw, check, request):
    a = draw(128, 128, dtype=torch.float32).fill_(1 + 2**-11 + 2**-15)
    a[::2] *= -1
    identity = torch.eye(128, device=a.device)
    check(tt.matmul(a, identity), a)
    request.getfixturevalue("tf32")
    for product in (tt.matmul(a, identity), tt.matmul(identity, a.T).T):
        check(product, a.sign() * (1 + 2**-10))


def test_tf32_keeps_what_is_not_finite(draw, check, tf32):
    a = draw(32, 32, dtype=torch.float32).fill_(0)
    a.view(torch.int32)[:4, 0] = torch.tensor([0x7F800000, 0x7F800001, 0x7FFFFFFF, -1])
    column = tt.matmul(a, torch.ones_like(a))[:5, 0]
    check(column.nan_to_num(1, 2), torch.tensor([2, 1, 1, 1, 0]))


@pytest.mark.parametrize(("dtype", "later"), [(DTYPES[0], "tf32"), (DTYPES[1], "half")])
def test_a_chain_of_halves_stays_on_the_tensor_cores(draw, monkeypatch, dtype, later):
    monkeypatch.setattr(_device, "INTERPRETED", False)  # which multiplies bfloat16 as float32
    monkeypatch.setattr(_device, "check", lambda *_: None)
    modes = []
    monkeypatch.setattr(_device.Launch, "__call__", lambda x, *_: modes.append(x.fixed["MODE"]))
    tt.einsum("ij,jk,kl,lm", *[draw(64, 64, dtype=dtype)] * 4)
    assert set(modes) == {"half", later}
    assert modes[-1] == later


def test_an_intermediate_of_float16_does_not_overflow(draw, check):
    large, small = draw(32, 32).fill_(256), draw(32, 64).fill_(2**-14)
    result = tt.einsum("ij,jk,kl", large, large, small, optimize=[(0, 1), (0, 1)])
    check(result, torch.full((32, 64), 4096))


def test_offsets_beyond_32_bits(draw, check):
    b = draw(16, 24)
    # Only the pages that are written get memory on a CPU.
    a = b.new_empty(2**31 + 2**28 + 16).as_strided((10, 16), (2**28, 1)).copy_(draw(10, 16))
    assert _indexing.TensorMeta.of(a).reach > 2**31
    check(tt.matmul(a, b), exact("ij,jk", a, b))
    check(tt.matmul(a, b[:, 0]), exact("ij,j", a, b[:, 0]))
    check(tt.matmul(b[:10], b.T, out=a), exact("ij,kj", b[:10], b))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64, torch.int32])
def test_other_types_are_refused(draw, dtype):
    with pytest.raises(TypeError, match=f"GPU kernels take .* not {dtype}"):
        tt.matmul(draw(4, 4, dtype=dtype), draw(4, 4, dtype=dtype))


def test_tuning_is_stored_and_followed(draw, check, launches, monkeypatch, tmp_path):
    from tilemul.torch._backends.triton import _einsum

    a, b = draw(20, 40), draw(40, 30)

    def tile_of(**options):
        tt.plan("ij,jk", a, b, **options)(a, b)
        return [launches[-1][0].fixed[name] for name in ("ROWS", "COLS", "DEPTH")]

    untuned = tile_of()
    monkeypatch.setattr(_einsum, "_TUNED_CANDIDATES", 3)

    def third(samplers, budget):
        assert min(sample() for sample in samplers) > 0
        return 2

    monkeypatch.setattr(_einsum._contest, "winner", third)
    check(tt.tune("ij,jk", a, b)(a, b), exact("ij,jk", a, b))
    _einsum._store.forget()
    assert tile_of() == tile_of(candidate=2) != untuned
    assert list(tmp_path.glob("*.json"))
    with pytest.raises(ValueError, match="candidate 99"):
        tt.plan("ij,jk", a, b, candidate=99)


@pytest.mark.parametrize(
    ("m", "k", "n", "choice"),
    [
        (8192, 8192, 8192, r"gemm-(tma|persistent) 128x256.* K in 1$"),
        (1460, 1460, 1460, r"gemm 128x144.* K in 1$"),
        (4097, 4097, 4097, r"gemm 128x128"),
        (16, 1024, 4096, r"gemm 64x32.* K in 1$"),
        (16, 500_000, 16, r"gemm 64x16.* K in 132$"),
        (1, 1024, 4096, r"reduce.* K in 1$"),
    ],
)
def test_the_rule_suits_the_tile_to_the_shape(monkeypatch, m, k, n, choice):
    monkeypatch.setattr(_device, "chip_of", lambda device: _chips.H100)
    axes = tuple(map(_dense.ProblemAxis, "mnk", (m, n, k), [(k, 0, n), (0, 1, 1), (1, n, 0)]))
    problem = _dense.Problem(axes, (torch.float16,) * 3, "half", True)
    assert re.match(choice, str(_dense.DensePlan(problem, torch.device("cpu")).candidates[0]))


def test_a_kept_launch_follows_its_tensors_and_scales(draw, check):
    buffer = draw(20 * 24 + 1)
    for start, alpha, beta in ((0, 1, 0), (0, 2, 0), (1, 1, 0), (0, 1, 1), (0, 3, -1), (1, 2, 0)):
        a, b, out = draw(20, 32), draw(32, 24), buffer[start:][: 20 * 24].view(20, 24)
        expected = alpha * exact("ij,jk", a, b) + beta * out.cpu()
        check(tt.matmul(a, b, out, alpha=alpha, beta=beta), expected)


def test_a_signature_is_planned_once(draw, monkeypatch):
    x, layout = draw(32, 32), tm.Layout([[1, 0], [1, 1]], 16)
    calls = [
        lambda: tt.matmul(x, x),
        lambda: tt.einsum("ij,jk,kl", x, x, x),
        lambda: tt.linear(x, x, x[0], activation="gelu"),
        lambda: tt.sparse_matmul(x, x.view(4, 16, 16)[:3], layout),
        lambda: tt.sampled_matmul(x, x, layout),
        lambda: tt.grouped_matmul(x, x, torch.tensor([5, 32])),
        lambda: tt.attention(*[x[None, None]] * 3, layout),
    ]
    before = [call() for call in calls]
    monkeypatch.setattr(_device.Launch, "__init__", None)
    assert all(torch.equal(call(), result) for call, result in zip(calls, before, strict=True))
