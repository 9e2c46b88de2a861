"""NumPy's and SciPy's filters under `accelerate`, beside themselves without it."""

from functools import partial

import numpy as np
from scipy import ndimage, signal

from benchmarks.harness import Rows, rng
from benchmarks.scipy_matrices import accelerated_over


def filters() -> Rows:
    """The best of six turns, in float64 unless a type is named."""
    trace, image, volume = rng.random(10**6), rng.random((1200, 900)), rng.random((96, 128, 128))
    single, kernel = image.astype(np.float32), rng.random((9, 9))
    for name, call in {
        "`np.convolve`, 10<sup>6</sup> by 5 taps": partial(np.convolve, trace, trace[:5]),
        "`np.convolve`, 10<sup>6</sup> by 64 taps": partial(np.convolve, trace, trace[:64]),
        "`np.correlate` of 20,000 with itself": partial(
            np.correlate, *[trace[:20_000]] * 2, "full"
        ),
        "`signal.convolve2d`, 1200x900 by 9x9": partial(signal.convolve2d, image, kernel),
        "`ndimage.correlate`, the same": partial(ndimage.correlate, image, kernel),
        "`ndimage.sobel`, 1200x900": partial(ndimage.sobel, image),
        "`ndimage.gaussian_filter`, the same in float32": partial(
            ndimage.gaussian_filter, single, 4
        ),
        "`ndimage.gaussian_filter`, 96x128x128": partial(ndimage.gaussian_filter, volume, 2),
    }.items():
        yield {"Call": name, "Speed-up": accelerated_over(call)[0]}
