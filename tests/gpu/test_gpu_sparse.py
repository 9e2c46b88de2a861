import numpy as np
import pytest
import torch
from blocks import blocks_of, masked

import tilemul as tm
import tilemul.torch as tt
from tilemul.torch._backends.triton import _chips, _device, _tables

HALF, BRAIN, SINGLE = torch.float16, torch.bfloat16, torch.float32


def holed(shape, block):
    """About half full, with an empty block row and column."""
    mask = tm.layouts.random(shape, 0.7, block=block, seed=1).mask
    mask[1], mask[:, 0], mask[-1, -1] = False, False, True
    return tm.Layout(mask, block, shape)


@pytest.mark.parametrize(
    ("block", "shape", "dtype", "axis", "transpose", "gated"),
    [
        (16, (96, 64), HALF, -1, True, False),
        (16, (60, 70), SINGLE, 0, False, True),
        (32, (96, 288), BRAIN, -1, False, False),
        (32, (100, 90), HALF, 0, True, True),
        (64, (192, 192), HALF, 0, False, False),
        (128, (384, 300), BRAIN, -1, True, True),
        ((96, 32), (200, 96), HALF, 1, False, True),
        ((16, 160), (48, 400), HALF, -1, False, False),
        (3, (14, 11), SINGLE, 1, True, False),
        (1, (5, 6), HALF, -1, False, True),
    ],
)
def test_the_three_training_products(draw, check, block, shape, dtype, axis, transpose, gated):
    layout = holed(shape, block)
    dense = draw(*shape, dtype=torch.float64).requires_grad_()
    overhang = blocks_of(torch.ones_like(dense), layout) == 0
    values = blocks_of(dense.detach(), layout).to(dtype).masked_fill(overhang, float("nan"))
    x = draw(3, 7, shape[transpose], dtype=dtype).movedim(-1, axis).contiguous()
    gate = draw(layout.nblocks, dtype=SINGLE).requires_grad_() if gated else None
    wide_x = x.double().requires_grad_()
    wide_gate = gate.detach().double().requires_grad_() if gated else None

    options = {"axis": axis, "transpose": transpose, "gate": gate}
    result = tt.sparse_matmul(x.requires_grad_(), values.requires_grad_(), layout, **options)
    weight = masked(dense, layout, wide_gate)
    expected = (wide_x.movedim(axis, -1) @ (weight.T if transpose else weight)).movedim(-1, axis)
    check(result, expected)
    upstream = draw(*result.shape, dtype=dtype)
    result.backward(upstream)
    expected.backward(upstream.double())
    check(x.grad, wide_x.grad)
    check(values.grad, blocks_of(dense.grad, layout))
    if gated:
        check(gate.grad, wide_gate.grad)


@pytest.mark.parametrize("transpose", [False, True])
def test_a_hub_is_cut_into_segments(draw, check, launches, transpose):
    mask = np.zeros((50, 6), bool)
    mask[:, 2] = mask[3:44, 5] = mask[7, 0] = True
    layout = tm.Layout(mask.T if transpose else mask, 32, (170, 1590) if transpose else (1590, 170))
    dense, x = draw(*layout.shape), draw(20, 1590)
    weight = masked(dense.double(), layout)
    result = tt.sparse_matmul(x, blocks_of(dense, layout), layout, transpose=transpose)
    check(result, x.double() @ (weight.T if transpose else weight))
    assert [launch.kernel.fn.__name__ for launch, _ in launches] == ["spmm", "add_segments"]

    tables = launches[0][1][-1]
    lines = _tables.contents_of(len(tables), layout._values_shape, layout.shape).lines[transpose]
    cuts = tables[lines.cuts.start :][: 3 * lines.cuts.rows].view(-1, 3)
    segments = tables[lines.segments.start :][: 4 * lines.segments.rows].view(-1, 4)
    assert cuts[:, 2].count_nonzero() == 2
    assert segments[:, 2].max() <= 32


@pytest.mark.parametrize(("block", "transpose"), [(16, False), (32, True), ((64, 32), True)])
def test_neighbouring_lines_share_their_loads(draw, check, launches, monkeypatch, block, transpose):
    monkeypatch.setattr(_device, "chip_of", lambda _: _chips.H100._replace(multiprocessors=1))
    monkeypatch.setattr(_tables, "_LEAST_BLOCKS_PER_LOAD", dict.fromkeys((2, 4, 8), 1))
    layout = holed((200, 200), block)
    dense, x = draw(200, 200), draw(130, 200)
    weight, values = masked(dense.double(), layout), blocks_of(dense, layout)
    weight = weight.T if transpose else weight
    check(tt.sparse_matmul(x, values, layout, transpose=transpose), x.double() @ weight)
    assert launches[0][0].fixed["LINES"] > 1

    # The zeros of a neighbour's absent block must not meet an infinity.
    expected, is_stored = x.double() @ weight, masked(torch.ones_like(dense), layout) != 0
    x[3, 70] = torch.inf
    reached = is_stored[:, 70] if transpose else is_stored[70]
    expected[3, reached] = torch.inf * weight[70, reached]
    result = tt.sparse_matmul(x, values, layout, transpose=transpose)
    check(result.nan_to_num(99, 98, 97), expected.nan_to_num(99, 98, 97))


