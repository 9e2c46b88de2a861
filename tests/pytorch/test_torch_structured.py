"""tt.attention and tt.grouped_matmul. products.py has the latter under every transform."""

import functools

import fuzz
import pytest
import torch
from exact import Draw
from softmax import visibility
from torch.autograd import forward_ad, gradcheck
from torch.func import grad, hessian, jacrev, vmap
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import tilemul as tm
import tilemul.torch as tt
from tilemul.torch._ops import _index

LAYOUT = tm.Layout([[1, 0, 1], [0, 1, 1]], (2, 3), (4, 7))
KEY_MASK = torch.tensor([[True] * 7, [True, False] * 3 + [True]])
OPTIONS = {"layout": LAYOUT, "causal": True, "window": 5, "key_mask": KEY_MASK, "scale": 0.4}
HIDDEN = torch.tensor(~visibility((2, 4, 4), (2, 2, 7), **OPTIONS))
ours = functools.partial(tt.attention, **OPTIONS)


def inputs(*outer, dtype=torch.float64):
    shapes = (2, 4, 4, 3), (2, 2, 7, 3), (2, 2, 7, 2)
    return [torch.randn(*outer, *shape, dtype=dtype, requires_grad=True) for shape in shapes]


def theirs(q, k, v):
    k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
    return (0.4 * q @ k.mT).masked_fill(HIDDEN, -torch.inf).softmax(3) @ v


@pytest.mark.kernels
@pytest.mark.parametrize(("budget", "count"), [(300, 80), (20_000, 40), (500_000, 8)])
def test_random_cases(budget, count):
    for seed in range(count):
        fuzz.check(fuzz.attention.backward, Draw(seed, budget))


def test_gradcheck():
    assert gradcheck(ours, inputs(), check_batched_grad=True)
    for shapes in [(5, 3), (3, 3, 2)], [(2, 5), (5, 3)]:
        a, b = (torch.randn(x, dtype=torch.complex128, requires_grad=True) for x in shapes)
        assert gradcheck(tt.grouped_matmul, (a, b, torch.tensor([2, 2, 5])), check_forward_ad=True)


def test_gradients_of_a_sum_and_of_one_operand():
    q, k, v = inputs()
    assert_close(
        *(torch.autograd.grad(f(q.detach(), k, v.detach()).sum(), k) for f in (ours, theirs))
    )


@pytest.mark.parametrize(
    "axes",
    [
        [(1, 4), (3, 4), (3, 4)],
        [(3, 4), (1, 4), (1, 4)],
        [(1, 1), (1, 4), (3, 1)],
        [(3, 4), (3, 1), (1, 4)],
    ],
)
@pytest.mark.parametrize("masks", [1, 3])
def test_axes_of_size_one_are_broadcast_as_in_pytorch(axes, masks):
    tensors = [torch.randn(*x, 5, 8, dtype=torch.float64, requires_grad=True) for x in axes]
    mask = torch.arange(5) <= torch.arange(1, masks + 1)[:, None]

    def attend(q, k, v):
        return tt.attention(q, k, v, key_mask=mask)

    def sdpa(q, k, v):
        k = k.expand(3, 4, 5, 8)  # PyTorch's scores must have the mask's batch
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask[:, None, None])

    def mapped(*tensors):
        return vmap(attend, (None, 0, None))(tensors[0], tensors[1][None], tensors[2])[0]

    def with_gradients(function):
        result = function(*tensors)
        return result, *torch.autograd.grad(result.square().sum(), tensors)

    torch.compiler.reset()
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=masks == 3)
    for function in attend, mapped, compiled:
        assert_close(with_gradients(function), with_gradients(sdpa))


def test_the_gradients_of_large_logits():
    q = torch.full((1, 1, 20, 1), 1e15)
    v = torch.ones(1, 1, 2, 1, requires_grad=True)
    tt.attention(q, q[:, :, :2], v).sum().backward()
    assert v.grad.flatten().tolist() == [10, 10]


def test_a_query_that_sees_nothing_has_zero_gradients():
    q, k, v = inputs()
    result = tt.attention(q, k, v, key_mask=torch.zeros(2, 7, dtype=torch.bool))
    gradients = torch.autograd.grad(result, (q, k, v), torch.full_like(result, torch.nan))
    assert not any(x.any() for x in (result, *gradients))


def test_training_stores_no_scores():
    """All of them would be a terabyte."""
    x = torch.ones(1, 1, 1 << 19, 2, requires_grad=True)
    tt.attention(x, x, x, causal=True, window=1).sum().backward()
    assert (x.grad == 1).all()


@pytest.mark.threads
def test_threads_that_share_a_head_give_the_same_bits():
    tensors, found = [torch.randn(1, 3, 500, 32, requires_grad=True) for _ in range(3)], []
    before = torch.get_num_threads()
    for threads in 1, 2, 16, before:
        torch.set_num_threads(threads)
        result = tt.attention(*tensors, causal=True, window=200)
        found.append(torch.stack(torch.autograd.grad(result, tensors, result.detach())))
    assert all(torch.equal(x, found[0]) for x in found)


