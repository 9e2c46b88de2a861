"""A sparse layer and a dense twin under a mask go through the same random life."""

import copy
import io
import warnings

import numpy as np

import tilemul as tm
from fuzz.sparse import as_dense, random_layout

_ACTIONS = "train", "train", "rewire", "rewire", "assign", "copy", "pickle", "load", "cast"
_ACTIONS += "average", "convert"


def against_a_masked_twin(draw):
    import torch
    from torch.testing import assert_close

    import tilemul.torch as tt

    def mask_of(layout):
        return torch.tensor(as_dense(layout, np.ones((layout.nblocks, *layout.block))))

    def optimizer_for(model):
        return torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def places(layout):
        return list(zip(layout.rows.tolist(), layout.cols.tolist(), strict=True))

    def through_a_file(thing, **options):
        torch.save(thing, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), **options)

    torch.manual_seed(draw.getrandbits(60))
    shape = [draw.randint(1, 40) for _ in "oi"]
    block = tuple(draw.choice([1, 2, 3, 4, 8, 16]) for _ in "oi")
    layout = random_layout(draw, shape, block)
    layer = tt.BlockSparseLinear(*shape[::-1], layout=layout, dtype=torch.float64)
    twin = torch.nn.Linear(*shape[::-1], dtype=torch.float64)
    twin.weight.data = torch.tensor(as_dense(layout, layer.values.detach().numpy()))
    twin.bias.data.copy_(layer.bias)
    optimizer, twins_optimizer, script = optimizer_for(layer), optimizer_for(twin), []

    for _ in range(draw.randint(2, 10)):
        script.append(action := draw.choice(_ACTIONS))
        draw.note(script=script)
        old = layer.layout
        if action == "train":
            x = torch.randn(draw.choice([1, 3, 20]), shape[1], dtype=torch.float64)
            for model, each in (layer, optimizer), (twin, twins_optimizer):
                model(x).sin().sum().backward()
                each.step(), each.zero_grad()
        elif action == "rewire":
            target = draw.choice([None, None, old.density / 2])
            tt.Rewiring(layer, optimizer, every=1, grow="random", target_density=target).step()
            now = places(layer.layout)
            assert all(a == b or a not in now for a, b in zip(places(old), now, strict=False))
        elif action == "assign":
            layer.layout = new = random_layout(draw, shape, block)
            assert layer.layout == new
        elif action == "copy":
            layer, optimizer = copy.deepcopy((layer, optimizer))
        elif action == "pickle":
            layer, optimizer = through_a_file((layer, optimizer), weights_only=False)
        elif action == "load":
            states = through_a_file((layer.state_dict(), optimizer.state_dict()), weights_only=True)
            layer = tt.BlockSparseLinear(*shape[::-1], density=0.5, block=4, dtype=torch.float64)
            layer.load_state_dict(states[0], assign=draw.chance(0.3))
            (optimizer := optimizer_for(layer)).load_state_dict(states[1])
        elif action == "cast":
            dtype = draw.choice([torch.float32, torch.bfloat16])
            layer.to(dtype), twin.to(dtype).double()
            x = torch.eye(shape[1], dtype=dtype)[: draw.choice([1, 40])]
            assert_close(layer(x), twin(x.double()).to(dtype))
            layer.double()
        elif action == "average":
            average = torch.optim.swa_utils.AveragedModel(layer, use_buffers=draw.chance(0.5))
            average.update_parameters(layer), average.update_parameters(layer)
            layer, twins_optimizer = average.module, optimizer_for(twin)
            optimizer = optimizer_for(layer)
        else:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tt.sparsify(tt.densify(layer), 1, block)

        mask = mask_of(old) * mask_of(layer.layout)
        for tensor in twin.weight.data, *twins_optimizer.state.get(twin.weight, {}).values():
            tensor *= mask
        x = torch.randn(draw.choice([1, 2, 30]), shape[1], dtype=torch.float64)
        values, layout = layer.values.detach(), layer.layout
        assert_close(layer(x), twin(x))
        assert_close(layer.to_dense(), twin.weight)
        assert_close(tt.sparse_matmul(x, values, layout, transpose=True), x @ twin.weight.T)
        assert np.allclose(tm.BlockSparse(layout, values.numpy()).to_dense(), twin.weight.detach())