def test_nan_in_absent_or_closed_blocks_stays_out(draw, check):
    layout = tm.Layout([[1, 1], [0, 0], [1, 1]], 16)
    dense, x, gate = draw(48, 32), draw(5, 48), draw(4, dtype=SINGLE).fill_(1)
    gate[2:] = 0
    expected = x[:, :16].double() @ dense[:16].double()
    x[:, 16:] = float("nan")
    values = blocks_of(dense, layout).requires_grad_()
    result = tt.sparse_matmul(x, values, layout, gate=gate)
    check(result, expected)
    result.sum().backward()  # an upstream gradient with zero strides
    gradient = x.nan_to_num(0).double().T @ torch.ones_like(expected)
    check(values.grad, blocks_of(gradient, layout))


def test_no_blocks_and_no_samples(draw, check):
    for mask, samples in ((np.zeros((2, 2)), 3), (np.ones((2, 2)), 0)):
        layout = tm.Layout(mask, 16)
        x, values = draw(samples, 32).requires_grad_(), draw(layout.nblocks, 16, 16)
        result = tt.sparse_matmul(x, values.requires_grad_(), layout)
        result.sum().backward()
        check(result, torch.zeros(samples, 32))
        check(x.grad, torch.zeros(samples, 32))
        check(values.grad, torch.zeros_like(values))


@pytest.mark.parametrize("lengths", [[20], [600], [30, 0, 530]])
def test_sampled_sums_lists_into_out(draw, check, lengths):
    layout = holed((70, 90), 32)
    a, b = [draw(n, 70).T for n in lengths], [draw(n, 90) for n in lengths]
    out, gate = draw(layout.nblocks, 32, 32).mT, draw(layout.nblocks, dtype=SINGLE)
    product = blocks_of(torch.cat(a, 1).double() @ torch.cat(b).double(), layout)
    expected = 2 * gate[:, None, None] * product + out
    check(tt.sampled_matmul(a, b, layout, out, alpha=2, beta=1, gate=gate), expected)


def test_sampled_pair_takes_each_calls_factor(draw, check):
    layout, a, b = holed((50, 40), 16), draw(50, 19), draw(19, 40)
    expected = blocks_of(a.double() @ b.double(), layout)
    for alpha in (1, -2):
        check(tt.sampled_matmul(a, b, layout, alpha=alpha), alpha * expected)


def test_a_closed_gate_keeps_nan_out_beside_open_ones(draw, check):
    layout = tm.Layout(np.ones((1, 6)), 32)  # a full run of blocks, and a short one
    a, b, gate = draw(32, 9), draw(9, 192), draw(6, dtype=SINGLE).fill_(2)
    gate[[1, 5]] = 0
    a[0, 0] = float("nan")
    expected = 2 * blocks_of(a.double() @ b.double(), layout)
    expected[[1, 5]] = 0
    b[:, 32:64] = float("nan")
    check(tt.sampled_matmul(a, b, layout, gate=gate).nan_to_num(99), expected.nan_to_num(99))


def test_sampled_gradients(draw, check):
    layout = holed((50, 40), 16)
    ours = [draw(50, 19).requires_grad_(), draw(19, 40).requires_grad_()]
    wide = [t.detach().double().requires_grad_() for t in ours]
    upstream = draw(layout.nblocks, 16, 16)
    tt.sampled_matmul(*ours, layout).backward(upstream)
    blocks_of(wide[0] @ wide[1], layout).backward(upstream.double())
    for operand, reference in zip(ours, wide, strict=True):
        check(operand.grad, reference.grad)


@pytest.mark.parametrize(("norm", "order"), [("max", float("inf")), ("l2", 2)])
@pytest.mark.parametrize(("block", "dtype"), [((32, 16), BRAIN), ((3, 150), SINGLE)])
def test_block_scores(draw, norm, order, block, dtype):
    a = [draw(n, 40, dtype=dtype).T for n in (33, 5)]
    b = [draw(n, 170, dtype=dtype) for n in (33, 5)]
    a[0][0, 0] = float("nan")
    a[1][-1, 1], b[1][1] = 1e25, 1e-25  # their squares lie beyond float32
    left, right = (
        torch.stack([part.norm(order, dim=0) for part in x.double().split(side)])
        for x, side in ((torch.cat(a, 1), block[0]), (torch.cat(b).T, block[1]))
    )
    out = draw(len(left), len(right), dtype=SINGLE)
    expected = 2 * left @ right.T + 0.5 * out
    tt.block_scores(a, b, block, norm, out, alpha=2, beta=0.5)
    torch.testing.assert_close(out, expected.float(), rtol=1e-5, atol=1e-5, equal_nan=True)
    out.fill_(4)
    assert (tt.block_scores(a, b, block, norm, out, alpha=0, beta=0.5) == 2).all()


def test_a_layer_rewires_and_its_checkpoint_runs_on_the_cpu(draw, monkeypatch):
    x = draw(8, 64, dtype=SINGLE)
    layer = tt.BlockSparseLinear(64, 48, density=0.4, block=16).to(x.device)
    optimizer, before = torch.optim.AdamW(layer.parameters()), layer.layout
    rewiring = tt.Rewiring(layer, optimizer, every=1)
    layer(x).square().sum().backward()
    optimizer.step()
    rewiring.step()
    assert layer.layout != before
    result = layer(x)
    monkeypatch.delenv("TILEMUL_TORCH_BACKEND")
    on_cpu = tt.BlockSparseLinear(64, 48)
    on_cpu.load_state_dict(layer.state_dict())
    torch.testing.assert_close(result.cpu(), on_cpu(x.cpu()))
