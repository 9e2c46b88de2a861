"""Everyday programs for which tilemul has not been tuned. They run as those of programs.py do.

They were chosen before any was timed, and are not picked by their results. Once one has guided a
change to tilemul, move it to programs.py, and write another.
"""

import sys
import time
from collections.abc import Callable

import numpy as np

Work = Callable[[], float]
rng = np.random.default_rng(2)


def gaussian_process() -> Work:
    """Gaussian process regression, scikit-learn"""
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    x, new = rng.random((2, 2500, 6))
    model = GaussianProcessRegressor(kernels.RBF(0.5), alpha=0.01, optimizer=None)
    return lambda: model.fit(x, np.sin(x.sum(1))).predict(new, return_cov=True)[1].trace()


def independent_components() -> Work:
    """`FastICA` of 32 channels, scikit-learn"""
    from sklearn.decomposition import FastICA

    signals = rng.laplace(size=(200_000, 32)) @ rng.standard_normal((32, 32))
    return lambda: np.linalg.norm(FastICA(random_state=0).fit(signals).mixing_)


def text_classifier() -> Work:
    """Logistic regression on sparse features, scikit-learn"""
    from scipy import sparse
    from sklearn.linear_model import LogisticRegression

    words = sparse.random_array((40_000, 10_000), density=0.005, format="csr", rng=rng)
    topics = (words @ rng.standard_normal((10_000, 10))).argmax(1)
    model = LogisticRegression(C=0.1)
    return lambda: model.fit(words, topics).score(words, topics)


def least_squares() -> Work:
    """`lsqr` of a sparse system, SciPy"""
    from scipy import sparse
    from scipy.sparse.linalg import lsqr

    rays = sparse.random_array((60_000, 16_384), density=0.004, format="csr", rng=rng)
    measured = rng.standard_normal((4, 60_000))
    return lambda: sum(lsqr(rays, b, damp=1, atol=1e-12, btol=1e-12)[3] for b in measured)


def matrix_exponentials() -> Work:
    """`expm` of 200x200 Hamiltonians, SciPy"""
    from scipy.linalg import expm

    drift, control = (x + x.T for x in rng.standard_normal((2, 200, 200)))

    def work() -> float:
        state = np.diag(np.linspace(0, 1, 200)).astype(complex)
        for field in np.sin(np.arange(60)):
            step = expm(-0.01j * (drift + field * control))
            state = step @ state @ step.conj().T
        return np.trace(state @ drift).real

    return work


def canonical_decomposition() -> Work:
    """CP decomposition, TensorLy"""
    from tensorly.decomposition import parafac

    data = rng.standard_normal((120, 130, 140))
    options = {"n_iter_max": 60, "init": "random", "tol": 0, "random_state": 0}
    return lambda: np.linalg.norm(parafac(data, 20, **options).to_tensor())


def hidden_markov_model() -> Work:
    """The forward pass of a hidden Markov model, NumPy"""
    transitions, emissions = rng.dirichlet(np.ones(48), (2, 48))
    sequences = rng.integers(0, 48, (8000, 500))

    def work() -> float:
        belief, likelihood = np.full((500, 48), 1 / 48), 0.0
        for symbols in sequences:
            belief = (belief @ transitions) * emissions[symbols]
            total = belief.sum(1, keepdims=True)
            belief /= total
            likelihood += np.log(total).sum()
        return likelihood

    return work


def deconvolution() -> Work:
    """Richardson-Lucy deconvolution, `scipy.ndimage`"""
    from scipy import ndimage

    blurred = ndimage.gaussian_filter(rng.random((900, 900)), 3)

    def work() -> float:
        image = blurred.copy()
        for _ in range(30):
            image *= ndimage.gaussian_filter(blurred / ndimage.gaussian_filter(image, 3), 3)
        return image.std()

    return work


PROGRAMS = (
    *(gaussian_process, independent_components, text_classifier, least_squares),
    *(matrix_exponentials, canonical_decomposition, hidden_markov_model, deconvolution),
)

if __name__ == "__main__":
    work = globals()[sys.argv[1]]()
    start = time.perf_counter()
    result = work()
    print(time.perf_counter() - start, float(result))