def test_transforms():
    def compare(transform, arguments):
        assert_close(transform(ours)(*arguments), transform(theirs)(*arguments))

    q, k, v = inputs()
    compare(lambda f: jacrev(f, (0, 1, 2)), (q, k, v))
    compare(vmap, inputs(3))
    compare(lambda f: vmap(grad(lambda *x: f(*x).sum(), 1), (1, None, None)), (q[:, None], k, v))


def test_other_derivatives_are_refused_by_name():
    q, k, v = inputs()
    (first,) = torch.autograd.grad(ours(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        (first.square().sum() + q.sum()).backward()
    with pytest.raises(NotImplementedError, match="derivatives"):
        hessian(lambda q: ours(q, k, v).sum())(q)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        ours(forward_ad.make_dual(q.detach(), torch.ones_like(q)), k.detach(), v.detach())


def test_operators_meet_pytorchs_contract():
    ops, options = torch.ops.tilemul, ([_index.new_index(LAYOUT, "cpu")], [2, 3], True, 5, None)
    torch.library.opcheck(ops.attention, (*inputs(), KEY_MASK, *options))
    arguments = *[x.detach() for x in inputs(dtype=torch.bfloat16)], None, *options
    result, statistics = ops.attention(*arguments)
    torch.library.opcheck(ops.attention_backward, (result.clone(), result, statistics, *arguments))
    for shapes in [(5, 3), (2, 3, 4)], [(3, 5), (5, 4)]:
        a, b = (torch.randn(x, requires_grad=True) for x in shapes)
        torch.library.opcheck(ops.grouped_matmul, (a, b, torch.tensor([2, 5], dtype=torch.int32)))


def test_compiling():
    def function(q, k, v, w, offsets, layouts):
        mixed = tt.attention(q, k, v, layouts, causal=True, window=5, key_mask=KEY_MASK, scale=0.3)
        return tt.grouped_matmul(mixed.flatten(0, 2), w.mT, offsets).square().sum()

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    tensors = *inputs(), torch.randn(2, 3, 2, dtype=torch.float64, requires_grad=True)
    other = tm.Layout([[1]], (4, 7))
    for end, layouts in (3, LAYOUT), (20, LAYOUT), (20, [LAYOUT, other] * 2):
        losses = [f(*tensors, torch.tensor([end, 32]), layouts) for f in (compiled, function)]
        assert_close(*([loss, *torch.autograd.grad(loss, tensors)] for loss in losses))


def test_one_compiled_graph_serves_every_length():
    graphs = []
    attend = functools.partial(tt.attention, causal=True, window=4)
    compiled = torch.compile(
        lambda x: attend(x, x, x),
        backend=lambda graph, _: graphs.append(graph) or graph,
        dynamic=True,
    )
    for tokens in 5, 9, 30:
        x = torch.randn(2, 3, tokens, 8)
        assert torch.equal(compiled(x), attend(x, x, x))
    assert len(graphs) == 1


def test_autocast_and_flops():
    q, k, v = inputs(dtype=torch.float32)
    with torch.autocast("cpu"), FlopCounterMode(display=False) as counter:
        assert ours(q, k, v).dtype == torch.bfloat16
        assert tt.grouped_matmul(q[0, 0], k[0].mT, torch.tensor([1, 4])).dtype == torch.bfloat16
    assert counter.get_total_flops() == 2 * (8 * 4 * 7 * (3 + 2) + 4 * 3 * 7)


def test_a_weight_s_gradient_lies_as_the_weight_does():
    w = torch.randn(2, 4, 3).mT.requires_grad_()
    loss = tt.grouped_matmul(torch.randn(5, 3), w, torch.tensor([2, 5])).sum()
    assert torch.autograd.grad(loss, w)[0].stride() == w.stride()


@pytest.mark.parametrize("records", [False, True])
def test_bad_arguments(records):
    q, k, v = (x.requires_grad_(records) for x in inputs())
    a, b = q[0, 0], k[0].mT
    for call, error, message in [
        (lambda: tt.attention(q, k.float(), v), TypeError, "q is torch.float64 but k is"),
        (lambda: tt.attention(q.long(), k.long(), v.long()), TypeError, "real floating-point"),
        (lambda: tt.attention(q, k, None), TypeError, "v must be a tensor"),
        (lambda: tt.attention(q, k, q), ValueError, "only their features"),
        (lambda: tt.attention(q[0], k[0], v[0]), ValueError, "q must have the axes"),
        (lambda: tt.attention(q, k, v, key_mask=KEY_MASK.float()), TypeError, "additive bias"),
        (lambda: tt.attention(q, k, v, key_mask=KEY_MASK.numpy()), TypeError, "must be a tensor"),
        (lambda: tt.attention(q, k, v, dropout_p=0.1), TypeError, "dropout"),
        (lambda: tt.attention(k, k, v, LAYOUT), ValueError, "the layout has shape"),
        (lambda: tt.grouped_matmul(a, b, torch.tensor([3, 2])), ValueError, "must not fall"),
        (lambda: tt.grouped_matmul(a, b, torch.tensor([1.0, 4])), TypeError, "hold integers"),
        (lambda: tt.grouped_matmul(a, b, [1, 4]), TypeError, "offsets must be a tensor"),
        (lambda: tt.grouped_matmul(a, b.float(), torch.tensor([1, 4])), TypeError, "but b is"),
    ]:
        with pytest.raises(error, match=message):
            call()
