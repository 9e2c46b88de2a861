"""The way that a call takes: past the dispatcher if it can, and as an operator if it must."""

import copy
import io
import os
import pickle
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from isolated import isolated, python
from products import CASES, LAYOUT
from python_calls import python_calls
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from versions import KEEPS_CASTS_OF_INFERENCE_MODE

import tilemul as tm
import tilemul.torch as tt
from tilemul import _native
from tilemul.torch import _library
from tilemul.torch._backends import cpu
from tilemul.torch._ops import _index

FUNCTIONS = {name: case for name, case in CASES.items() if "layer" not in name}
every_function = pytest.mark.parametrize("case", FUNCTIONS.values(), ids=FUNCTIONS)


class Seen(TorchDispatchMode):
    """The operators that run, and their arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls.append((function.name(), args))
        return function(*args, **(kwargs or {}))

    def arguments_of(self, prefix):
        return [args for name, args in self.calls if name.startswith(prefix)]


def has_operator(graph):
    return any("tilemul" in str(node.target) for node in graph.nodes)


def test_the_first_calls_do_not_import_the_compiler():
    code = """
import sys, torch, tilemul.torch as tt
x = torch.ones(4, 4, requires_grad=True)
(tt.matmul(x, x) + tt.linear(x, x) + tt.BlockSparseLinear(4, 4, block=2)(x)).sum().backward()
tt.block_scores(x, x, 2)
print("torch._dynamo" in sys.modules)
"""
    assert python(code) == "False"


def test_plain_calls_run_little_python_even_on_new_sizes():
    def count(n):
        x, weight = torch.ones(n, n + 1), torch.nn.Parameter(torch.ones(n + 2, n + 1))
        with torch.no_grad(), python_calls() as calls:
            results = tt.matmul(x, weight.T), tt.linear(x, weight, weight[:, 0], activation="relu")
        assert_close(results, (x @ weight.T, x @ weight.T + 1))
        return len(calls)

    count(2)
    assert count(3) == count(300) <= 4


def test_a_forced_candidate_is_planned_once(monkeypatch):
    a, b = torch.randn(20, 30), torch.randn(30, 40)
    forced = tt.plan("ij,jk->ik", a, b, candidate=1)
    forced(a, b)
    monkeypatch.setattr(cpu, "einsum", None)
    assert_close(forced(a, b), a @ b)


@every_function
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_plain_call_passes_no_operator(case, needs_gradient, monkeypatch):
    arguments = [x.requires_grad_(needs_gradient) for x in case.arguments()]
    expected = case.theirs(*arguments)
    monkeypatch.setattr(_library, "_below_autograd", None)  # which every operator's call reaches
    result = case.ours(*arguments)
    assert_close(result, expected)
    if needs_gradient:
        assert_close(*(torch.autograd.grad(y.sum(), arguments) for y in (result, expected)))


@every_function
def test_modes_tracers_and_subclasses_see_an_operator(case):
    arguments, others = case.arguments(), case.arguments()
    expected = case.theirs(*others)
    case.ours(*arguments)  # a cached call must not slip past them
    with Seen() as seen:
        case.ours(*arguments)
    assert len(seen.arguments_of("tilemul::")) == 1

    class Module(torch.nn.Module):
        def forward(self, *tensors):
            return case.ours(*tensors)

    for traced in (
        make_fx(Module())(*arguments),
        make_fx(Module(), tracing_mode="symbolic")(*arguments),
        torch.export.export(Module(), arguments).module(),
    ):
        assert has_operator(traced.graph)
        assert_close(traced(*others), expected)
    assert_close(case.ours(*map(TwoTensor, arguments, others)).b, expected)

    class Marked(torch.Tensor):
        pass

    assert type(case.ours(*(x.as_subclass(Marked) for x in arguments))) is Marked


@every_function
def test_compiled_values_and_gradients(case):
    arguments = [x.requires_grad_() for x in case.arguments()]
    torch.compiler.reset()
    results = (
        torch.compile(case.ours, fullgraph=True, backend="aot_eager")(*arguments),
        case.theirs(*arguments),
    )
    assert_close(*results)
    assert_close(*(torch.autograd.grad(y.sin().sum(), arguments) for y in results))


def test_the_other_operators_meet_pytorchs_contract():
    x, weight, bias = (t.requires_grad_() for t in CASES["linear None"].arguments())
    ops = torch.ops.tilemul
    torch.library.opcheck(ops.linear, (x, weight, bias, "gelu"))
    torch.library.opcheck(ops.matmul, (x, weight.detach().T, torch.float64, 2, True))
    a, b = x[0].detach(), weight.detach().T
    torch.library.opcheck(ops.matmul_out, (a, b, torch.float64, a @ b, 2, 1))
    torch.library.opcheck(ops.block_scores, ([a], [b], [2, 2], "l2", 2.0))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_an_operator_refuses_an_out_of_another_shape(device):
    a, b, out = (torch.ones(shape, device=device) for shape in [(2, 3), (3, 4), (2, 5)])
    with pytest.raises(ValueError, match="shape"):
        torch.ops.tilemul.matmul_out(a, b, a.dtype, out, 1, 0)
    with pytest.raises(ValueError, match="shape"):
        torch.ops.tilemul.einsum_out("ij,jk->ik", [a, b], [False] * 2, a.dtype, "", out, 1, 0)


def test_flops_are_counted():
    a, b, layer = torch.ones(2, 3), torch.ones(3, 7), tt.BlockSparseLinear(7, 5, layout=LAYOUT)
    for call, flops in [
        (lambda: tt.matmul(a, b), 2 * 2 * 3 * 7),
        (lambda: tt.matmul(a, b, torch.empty(2, 7)), 2 * 2 * 3 * 7),
        (lambda: tt.linear(a, b.T, b[0], activation="relu"), 2 * 2 * 3 * 7),
        (lambda: tt.einsum("ij,jk,lk", a, b, b, optimize=[(0, 1), (0, 1)]), 2 * 2 * (2 * 3 * 7)),
        (lambda: layer(b).sum().backward(), 2 * (2 * 3 * layer.values.numel())),
    ]:
        with FlopCounterMode(display=False) as counter:
            call()
        assert counter.get_total_flops() == flops


def test_a_layer_is_built_and_trained_under_fake_tensors():
    with FakeTensorMode():
        layer = tt.BlockSparseLinear(64, 32, density=0.5, block=8, gated=True).weight_norm()
        result = layer(torch.empty(3, 64))
        result.sum().backward()
    assert (result.shape, layer.values.grad.shape) == ((3, 32), (16, 8, 8))
    assert "density=0.5" in repr(layer)


@pytest.mark.parametrize("watched", [False, True])
def test_the_backward_pass_keeps_the_path_and_the_limit(watched, monkeypatch):
    from tilemul._ops import _einsum

    largest, plan = [], _einsum.CheckedEinsum.plan_steps

    def noting(einsum):
        largest.extend(np.prod(step.shape) for step in einsum.steps[:-1])
        return plan(einsum)

    monkeypatch.setattr(_einsum.CheckedEinsum, "plan_steps", noting)
    _native.forget_calls()

    def largest_in_backward(subscripts, shapes, **options):
        operands = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
        with Seen() if watched else torch.enable_grad():
            loss = tt.einsum(subscripts, *operands, **options).sin().sum()
            largest.clear()
            gradients = torch.autograd.grad(loss, operands)
        expected = torch.einsum(subscripts, *operands).sin().sum()
        assert_close(gradients, torch.autograd.grad(expected, operands))
        return max(largest)

    cube = "ni,nj,nk->ijk", [(400, 6)] * 3
    assert largest_in_backward(*cube) == 400 * 36
    assert largest_in_backward(*cube, memory_limit=5000) <= 5000
    chain = "ij,jk,kl->il", [(2, 3), (3, 4), (4, 5)]
    assert largest_in_backward(*chain, optimize=[(0, 2), (0, 1)]) == 2 * 3 * 4 * 5
    assert largest_in_backward(*chain, optimize=[(0, 1), (0, 1)]) == 2 * 4


def test_only_what_a_gradient_reads_is_saved():
    x, weight = torch.randn(2, 3, requires_grad=True).clone(), torch.randn(4, 3)
    result = tt.linear(x, weight) + tt.matmul(x, weight.T)
    x.detach().zero_()
    assert_close(torch.autograd.grad(result.sum(), x)[0], 2 * weight.sum(0).expand(2, 3))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("trained", [True, False])
def test_autocast_casts_a_weight_that_trains_once(mode, trained):
    dense = torch.nn.Linear(7, 5).requires_grad_(trained)
    sparse, x = tt.BlockSparseLinear(7, 5, layout=LAYOUT).requires_grad_(trained), torch.ones(7)
    with Seen() as seen, mode(), torch.autocast("cpu", torch.bfloat16):
        for _ in range(3):
            results = tt.linear(x, dense.weight), tt.matmul(dense.weight, x), sparse(x)
    assert {result.dtype for result in results} == {torch.bfloat16}
    assert [result.requires_grad for result in results] == [
        trained and mode is torch.enable_grad
    ] * 3
    casts = [
        args[0] for args in seen.arguments_of("aten::_to_copy") + seen.arguments_of("aten::to")
    ]
    counts = [sum(cast is weight for cast in casts) for weight in (dense.weight, sparse.values)]
    assert counts == ([1, 1] if trained and mode is not torch.inference_mode else [6, 3])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("trained", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("is_view", [True, False])
def test_autocast_sees_a_write_through_data_where_pytorch_does(mode, trained, dtype, is_view):
    if mode is torch.inference_mode and KEEPS_CASTS_OF_INFERENCE_MODE:
        pytest.skip("this PyTorch misses the write, and we do not")

    def results(linear):
        weight, bias = torch.ones(2, 8, dtype=dtype), torch.ones(2, dtype=dtype)
        leaves = [(x[:] if is_view else x).requires_grad_(trained) for x in (weight, bias)]
        with mode(), torch.autocast("cpu"):
            linear(torch.ones(8), *leaves)
            for leaf in leaves:
                leaf.data += 1
            return linear(torch.ones(8), *leaves).tolist()

    assert results(tt.linear) == results(torch.nn.functional.linear)


def test_a_cast_weight_is_never_stale_and_dies_with_its_block():
    weight, x = torch.nn.Parameter(torch.ones(2, 3)), torch.ones(3)
    with torch.autocast("cpu", torch.bfloat16):
        with torch.no_grad(), Seen() as seen:
            assert tt.linear(x, weight).tolist() == [3, 3]
        cast = weakref.ref(seen.arguments_of("tilemul::linear")[0][1])
        del seen
        assert cast() is not None
    assert cast() is None
    with torch.autocast("cpu", torch.bfloat16):
        for factor in 2, 4:
            with torch.no_grad():
                weight.mul_(2)
                assert tt.linear(x, weight).tolist() == [3 * factor] * 2
            checkpoint(tt.linear, x, weight, use_reentrant=False).sum().backward()
    assert (weight.grad == 2).all()
    weight.data.fill_(5)
    with torch.autocast("cpu", torch.bfloat16):
        assert tt.linear(x, weight).tolist() == [15, 15]


def through_numpy(layer, index):
    layer.index.numpy()[...] = index.numpy()


def through_a_shared_view(layer, index):
    view = layer.share_memory().index.numpy()
    layer(torch.ones(16))
    view[...] = index.numpy()


@pytest.mark.parametrize(
    "write",
    [
        lambda layer, index: layer.index.copy_(index),
        lambda layer, index: layer.index.data.copy_(index),
        lambda layer, index: setattr(layer.index, "data", index.clone()),
        lambda layer, index: setattr(layer, "index", index),
        through_numpy,
        through_a_shared_view,
    ],
)
def test_every_write_to_an_index_is_noticed(write):
    first, *others = (tt.BlockSparseLinear(16, 16, density=0.5, block=4) for _ in range(3))
    x = torch.randn(3, 16)
    for other in others:
        first(x)
        write(first, other.index)
        other.load_state_dict({**first.state_dict(), "index": other.index.clone()})
        assert torch.equal(first(x), other(x))


def test_an_unchanged_index_is_not_read_again(monkeypatch):
    layer, x = tt.BlockSparseLinear(16, 16, density=0.5, block=4), torch.randn(3, 16)
    torch.save(layer, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    compiled = torch.compile(copy.deepcopy(layer), fullgraph=True, backend="aot_eager")
    for module in layer, loaded, compiled:
        module(x).sum().backward()
    monkeypatch.setattr(_index, "_lazy_copy_of", None)  # which every reading calls
    for module in layer, loaded, compiled:
        module(x).sum().backward()


def test_a_freed_storage_is_refused():
    whole = torch.ones(4, 4)
    part = whole[2:]
    tt.matmul(part, whole)
    whole.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage freed"):
        tt.matmul(part, torch.ones(4, 4))


def multiply_without_dlpack():
    _native.introduce_torch(torch, None, b"none")
    for case in CASES.values():
        arguments = case.arguments()
        assert_close(case.ours(*arguments), case.theirs(*arguments))
    z = torch.randn(3, 3, dtype=torch.complex64)
    expected = z.mH @ z[:, ::2]
    assert_close(tt.matmul(z.mH, z[:, ::2], z[:, 1:]), expected)
    assert_close(tt.matmul(z.conj().imag, z.real), -z.imag @ z.real)


def test_tensors_can_be_read_as_older_pytorch_needs():
    isolated(multiply_without_dlpack)


def multiply_on_pytorchs_threads():
    def busy_times():
        tasks = Path("/proc/self/task").iterdir()
        return {task.name: int((task / "schedstat").read_text().split()[0]) for task in tasks}

    a = torch.ones(1500, 1500)
    tm.set_num_threads(1)
    for threads in 3, 1:
        torch.set_num_threads(threads)
        a.sum()  # starts PyTorch's team
        os.system("sleep 0.3")  # which then stops spinning
        before = busy_times()
        for _ in range(3):
            tt.matmul(a, a)
        after = busy_times()
        assert after.keys() <= before.keys(), "a pool of our own has started"
        spent = [after[task] - before[task] for task in after]
        assert sum(time > 0.1 * sum(spent) for time in spent) == threads, spent


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_products_run_on_pytorchs_threads():
    isolated(multiply_on_pytorchs_threads, OMP_WAIT_POLICY="passive")


def test_pytorchs_openmp_runtime_is_found():
    assert tm._native.has_openmp() == torch.backends.openmp.is_available()


def test_both_front_ends_have_one_rule():
    x = torch.ones(2, 2)
    for front, operand in (tm, x.numpy().copy()), (tt, x):
        for conj, error in ("ab", TypeError), ([0.5, 1], TypeError), ([True], ValueError):
            with pytest.raises(error, match="conj"):
                front.einsum("ij,jk", operand, operand, conj=conj)
        for order, is_c in (None, True), ("f", False), ("K", True), ("A", True):
            for result in (
                front.matmul(operand, operand, order=order),
                front.einsum("ij,jk", operand, operand, order=order),
            ):
                assert np.asarray(result).flags.c_contiguous == is_c
        assert np.asarray(front.einsum("ij,jk", operand.T, operand.T)).flags.f_contiguous
        with pytest.raises(TypeError, match="order must be a string"):
            front.matmul(operand, operand, order=1)

    linear = torch.nn.Linear(4, 4)
    matrix = tm.BlockSparse.from_dense(linear.weight.detach().numpy(), 2, density=0.1)
    assert tt.BlockSparseLinear.from_linear(linear, 0.1, 2).layout == matrix.layout
    assert matrix.layout.nblocks == tm.layouts.random(4, 0.1, block=2).nblocks == 1


def test_bools_multiply_as_in_numpy():
    a, b = torch.rand(3, 4) < 0.4, torch.rand(4, 2) < 0.4
    assert torch.equal(tt.matmul(a, b), a.int() @ b.int() > 0)
    assert torch.equal(tt.einsum("ij,jk->k", a, b), (a.int() @ b.int()).any(0))


def test_pickles_name_public_paths():
    data = pickle.dumps(tt.BlockSparseLinear(7, 5, layout=LAYOUT), 0)
    assert b"tilemul.torch\nBlockSparseLinear" in data and b"tilemul\nLayout" in data
    old = data.replace(b"tilemul.torch\n", b"tilemul.torch._linear\n")
    assert pickle.loads(old.replace(b"tilemul\n", b"tilemul._sparse._layout\n")).layout == LAYOUT
