"""A layer's tables follow its blocks, in a captured graph too, and are not read back."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import tilemul as tm
import tilemul.torch as tt
from tilemul.torch._ops import _tables


def new_layer(draw, **options):
    x = draw(24, 128)
    layer = tt.BlockSparseLinear(128, 96, bias=False, density=0.4, block=16, **options)
    layer.to(x.device, x.dtype).values.detach().copy_(draw(*layer.values.shape))
    return layer, x


def expected(layer, x):
    return x.double() @ layer.to_dense().double().T


@pytest.fixture
def capture(launches):
    """Gives a step's results, and what replays it. Without a GPU, that repeats its launches on
    the same tensors, as a graph does."""

    def capture(step):
        if not torch.cuda.is_available():
            launches.clear()
            results, recorded = step(), list(launches)
            return results, lambda: [launch(*leading) for launch, leading in recorded]
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()
        torch.cuda.current_stream().wait_stream(stream)
        launches.clear()
        with torch.cuda.graph(graph):
            results = step()
        return results, graph.replay

    return capture


@pytest.mark.parametrize("change", ["rewiring", "layout", "checkpoint"])
def test_a_graph_follows_the_blocks(draw, check, capture, change):
    (layer, x), upstream = new_layer(draw), draw(24, 96)
    rewiring = tt.Rewiring(layer, torch.optim.SGD(layer.parameters()), every=1, grow="random")

    def step():
        y = layer(x.requires_grad_())
        return y.detach(), *torch.autograd.grad(y, (x, layer.values), upstream)

    results, replay = capture(step)
    for seed in range(2):
        before, other = layer.layout, tm.layouts.random((96, 128), 0.4, block=16, seed=seed)
        if change == "rewiring":
            rewiring.step()
        elif change == "layout":
            layer.layout = other
        else:
            layer.load_state_dict(tt.BlockSparseLinear(128, 96, False, layout=other).state_dict())
        assert layer.layout != before
        layer.values.detach().copy_(draw(*layer.values.shape))
        replay()
        y = expected(layer, x)
        right = y, *torch.autograd.grad(y, (x, layer.values), upstream.double())
        for pair in zip(results, right, strict=True):
            check(*pair)


def test_an_index_that_is_written_alone_is_followed(draw, check):
    (layer, x), (other, _) = new_layer(draw), new_layer(draw)
    layer(x)
    layer.index.copy_(other.index)
    check(layer(x), expected(layer, x))
    assert layer.layout == other.layout


def test_copies_and_borrowed_states_have_tables_of_their_own(draw, check):
    (layer, x), (other, _) = new_layer(draw), new_layer(draw)
    twin, before = copy.deepcopy(layer), expected(layer, x)
    check(torch.func.functional_call(layer, other.state_dict(), x), expected(other, x))
    check(layer(x), before)
    layer.layout = other.layout
    check(twin(x), before)
    assert set(layer.state_dict()) == set(tt.BlockSparseLinear(128, 96, False).state_dict())


def test_a_broadcast_of_the_buffers_reads_no_index(draw, check, monkeypatch, tmp_path):
    layer, x = new_layer(draw)
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = DistributedDataParallel(layer)
        with monkeypatch.context() as patch:
            patch.setattr(_tables, "layout_of", None)
            for _ in range(3):
                y = model(x)
                y.sum().backward()
        check(y, expected(layer, x))
        layer.index.copy_(new_layer(draw)[0].index)  # a broadcast does not hide this
        check(model(x), expected(layer, x))
    finally:
        dist.destroy_process_group()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_rewiring_under_the_graphs_of_torch_compile(draw, check):
    layer, x = new_layer(draw)
    optimizer, first = torch.optim.SGD(layer.parameters(), lr=0), layer.layout
    rewiring = tt.Rewiring(layer, optimizer, every=3)
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    for _ in range(8):
        optimizer.zero_grad()
        y = compiled(x)
        check(y, expected(layer, x))
        y.sum().backward()
        rewiring.step()
    assert layer.layout != first
