"""The mean and the covariance of a layer's inputs, whatever their scale."""

from __future__ import annotations

from typing import cast

import torch
from torch import Tensor

from tilemul.torch._dense import matmul

_ROWS_FOR_SHIFT = 64


def scale_of(tensor: Tensor, axes: tuple[int, ...] = ()) -> Tensor:
    """The power of two, in float64, that brings its largest magnitude to between 1 and 2.

    Dividing by that is exact, and leaves numbers whose squares neither overflow nor vanish.
    """
    largest = tensor.abs().amax(axes, keepdim=bool(axes)).double()
    largest = largest.clamp(min=torch.finfo(torch.float64).tiny)
    return largest / (2 * largest.frexp().mantissa)


def cholesky(covariance: Tensor) -> Tensor:
    """The damping keeps it positive definite, but by too little for some LAPACKs' float32."""
    factor, failures = torch.linalg.cholesky_ex(covariance)
    if failures.any():
        factor = torch.linalg.cholesky(covariance.double()).to(covariance.dtype)
    return cast(Tensor, factor)


class Moments:
    """The sums are of differences from a typical row, since a mean could swamp the variances."""

    def __init__(self, features: int, dtype: torch.dtype) -> None:
        self.count = 0
        self._sums = torch.zeros(features, dtype=torch.float64, device="cpu")
        self._shift = self._sums.clone()
        dtype = torch.promote_types(dtype, torch.float32)
        # Of the halved differences.
        self._scale = self._sums.new_full((), torch.finfo(dtype).tiny)
        self._products = self._sums.new_zeros(features, features, dtype=dtype)

    def add(self, rows: Tensor) -> None:
        if not rows.numel():
            return
        halves = rows.to(self._products) / 2  # whose differences cannot overflow
        if not self.count:
            self._shift = halves[:: len(halves) // _ROWS_FOR_SHIFT + 1].median(0).values.double()
        halves -= self._shift.to(halves.dtype)
        scale = torch.maximum(self._scale, scale_of(halves))
        if scale != self._scale:
            self._sums *= self._scale / scale
            self._products *= (self._scale / scale) ** 2
        self._scale, scaled = scale, halves.div_(scale)
        self.count += len(rows)
        self._sums += halves.sum(0)
        with torch.autocast("cpu", enabled=False):
            matmul(scaled.T, scaled, self._products, beta=1)

    def are_finite(self) -> bool:
        return bool(self._products.diagonal().isfinite().all())

    def mean(self) -> Tensor:
        """In float64."""
        return 2 * (self._shift + self._sums / self.count * self._scale)

    def covariance(self, is_centred: bool) -> Tensor:
        """About the mean or about zero, up to a factor. Fewer rows give more damping."""
        if not self.count:
            return torch.eye(len(self._products), dtype=self._products.dtype, device="cpu")
        offset = (self._sums / self.count).to(self._products.dtype)
        result = self._products.div(self.count).addr_(offset, offset, alpha=-1)
        if not is_centred:
            scale = torch.maximum(self._scale, scale_of(self.mean() / 2))
            result *= (self._scale / scale) ** 2
        variances = result.diagonal().clamp(min=0)
        if not is_centred:
            mean = (self.mean() / 2 / scale).to(result.dtype)
            result.addr_(mean, mean)
        largest = result.diagonal().max()
        if largest <= 0:
            return torch.eye(len(result), dtype=result.dtype, device="cpu")
        damping = 0.01 + 0.03 * len(result) / self.count
        # The last terms outweigh rounding, and serve inputs that never change.
        floor = 1e-3 * result.diagonal() + 1e-9 * largest
        result.diagonal().add_(damping * (variances + variances.median()) + floor)
        return result
