"""Recognises the kernels that NVIDIA's assembler may get wrong."""

from __future__ import annotations

import re

from triton.runtime.errors import PTXASError

# A matrix descriptor is an address in shared memory, plus a constant with the layout in its upper
# half.
_DESCRIPTOR = re.compile(r"add\.s64\s+%\w+, (%\w+), (-?\d{17,});")


def check(ptx: str) -> None:
    """Refuses a kernel whose operands of wgmma take turns at one address, in different layouts.

    The ptxas of CUDA 12.8, which Triton 3.6 brings, then computes some descriptors from registers
    that it has not set. Attention has such operands if it loads keys and values one by one.
    """
    layouts = {(address, int(constant) >> 32) for address, constant in _DESCRIPTOR.findall(ptx)}
    if "wgmma" in ptx and len(layouts) > len({address for address, _ in layouts}):
        raise PTXASError("two layouts at one address of shared memory may be assembled wrongly")
