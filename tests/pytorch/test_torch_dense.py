import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import tilemul.torch as tt
from tilemul._tuning import _store

DTYPES = [
    torch.float64,
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.complex64,
    torch.complex128,
]


def draw(*shape, dtype=torch.float64, grad=False):
    return torch.randn(shape, dtype=dtype, requires_grad=grad)


def test_importing_tilemul_leaves_torch_alone():
    code = "import sys, tilemul; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((7, 9), (9, 5)),
        ((9,), (9,)),
        ((9,), (2, 9, 5)),
        ((2, 1, 7, 9), (3, 9, 5)),
        ((3, 0), (0, 2)),
    ],
)
def test_matmul(a, b, dtype):
    a, b = draw(*a, dtype=dtype), draw(*b, dtype=dtype)
    wide = torch.promote_types(dtype, torch.float64)
    torch.testing.assert_close(tt.matmul(a, b), (a.to(wide) @ b.to(wide)).to(dtype))


def test_out_alpha_and_beta_write_in_place():
    a, b, buffer = draw(4, 5), draw(6, 5).T, draw(6, 8)
    expected, out = buffer.clone(), buffer[:, ::2].T
    expected[:, ::2] = 2 * (a @ b).T - expected[:, ::2]
    version = out._version
    assert tt.matmul(a, b, out, alpha=np.float32(2), beta=-1) is out
    torch.testing.assert_close(buffer, expected)
    assert out._version > version  # or autograd would miss the change
    buffer.resize_(1000)  # a NumPy view from Tensor.numpy() would forbid this


def test_half_operands_keep_float32_precision_on_request():
    ones = torch.ones(4099, 2, dtype=torch.bfloat16)
    assert (tt.matmul(ones.T, ones, dtype=torch.float32) == 4099).all()
    assert (tt.matmul(ones.T, ones, out=torch.empty(2, 2)) == 4099).all()


def test_lazy_conjugates_and_negations():
    a, b = draw(3, 4, dtype=torch.complex128), draw(4, 5, dtype=torch.complex128)
    torch.testing.assert_close(tt.matmul(a.conj(), b), a.conj() @ b)
    torch.testing.assert_close(tt.matmul(a.conj().imag, b.real), -a.imag @ b.real)
    out = draw(3, 5, dtype=torch.complex128).conj()
    expected = a @ b + out
    torch.testing.assert_close(tt.matmul(a, b, out, beta=1), expected)


def test_einsum_forms_and_options():
    a, b, c = draw(2, 3, 4), draw(4, 5), draw(5, 6)
    expected = a @ b @ c
    for options in (
        {},
        {"optimize": False},
        {"optimize": [(1, 2), (0, 1)]},
        {"optimize": "greedy"},
    ):
        torch.testing.assert_close(tt.einsum("...i, ij, jk", a, b, c, **options), expected)
    torch.testing.assert_close(tt.einsum(a, [..., 70], b, [70, 1], c, [1, 2], [..., 2]), expected)
    torch.testing.assert_close(tt.einsum(b, [900, 3]), b.T)
    torch.testing.assert_close(tt.einsum("ij,jk", [b, c]), b @ c)
    assert tt.einsum("ij,jk", b, c, order="F").T.is_contiguous()


@pytest.mark.parametrize("seed", range(24))
def test_einsum_gradients(seed):
    rng = random.Random(seed)
    dtype = rng.choice([torch.float64, torch.complex128])
    terms = ["".join(rng.choices("abcd", k=rng.randint(0, 3))) for _ in range(rng.randint(1, 3))]
    labels = sorted(set("".join(terms)))
    subscripts = ",".join(terms) + "->" + "".join(rng.sample(labels, rng.randint(0, len(labels))))
    operands = []
    for term in terms:
        size = {label: rng.choice([1, 2, 2]) for label in labels}  # size 1 broadcasts
        operands.append(draw(*(size[label] for label in term), dtype=dtype, grad=True))
    conj = [rng.random() < 0.5 for _ in terms]
    alpha = 2 - 1j if dtype.is_complex else 2

    def function(*tensors):
        return tt.einsum(subscripts, *tensors, conj=conj, alpha=alpha)

    read = [t.conj() if flag else t for t, flag in zip(operands, conj, strict=True)]
    torch.testing.assert_close(function(*operands), alpha * torch.einsum(subscripts, *read))
    assert gradcheck(function, operands, fast_mode=True)
    assert gradgradcheck(function, operands, fast_mode=True)


