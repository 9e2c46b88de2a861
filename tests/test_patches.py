"""Importing and copying patch no other library, and undoing restores all that was patched.

Each test runs in a fresh process. It compares snapshots of the libraries themselves, so it also
finds a patch that `tilemul._patches` does not list.
"""

import copy
import ctypes
import importlib
import importlib.util
import os
import sys
import types

import numpy as np
import pytest
from isolated import isolated

LIBRARIES = "numpy", "scipy", "threadpoolctl", "cotengra", "pyscf", "torch", "transformers"
CACHES = "__warningregistry", "_upcast_memo", "_min_vals", "_max_vals"


def members(owner, name):
    """Its attributes, and what those that are registries or classes hold."""
    for key, value in list(vars(owner).items()):
        if issubclass(type(value), types.ModuleType) or key.startswith(CACHES):
            continue  # an import adds a submodule to its package
        yield (name, key), value
        if issubclass(type(value), dict):
            yield from (((name, key, each), x) for each, x in list(dict.items(value)))
        elif type(value) in (list, set):
            yield from (((name, key, id(x)), x) for x in value)
        elif issubclass(type(value), type) and getattr(value, "__module__", None) == name:
            yield from members(value, f"{name}.{key}")


def fields_in_c(x):
    """All of an object but its reference count and type. That includes the address of its code."""
    return ctypes.string_at(id(x), type(x).__basicsize__)[object.__basicsize__ :]


def entry_in_method_table(descriptor):
    """The addresses of its name and of its code. The fourth field of a descriptor points there."""
    entry = memoryview(fields_in_c(descriptor)).cast("P")[3]
    return (ctypes.c_void_p * 2).from_address(entry)[:]


class Snapshot:
    def __init__(self):
        self.modules = {
            name: module
            for name, module in sys.modules.copy().items()
            if name.partition(".")[0] in LIBRARIES and hasattr(module, "__dict__")
        }
        self.objects, self.values = self.read()

    def read(self):
        objects = {k: x for name, each in self.modules.items() for k, x in members(each, name)}
        objects |= {("sys", "meta_path", id(x)): x for x in sys.meta_path}
        callables = {name: x for name, x in vars(np).items() if type(x) in (np.ufunc, type(np.dot))}
        values = {("numpy", name): fields_in_c(x) for name, x in callables.items()}
        values["numpy", "ndarray.dot"] = entry_in_method_table(np.ndarray.dot)
        values |= {("os", "environ", name): x for name, x in os.environ.items()}
        return objects, values | {("sys", "path"): list(sys.path)}

    def changes(self):
        """The places whose contents were replaced or removed, and those that are new."""
        objects, values = self.read()
        altered = {key for key, x in self.objects.items() if objects.get(key, self) is not x}
        altered |= {key for key, x in self.values.items() if values.get(key) != x}
        added = {key: x for key, x in objects.items() if key not in self.objects}
        added |= {key: x for key, x in values.items() if key not in self.values}
        return altered, {key: x for key, x in added.items() if key[1] != "__slotnames__"}

    def assert_unchanged(self):
        assert self.changes() == (set(), {}), self.changes()

    def assert_only_our_names_were_added(self):
        altered, added = self.changes()
        assert not altered, altered
        foreign = {key: x for key, x in added.items() if "tilemul" not in f"{key} {x}".lower()}
        assert not foreign, foreign


def accelerate_numpy():
    adapted = {"cotengra.contract": "DEFAULT_IMPLEMENTATION", "pyscf.lib.numpy_helper": "pytblis"}
    present = [name for name in adapted if importlib.util.find_spec(name.partition(".")[0])]
    for name in "threadpoolctl", "scipy.sparse", "scipy.signal", *present:
        importlib.import_module(name)
    sys.modules["threadpoolctl"].threadpool_info()  # which fills its caches
    os.environ.pop("OPENBLAS_THREAD_TIMEOUT", None)
    before = Snapshot()
    import tilemul as tm

    before.assert_only_our_names_were_added()
    before = Snapshot()
    first, second = tm.accelerate(), tm.accelerate()
    first.undo()
    altered, added = before.changes()
    assert {*altered, *added} >= {
        *(("numpy", name) for name in ("matmul", "einsum", "ndarray.dot", "add")),
        *(("scipy.signal._sigtools", "_convolve2d"), ("scipy.ndimage._nd_image", "correlate1d")),
        *((name, adapted[name]) for name in present),
        *[("os", "environ", "OPENBLAS_THREAD_TIMEOUT")] * (sys.platform != "win32"),
    }
    assert any(key[0] == "scipy.sparse._compressed._cs_matrix" for key in altered)
    second.undo()
    before.assert_unchanged()


def test_numpy_and_the_libraries_on_it():
    isolated(accelerate_numpy)


def small_model():
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    return transformers.LlamaForCausalLM(config).eval()


def logits_of(model):
    import torch

    with torch.no_grad():
        return model(torch.arange(400)[None] % 50).logits


def accelerate_transformers(folder):
    import torch
    import torch.utils.flop_counter  # whose import fills caches of PyTorch's

    plain = torch.load(f"{folder}/plain.pt", weights_only=False)
    plain.save_pretrained(f"{folder}/plain")
    expected = logits_of(copy.deepcopy(type(plain).from_pretrained(f"{folder}/plain")))
    before = Snapshot()
    import tilemul.torch as tt

    before.assert_only_our_names_were_added()
    before = Snapshot()
    loaded = torch.load(f"{folder}/accelerated.pt", weights_only=False)
    twin = copy.deepcopy(loaded)
    before.assert_unchanged()
    torch.testing.assert_close(logits_of(twin), expected)
    assert "0 of 1 attention layers" in tt.report(twin)

    before = Snapshot()
    tt.accelerate(twin)
    sdpa = {("transformers.modeling_utils.AttentionInterface", "_global_mapping", "sdpa")}
    assert before.changes() == (sdpa, {})
    tt.densify(twin)
    assert "1 of 1 attention layers" in tt.report(loaded)
    tt.densify(loaded)
    before.assert_unchanged()

    tt.densify(tt.from_pretrained(type(plain), f"{folder}/int8"))
    tt.sparsify(plain, 0.5, 8, calibration=[torch.arange(50)[None]])
    assert not [key for key in before.changes()[1] if "tilemul" in key]
    assert not {key for key in before.changes()[0] if "mha" in key[0] or "transformers" in key[0]}


@pytest.mark.slow
def test_pytorch_and_transformers(tmp_path):
    pytest.importorskip("transformers")
    import torch

    import tilemul.torch as tt

    torch.save(model := small_model(), tmp_path / "plain.pt")
    torch.save(tt.accelerate(model), tmp_path / "accelerated.pt")
    tt.accelerate(model, weights="int8").save_pretrained(tmp_path / "int8")
    isolated(accelerate_transformers, str(tmp_path))
