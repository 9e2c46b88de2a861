"""Forward mode and torch.func, in every argument, against PyTorch's own operators."""

import pytest
import torch
from products import CASES, LAYOUT
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vjp, vmap
from torch.testing import assert_close

import tilemul.torch as tt

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def scalar(function):
    return lambda *arguments: function(*arguments).sin().sum()


def along_a_plane(function, arguments):
    """As a function of two numbers that move all its arguments, which keeps nestings small."""
    first, second = (
        [torch.full_like(x, step).cumsum(0).cos() for x in arguments] for step in (1, 2)
    )
    return lambda t: function(
        *(x + t[0] * u + t[1] * v for x, u, v in zip(arguments, first, second, strict=True))
    ).sin()


def compare(case, run):
    assert_close(run(case.ours), run(case.theirs))


def test_the_tangent_of_a_product_with_a_constant():
    w, x, tangent = torch.tensor([[1.0, 2], [3, 4]]), torch.ones(2), torch.tensor([1.0, 0])
    assert jvp(lambda x: tt.matmul(w, x), (x,), (tangent,))[1].tolist() == [1, 3]
    assert torch.equal(jacfwd(lambda x: tt.matmul(w, x))(x), w)


@every_case
@pytest.mark.parametrize("transform", [grad, jacrev, jacfwd])
def test_first_derivatives(case, transform):
    arguments = case.arguments()
    for which in *range(len(arguments)), tuple(range(len(arguments))):
        compare(case, lambda f, which=which: transform(scalar(f), which)(*arguments))


NESTINGS = {
    "hessian": hessian,
    "forward over forward": lambda f: jacfwd(jacfwd(f)),
    "reverse over forward": lambda f: jacrev(jacfwd(f)),
    "reverse over reverse": lambda f: jacrev(jacrev(f)),
    "third": lambda f: jacfwd(jacrev(jacfwd(lambda t: f(t).sum()))),
}


@every_case
@pytest.mark.parametrize("nesting", NESTINGS.values(), ids=NESTINGS)
def test_higher_derivatives(case, nesting):
    arguments, origin = case.arguments(), torch.zeros(2, dtype=torch.float64)
    compare(case, lambda f: nesting(along_a_plane(f, arguments))(origin))


@every_case
def test_vmap_over_any_arguments(case):
    single, batch = case.arguments(), [x.movedim(0, -1) for x in case.arguments(3)]
    count = len(single)
    for chosen in *([i] for i in range(count)), range(count):
        dims = tuple(-1 if i in chosen else None for i in range(count))
        arguments = [batch[i] if i in chosen else single[i] for i in range(count)]

        def run(f, dims=dims, arguments=arguments):
            everything = tuple(range(count))
            return (
                vmap(f, dims)(*arguments),
                vmap(grad(scalar(f), everything), dims)(*arguments),
                grad(scalar(vmap(f, dims)), everything)(*arguments),
                jvp(vmap(f, dims), tuple(arguments), tuple(arguments)),
            )

        compare(case, run)


@every_case
def test_nested_and_empty_batches(case):
    nested, empty = case.arguments(2, 3), case.arguments(0)
    compare(case, lambda f: vmap(vmap(f))(*nested))
    assert vmap(case.ours)(*empty).shape == (0, *case.theirs(*case.arguments()).shape)


@every_case
def test_a_pullback_outlives_its_transform(case):
    arguments = case.arguments()

    def run(f):
        result, pullback = vjp(f, *arguments)
        return pullback(result)

    compare(case, run)


@every_case
def test_dual_tensors_and_their_gradients(case):
    arguments, tangents = case.arguments(), case.arguments()

    def run(f):
        leaves = [x.clone().requires_grad_() for x in arguments]
        with forward_ad.dual_level():
            duals = list(map(forward_ad.make_dual, leaves, tangents))
            loss = scalar(f)(*duals)
            # PyTorch's silu has a tangent of its gradient only in a graph.
            in_a_graph = case is CASES["linear silu"]
            gradients = torch.autograd.grad(loss, duals, retain_graph=True, create_graph=in_a_graph)
            unpacked = [tuple(forward_ad.unpack_dual(x)) for x in (loss, *gradients)]
        return unpacked, torch.autograd.grad(unpacked[0][1], leaves)

    compare(case, run)


@every_case
def test_pytorchs_own_checks(case):
    arguments = [x.requires_grad_() for x in case.arguments()]
    batched = {"check_batched_grad": True, "fast_mode": True}
    assert gradcheck(
        case.ours, arguments, check_forward_ad=True, check_batched_forward_grad=True, **batched
    )
    assert gradgradcheck(case.ours, arguments, check_fwd_over_rev=True, **batched)


def test_complex_tangents():
    a, b, x, values = (
        torch.randn(shape, dtype=torch.complex128, requires_grad=True)
        for shape in [(5, 3), (3, 7), (2, 5), (4, 2, 3)]
    )
    for function, arguments in [
        (lambda a, b: tt.einsum("ij,jk", a, b.conj(), conj=[True, False], alpha=2 - 1j), (a, b)),
        (lambda a, b: tt.matmul(a.conj(), b), (a, b)),
        (lambda a, b: tt.linear(a, b.T, b[0]), (a, b)),
        (lambda x, values: tt.sparse_matmul(x, values, LAYOUT), (x, values)),
        (lambda a, b: tt.sampled_matmul(a, b, LAYOUT, alpha=1j), (a, b)),
    ]:
        assert gradcheck(function, arguments, check_forward_ad=True, fast_mode=True)


def test_a_frozen_layer_passes_tangents_without_autograd():
    layer = tt.BlockSparseLinear(7, 5, layout=LAYOUT).requires_grad_(False)
    x, tangent = torch.randn(2, 3, 7)
    layer(x)
    with torch.no_grad(), forward_ad.dual_level():
        result = forward_ad.unpack_dual(layer(forward_ad.make_dual(x, tangent))).tangent
    assert_close(result, tangent @ layer.to_dense().T)


def test_an_ensemble_of_layers_with_their_own_layouts():
    layers = [tt.BlockSparseLinear(12, 8, density=0.5, block=4) for _ in range(3)]
    state, x = torch.func.stack_module_state(layers), torch.randn(2, 12)
    result = vmap(lambda *state: torch.func.functional_call(layers[0], state, x))(*state)
    assert_close(result, torch.stack([layer(x) for layer in layers]))


def test_scores_under_vmap():
    a, b = torch.randn(3, 4, 5), torch.randn(5, 6)
    result = vmap(lambda a: tt.block_scores(a, b, 2))(a)
    assert_close(result, torch.stack([tt.block_scores(entry, b, 2) for entry in a]))


def test_out_refuses_a_tangent():
    a, out = torch.ones(2, 2), torch.zeros(2, 2)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="tangent"):
        tt.matmul(forward_ad.make_dual(a, a), a, out)
    with pytest.raises(RuntimeError, match="tangent"):
        jvp(lambda x: tt.einsum("ij,jk", x, a, out=out), (a,), (a,))
    assert not out.any()


@pytest.mark.parametrize("name", ["matmul", "einsum", "linear gelu", "conv gelu", "sparse_matmul"])
def test_transforms_compile(name):
    case = CASES[name]
    arguments, batch = case.arguments(), case.arguments(2)

    def run(f):
        return jvp(f, arguments, arguments), vmap(grad(scalar(f)))(*batch)

    torch.compiler.reset()
    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    assert_close(compiled(case.ours), run(case.theirs))
