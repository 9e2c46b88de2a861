"""A tile that the chip has no room for gives way to the next."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton
from blocks import blocks_of, masked
from isolated import isolated
from softmax import reference
from triton.runtime.errors import OutOfResources, PTXASError

import tilemul as tm
import tilemul.torch as tt
from tilemul.torch._backends.triton import _chips, _device, _einsum, _offline, _ptxas


@pytest.fixture
def refuse(monkeypatch):
    """Takes a test of a launch's arguments, by name. Returns the kernels that have failed it."""
    refused = []

    def refuse(is_too_large):
        def run(kernel, *leading, **fixed):
            arguments = dict(zip(kernel.arg_names, leading, strict=False)) | fixed
            if "MODE" in arguments and is_too_large(arguments):  # only the products have a mode
                refused.append(kernel.fn.__name__)
                raise OutOfResources(2, 1, "shared memory")
            return launch(kernel, *leading, **fixed)

        kind = type(triton.language.sum)
        launch = kind.run
        monkeypatch.setattr(kind, "run", run)
        return refused

    return refuse


def test_dense_products(draw, check, refuse):
    refused = refuse(lambda x: x["COLS"] <= 64)
    a, b, out = draw(16, 2100), draw(2100, 64), draw(16, 64, dtype=torch.float32)
    expected = a.double() @ b.double()
    for product in (tt.matmul(a, b), tt.linear(a, b.T), tt.plan("ij,jk", a, b, candidate=1)(a, b)):
        check(product, expected)
    check(tt.grouped_matmul(a, b[None], torch.tensor([16])), expected)
    expected += out
    check(tt.matmul(a, b, out, beta=1), expected)
    assert len(refused) >= 5


def test_int8(draw, check, refuse):
    refused = refuse(lambda x: x["COLS"] == 16)
    x, values, scales = draw(8, 64), draw(40, 64, dtype=torch.int8), draw(40, 2).bfloat16()
    weight = values * scales.double().repeat_interleave(32, 1)
    check(torch.ops.tilemul.int8_linear(x, values, scales, None, False), x.double() @ weight.T)
    assert refused


def test_sparse_products(draw, check, refuse):
    refused = refuse(lambda x: x["ROWS"] > 16)
    layout, x, dense = tm.Layout([[1, 0], [1, 1]], 32), draw(40, 64), draw(64, 64)
    values = blocks_of(dense, layout)
    check(tt.sparse_matmul(x, values, layout), x.double() @ masked(dense.double(), layout))
    expected = values + blocks_of(x.double().T @ x.double(), layout)
    check(tt.sampled_matmul(x.T, x, layout, out=values, beta=1), expected)
    assert set(refused) == {"spmm", "sddmm"}


def test_attention(draw, refuse):
    refused = refuse(lambda x: x["ROWS"] > 16)
    layout = tm.Layout([[1, 0], [1, 1]], 24, (40, 40))
    *inputs, upstream = (draw(1, 1, 40, 16).normal_() for _ in range(4))
    expected = reference(*(x.cpu().numpy() for x in (*inputs, upstream)), layout=layout)
    result = tt.attention(*[x.requires_grad_() for x in inputs], layout)
    found = result, *torch.autograd.grad(result, inputs, upstream)
    for ours, right in zip(found, map(torch.tensor, expected), strict=True):
        torch.testing.assert_close(ours.cpu().double(), right, rtol=4e-3, atol=4e-3)
    assert set(refused) == {"forward", "backward"}


def test_a_refusal_holds_only_for_calls_like_its_own(draw, refuse, launches):
    refused = refuse(lambda x: x["beta"] is not None and x["COLS"] <= 64)
    a, b, out, widths = draw(16, 32), draw(32, 64), draw(16, 64), []
    for beta in (0, 1, 0, 1):
        tt.matmul(a, b, out, beta=beta)
        widths.append(launches[-1][0].fixed["COLS"])
    assert widths[0] == widths[2] <= 64 < widths[1] == widths[3]
    assert len(refused) == len({launch for launch, _ in launches if launch.fixed["COLS"] <= 64})


def test_tuning_times_only_what_launches(draw, check, launches, monkeypatch, refuse):
    refuse(lambda x: x["ROWS"] < 64)
    monkeypatch.setattr(_einsum, "_TUNED_CANDIDATES", 2)
    monkeypatch.setattr(_einsum._contest, "winner", lambda samplers, _: len(samplers) - 1)
    a, b = draw(20, 40), draw(40, 30)
    tuned = tt.tune("ij,jk", a, b)
    check(tuned(a, b), a.double() @ b.double())
    launching = [
        i for i, x in enumerate(tuned.candidates) if not x.startswith(("gemm 16", "gemm 32"))
    ]
    tt.plan("ij,jk", a, b, candidate=launching[1])(a, b)
    (of_tuned, _), (of_forced, _) = launches[-2:]
    assert all(of_tuned.fixed[name] == of_forced.fixed[name] for name in ("ROWS", "COLS", "DEPTH"))


def test_if_nothing_launches_the_error_says_why(draw, refuse):
    refuse(lambda _: True)
    with pytest.raises(OutOfResources, match="shared memory"):
        tt.grouped_matmul(draw(4, 4), draw(1, 4, 4), torch.tensor([4]))


def test_two_layouts_at_one_address_are_refused():
    keys = "wgmma.fence;\nadd.s64 \t%rd115, %rd94, 4611686293305294976;\n"
    _ptxas.check(keys + "add.s64 \t%rd116, %rd94, 4611686293305295104;")
    _ptxas.check(keys + "add.s64 \t%rd279, %rd93, -4611685949707911136;")
    with pytest.raises(PTXASError, match="two layouts"):
        _ptxas.check(keys + "add.s64 \t%rd279, %rd94, -4611685949707911136;")


def test_attention_whose_keys_and_values_take_turns_in_shared_memory(draw):
    q, k, v = draw(1, 1, 91, 20), draw(1, 1, 20, 91).mT, draw(1, 1, 91, 3)
    expected = reference(*(x.cpu().numpy() for x in (q, k, v, v)))[0]
    found = tt.attention(q, k, v).cpu().double()
    torch.testing.assert_close(found, torch.tensor(expected), rtol=4e-3, atol=4e-3)


def print_launches_within(shared_bytes):
    """Triton compiles, checks and launches as it does for an H100, but over a stand-in driver."""
    _offline.aim_at(90)
    vars(triton.runtime.driver.active).update(
        launcher_cls=lambda _, kernel: lambda *_: print(kernel.shared),
        utils=SimpleNamespace(
            get_device_properties=lambda _: {"max_shared_mem": shared_bytes},
            load_binary=lambda *_: (1, 1, 0, 0, 1024),
            unload_module=lambda _: None,
        ),
    )
    x = torch.empty(4096, 4096, dtype=torch.bfloat16)
    with mock.patch.multiple(_device, chip_of=lambda _: _chips.H100, check=lambda *_: None):
        tt.matmul(x, x), tt.matmul(x, x)
        tt.attention(*[x.view(1, -1, 4096, 64)] * 3)
        with mock.patch.object(_ptxas, "check", side_effect=[PTXASError(), None]):
            tt.attention(*[x.view(2, -1, 4096, 64)] * 3)


@pytest.mark.slow
def test_through_triton_s_launcher():
    printed = isolated(print_launches_within, 150 * 1024, TRITON_INTERPRET="0")
    first, second, attention, with_fewer_stages = map(int, printed.split())
    assert first == second <= 150 * 1024
    assert with_fewer_stages < attention