def test_gradients_of_mixed_types():
    operands = draw(3, 4, grad=True), draw(4, 2, dtype=torch.complex128, grad=True)
    assert gradcheck(lambda a, b: tt.matmul(a, b, dtype=torch.complex128), operands)


def test_operators_meet_pytorchs_contract():
    operands = [draw(2, 3, 3, grad=True), draw(3, 5, grad=True)]
    arguments = ("bii,ik->bk", operands, [False, False], torch.float64, "")
    torch.library.opcheck(torch.ops.tilemul.einsum, (*arguments, 2.0))
    arguments = (arguments[0], [t.detach() for t in operands], *arguments[2:])
    torch.library.opcheck(torch.ops.tilemul.einsum_out, (*arguments, draw(2, 5), 2.0, 1.0))


def test_compiles_for_any_size():
    def function(a, b):
        return tt.einsum("bij,bij->b", tt.matmul(a, b), a)

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for size in (3, 5):
        a, b = draw(size, 6, 4, grad=True), draw(4, 4, grad=True)
        ours = torch.autograd.grad(compiled(a, b).sum(), (a, b))
        torch.testing.assert_close(ours, torch.autograd.grad(((a @ b) * a).sum(), (a, b)))


def test_autocast():
    a, b = draw(3, 4, dtype=torch.float32, grad=True), draw(4, 5, dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        result = tt.matmul(a, b)
        torch.testing.assert_close(result, a @ b)
    result.sum().backward()
    assert a.grad.dtype == torch.float32


def test_plan_and_tune(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEMUL_CACHE_DIR", str(tmp_path))
    _store.forget()
    a, b = draw(20, 30, grad=True), draw(30, 40)
    planned = tt.plan("ij,jk->ki", a, b)
    assert "flop" in str(planned).lower()
    for candidate in range(len(planned.candidates)):
        forced = tt.plan("ij,jk->ki", a, b, candidate=candidate)
        torch.testing.assert_close(forced(a, b), (a @ b).T)
    assert tt.tune("ij,jk->ki", a, b, budget=0.1)(a, b).requires_grad
    assert list(tmp_path.glob("*.json"))
    with pytest.raises(ValueError, match=r"\(19, 30\).*\(20, 30\)"):
        planned(a[1:], b)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: tt.matmul(x, x), ValueError, r"\(2, 3\).*\(2, 3\)"),
        (lambda x: tt.matmul(x, x.T[:1]), ValueError, "inner sizes"),
        (lambda x: tt.matmul(x, x.T.float()), TypeError, "float64.*float32"),
        (lambda x: tt.matmul(x, x.T.to("meta")), ValueError, "cpu.*meta"),
        (lambda x: tt.matmul(x, x.T.numpy()), TypeError, "b must be a tensor"),
        (lambda x: tt.matmul(x, x.T.to_sparse()), TypeError, "strided"),
        (lambda x: tt.matmul(draw(2, 2, 3), draw(3, 3, 2)), ValueError, "do not broadcast"),
        (lambda x: tt.matmul(x, x.T, alpha="2"), TypeError, "alpha must be a number"),
        (lambda x: tt.matmul(x, x.T, beta=1), ValueError, "beta"),
        (lambda x: tt.matmul(x, x.T, alpha=1j), TypeError, "alpha"),
        (lambda x: tt.matmul(x, x.T, out=x), ValueError, r"\(2, 2\).*\(2, 3\)"),
        (lambda x: tt.matmul(x, x.T, out=x[0, 0].expand(2, 2)), ValueError, "share memory"),
        (lambda x: tt.matmul(x.requires_grad_(), x.T, out=draw(2, 2)), RuntimeError, "gradient"),
        (lambda x: tt.einsum("ij,jk", x, x), ValueError, "j"),
        (lambda x: tt.einsum("ij,kj", x, x, dtype=torch.float32), TypeError, "safe"),
        (lambda x: tt.einsum("ij,kj", x, x, conj=[True]), ValueError, "conj"),
    ],
)
def test_errors_name_both_sides(call, error, message):
    with pytest.raises(error, match=message):
        call(draw(2, 3))
