"""When blocks are traced, and how fused ones are reported, copied, shared, captured and freed."""

import concurrent.futures
import copy
import io
import textwrap
import weakref
from pathlib import Path

import pytest
import torch
from fusing import WIDTH, Block, assert_alike, is_fused, twins
from isolated import python
from torch import nn
from torch.testing import assert_close
from versions import HAS_TORCHSCRIPT

import tilemul.torch as tt
from tilemul.torch._fusion import _blocks


@pytest.fixture
def x():
    return torch.randn(2, 5, WIDTH)


@pytest.fixture
def traces(monkeypatch):
    """The modules that have been traced."""
    traced, trace = [], _blocks.trace
    monkeypatch.setattr(_blocks, "trace", lambda *call: traced.append(call[0]) or trace(*call))
    return traced


@torch.no_grad()
def test_one_trace_serves_all_blocks_lengths_and_batches(traces):
    pair = twins(nn.Sequential(*[Block() for _ in range(4)]))
    for shape in (1, 16), (1, 17), (4, 9), (1, 1), (32, 32):
        assert_alike(pair, torch.randn(*shape, WIDTH))
    assert traces == [pair[1][0]]
    assert tt.report(pair[1]).endswith(
        "4 of 4 repeated blocks and 0 other modules are fused, into 4 native programs."
    )


def test_code_that_specializes_without_end_is_soon_left_alone(traces, x):
    pair = twins(Block())
    for step in range(60):
        for module in pair:
            module.scale = step / 7
        assert_alike(pair, x)
    assert len(traces) <= 5
    assert "Not the model: what it does changes too often." in tt.report(pair[1])


@torch.no_grad()
def test_the_parts_of_a_refused_block_are_fused_and_the_report_says_why(x):
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Block(lambda _, y: y.cumsum(1))

        def forward(self, x):
            return self.inner(x) if x.sum() else x

    _, fused = twins(nn.Sequential(Outer(), Outer()))
    assert tt.report(fused).endswith("Blocks are fused once they run without gradients.")
    fused(x)
    count, reason, calls = tt.report(fused).splitlines()[-3:]
    assert count == "0 of 2 repeated blocks and 2 other modules are fused, into 2 native programs."
    assert reason.startswith(f"Not 0, 1: it reads a tensor's values ({Path(__file__).name}, line")
    assert calls == "In 0.inner, 1.inner, these have no native step and stay calls: cumsum."


@torch.no_grad()
def test_fuse_filter_and_densify_leave_modules_plain(x):
    def entries(model):
        return [name for name, each in model.named_modules() if _blocks.entry_of(each)]

    model = tt.accelerate(nn.Sequential(Block(), Block()), filter=lambda name, _: name != "0.up")
    assert entries(model) == ["1"]
    assert entries(tt.accelerate(model)) == ["0", "1"]
    assert entries(tt.accelerate(model, fuse=False)) == []
    assert vars(tt.densify(tt.accelerate(model))[0]).keys() == vars(Block()).keys()


def _pickled(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, _pickled])
def test_a_copy_is_fused_and_reads_its_own_weights(duplicate, x, traces):
    pair = twins(nn.Sequential(Block(), Block()))
    assert_alike(pair, x)
    copies = [duplicate(module) for module in pair]
    for module in copies:
        module[1].up.weight.data.neg_()
    assert_alike(copies, x)
    assert_alike(pair, x)
    assert traces == [pair[1][0], copies[1][0]]


@pytest.mark.parametrize("duplicate", [copy.copy, nn.Module._replicate_for_data_parallel])
def test_a_shallow_copy_reads_its_own_attributes(duplicate, x):
    pair = twins(Block())
    assert_alike(pair, x)
    copies = [duplicate(module) for module in pair]
    for module in copies:
        module.scale = 4.0
    assert_alike(copies, x)


@torch.no_grad()
def test_a_pickle_of_format_1_opens_fused():
    saved = torch.load(Path(__file__).with_name("format-1") / "fused.pt", weights_only=False)
    assert_close(saved["model"](saved["x"]), saved["y"])
    assert all(map(is_fused, saved["model"].layers))


@torch.no_grad()
@pytest.mark.usefixtures("without_collector")
def test_nothing_keeps_a_model_or_its_input_alive():
    fused, x = twins(Block(lambda _, y: y.cumsum(1) + 1))[1], torch.randn(2, 5, WIDTH)
    fused(x)
    held = [weakref.ref(each) for each in (x, fused, fused.up.weight)]
    del fused, x
    assert [each() for each in held] == [None] * 3


def test_threads_share_a_model():
    plain, fused = twins(nn.Sequential(Block(), Block()))
    inputs = [torch.randn(1 + i % 3, 1 + i % 17, WIDTH) for i in range(120)]
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        results = list(pool.map(torch.no_grad()(fused), inputs))
    with torch.no_grad():
        assert_close(results, [plain(x) for x in inputs])
        assert all(map(torch.equal, results, map(fused, inputs)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "capture",
    [
        lambda model, _: torch.compile(model, backend="eager", fullgraph=True),
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.export.export(model, (x,), strict=True).module(),
        *([torch.jit.trace] if HAS_TORCHSCRIPT else []),
        lambda model, _: torch.vmap(model),
    ],
)
@torch.no_grad()
def test_pytorchs_own_tracers_see_the_operators(capture, x):
    plain, fused = twins(nn.Sequential(Block(), Block()))
    fused(x)
    assert_alike((plain, capture(fused, x)), -x)


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_model_with_graph_breaks_is_not_traced(x, traces):
    plain, fused = twins(
        nn.Sequential(*[Block(lambda _, y: y if y.sum() > 0 else -y) for _ in range(2)])
    )
    assert_alike((plain, torch.compile(fused, backend="eager")), x)
    assert traces == []


def test_code_without_a_source_file_is_fused_without_dynamo():
    program = """
        import sys, torch, tilemul.torch as tt

        class Mine(torch.nn.Sequential):
            def forward(self, x):
                return x + self[1](self[0](x).relu())

        before = set(sys.modules)
        model = tt.accelerate(Mine(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)))
        with torch.no_grad():
            model(torch.ones(3, 8))
        assert "1 modules are fused" in tt.report(model)
        assert not {"torch._dynamo", "sympy"} & (set(sys.modules) - before)
    """
    python(textwrap.dedent(program))
