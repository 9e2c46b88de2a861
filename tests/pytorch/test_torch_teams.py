"""An einsum of several steps is one parallel region of PyTorch's OpenMP threads."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from isolated import isolated
from systems import IS_WINDOWS, press_ctrl_c

import tilemul.torch as tt


def expect_the_same_bits_everywhere():
    operands = torch.randn(6, 100, 100, generator=torch.Generator().manual_seed(0)).unbind()

    def chain(threads):
        torch.set_num_threads(threads)
        return tt.einsum("ab,bc,cd,de,ef,fg->ag", *operands).numpy()

    alone = chain(1)
    exact = np.linalg.multi_dot([x.numpy().astype(float) for x in operands])
    assert np.linalg.norm(alone - exact) < 1e-5 * np.linalg.norm(exact)
    with ThreadPoolExecutor(3) as callers:
        for result in *map(chain, (2, 7, 3)), *callers.map(chain, [3] * 12):
            assert result.tobytes() == alone.tobytes()

    if not IS_WINDOWS:
        if (child := os.fork()) == 0:
            os._exit(chain(3).tobytes() != alone.tobytes())
        assert os.waitpid(child, 0)[1] == 0

    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.3, press_ctrl_c).start()
    windows = torch.ones(1 << 18).as_strided((1 << 16, 1 << 16, 1 << 9, 100), (1, 1, 1, 1))
    with pytest.raises(KeyboardInterrupt):  # it would take days
        tt.einsum("abki,abkj,jl->il", windows, windows, operands[0])
    assert chain(3).tobytes() == alone.tobytes()


@pytest.mark.parametrize("limit", ["64", "2"])  # OpenMP may give fewer threads than were asked for
def test_threads_callers_a_fork_and_ctrl_c(limit):
    isolated(expect_the_same_bits_everywhere, OMP_THREAD_LIMIT=limit)
