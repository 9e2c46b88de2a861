"""`tilemul bench --device cuda`: its contestants compute the same thing, outside the cache."""

import json

import pytest
import torch

from tilemul._bench import _cuda
from tilemul._bench._cases import Attention, Einsum, Grouped, Matmul, Sparse
from tilemul._bench._libraries import to_numpy
from tilemul._bench._race import Race, disagreement
from tilemul._cli import main

ON_GPU = torch.cuda.is_available()
CASES = [
    Matmul((16, 32), (32, 48), "bfloat16", "b"),
    Einsum("adb,cd->cba", ((8, 16, 4), (24, 16)), "bfloat16", "C"),
    *(Sparse(product, 64, 32, 32, 0.5) for product in ("W@x", "x@W.T", "x.T@dy")),
    Grouped(64, 3, 16, 32, True, "bfloat16", multiple=16),
    Attention(1, 48, 16, 20, False, "bfloat16"),
    Attention(1, 32, 16, None, True, "bfloat16"),
]


@pytest.fixture(autouse=True)
def device(draw, monkeypatch):
    monkeypatch.setattr(_cuda, "_DEVICE", draw(1).device.type)
    monkeypatch.setattr(_cuda, "_cache_bytes", lambda: 20_000)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)  # it takes a minute


@pytest.mark.filterwarnings("ignore:Sparse .* tensor support", "ignore:flex_attention called")
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_contestants_agree(case):
    names = [name for name in _cuda.contestants(case) if not name.endswith("-eager")]
    if isinstance(case, Attention) and case.backward:
        names.remove("flex")  # it has no gradient on a CPU
    results = {name: to_numpy(_cuda.prepare(case, name)()) for name in names}
    if "torch-gather" in results:  # the dense contestants compute the absent blocks too
        layout = case.layout()
        for name in ("torch", "tilemul-dense"):
            results[name] = results[name].reshape(2, 32, 2, 32)[layout.rows, :, layout.cols]
    for result in results.values():
        assert disagreement(result, results["torch"], case.dtype) is None


def test_a_graph_s_calls_move_more_than_the_cache_holds(launches):
    call = _cuda.prepare(CASES[0], "tilemul")
    results = [call().clone() for _ in range(call.calls)]
    assert all(torch.equal(result, results[0]) for result in results)
    places = [{x.data_ptr(): x.nbytes for x in leading[:3]} for _, leading in launches]
    assert len({address for x in places for address in x}) == 3 * call.calls
    assert sum(sum(x.values()) for x in places[1:]) >= 2 * _cuda._cache_bytes()


def test_eager_times_are_reported_and_not_ranked(monkeypatch):
    times = {"torch": 6e-6, "tilemul": 3e-6, "torch-eager": 5e-6, "tilemul-eager": 2e-5}
    assert list(times) == _cuda.contestants(CASES[0])
    monkeypatch.setattr(Race, "times", lambda *_: (times, {}))
    monkeypatch.setattr(Race, "_floors", lambda *_: {"bandwidth": 1e-6})
    result = Race("cuda", 1, 1, 1).run(CASES[0], "dense")
    assert result["speedup"] == 2
    assert result["eager_seconds"] == {"tilemul": 2e-5, "torch": 5e-6}


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_the_command(capsys):
    words = ["512x512", "512x512", "--dtype", "float16"]
    assert main(["bench", *words, "--device", "cuda", "--json"]) == 0
    (result,) = json.loads(capsys.readouterr().out)["results"]
    assert result["eager_seconds"].keys() == result["seconds"].keys() == {"tilemul", "torch"}


def test_a_case_is_in_bfloat16_unless_its_kind_names_a_type():
    for case, kind in _cuda.SUITES["all"].items():
        assert case.dtype == ("float32" if kind == "float32" else "bfloat16")


@pytest.mark.skipif(ON_GPU, reason="needs a machine without a GPU")
def test_a_missing_gpu_is_named():
    with pytest.raises(RuntimeError, match="no CUDA device"):
        _cuda.describe()
