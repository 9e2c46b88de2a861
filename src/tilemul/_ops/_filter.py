"""A filter: the correlation of one array with one kernel, along all their axes."""

from __future__ import annotations

from typing import Any, NamedTuple

from numpy.typing import NDArray

from tilemul import _native
from tilemul._rules._geometry import Geometry, Shape, Strided
from tilemul._rules._types import DType


@_native.fast_constructor
class Filter(NamedTuple):
    """out[i] = sum of x[i + t - before] * w[t]. It needs an `out`, which has the result's shape."""

    before: Shape
    dtype: DType  # of the sums
    border: str
    fill: complex
    flips: bool  # whether w is read in reverse
    conjugates: bool  # and as its conjugate

    def plan(self, out: NDArray[Any], x: NDArray[Any], w: NDArray[Any]) -> _native.Call:
        sizes = zip(x.shape, w.shape, out.shape, self.before, strict=True)
        axes = [i for i, each in enumerate(sizes) if each != (1, 1, 1, 0)]

        def as_layer(array: Strided) -> Geometry:
            """Of one image and one channel."""
            shape, strides = ([each[i] for i in axes] for each in (array.shape, array.strides))
            return Geometry((1, 1, *shape), (0, 0, *strides), array.dtype)

        ones = [1] * len(axes)
        return _native.plan_convolution(
            *(as_layer(x), as_layer(w), as_layer(out), self.dtype),
            *(ones, [self.before[i] for i in axes], ones),
            border=_native.Border[self.border],
            fill=self.fill,
            flips=self.flips,
            conjugates=self.conjugates,
        )
