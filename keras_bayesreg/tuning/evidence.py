"""The evidence of a Gaussian process whose kernel is averaged over p(ξ) in both arguments.

Its functions are as invariant as the transform specifies. The evidence rises while the invariance
simplifies the explanation of the targets, and falls once it removes what distinguishes them.

Source: van der Wilk, Bauer, John and Hensman, 2018.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
from keras import ops

from keras_bayesreg._utils.tensor_ops import to_numpy
from keras_bayesreg.layers import Transform
from keras_bayesreg.tuning.config import CONFIG


def make_log_evidence_fn(
    transform: Transform, x: np.ndarray, targets: np.ndarray, initial: np.ndarray, seed: int | None
) -> Callable[[tuple[float, ...]], float]:
    """Return `stddevs` ↦ the log evidence, at its best length scale, amplitude and noise.

    `initial` holds the standard deviations of `transform`, whose seed state is overwritten.
    """
    rng, size = np.random.default_rng(seed), len(initial)
    for layer in (transform, *transform.leaves()):
        layer.seed_generator.state.assign([rng.integers(2**30), 0])
    num_samples = int(np.clip(min(CONFIG.num_copies, 2**24 // x[0].size) // len(x), 4, 32))
    repeated_x = ops.convert_to_tensor(np.repeat(x, num_samples, axis=0))

    # Latin hypercube sampling: each example gets every quantile of ξ / σ once.
    samples = to_numpy(transform.sample(repeated_x)) / np.where(initial > 0, initial, 1)
    quantiles = np.sort(np.vstack([samples, -samples]), 0).reshape(num_samples, -1, size).mean(1)
    unit_xis = rng.permuted(np.tile(quantiles, (len(x), 1, 1)), axis=1).reshape(-1, size)

    rows = x.reshape(len(x), -1)
    mean = rows.mean(axis=0)
    radius = float(np.sqrt(np.square(rows - mean).sum(axis=1).mean())) or 1.0

    def make_copies(stddevs: np.ndarray) -> np.ndarray:
        copies = ops.convert_to_numpy(transform.apply_to(repeated_x, unit_xis * stddevs))
        return copies.reshape(len(copies), -1) - mean

    is_projected = rows.shape[1] > CONFIG.num_components
    basis = _compute_principal_axes(make_copies(initial), rng) if is_projected else None

    @functools.cache
    def compute_max_evidence(stddevs: tuple[float, ...]) -> float:
        copies = make_copies(np.array(stddevs))
        copies = copies if basis is None else copies @ basis
        kernels = compute_averaged_kernels(copies / radius, num_samples)
        return _interpolate_maximum([compute_log_evidence(kernel, targets) for kernel in kernels])

    return compute_max_evidence


def compute_averaged_kernels(copies: np.ndarray, num_samples: int) -> np.ndarray:
    """Return exp(−r ‖a − b‖²), averaged over two examples' copies, for r = ¼, ½, 1 … 8."""
    num_examples, norms = len(copies) // num_samples, np.square(copies).sum(axis=1, keepdims=True)
    ones = np.ones_like(norms)
    left, right = np.hstack([copies / 2, -norms / 4, -ones / 4]), np.hstack([copies, ones, norms])
    kernels = np.zeros((6, num_examples, num_examples))
    weights = np.full(num_samples, 1 / num_samples, copies.dtype)
    for i in range(num_examples):  # One block of rows at a time fits the cache.
        block = left[i * num_samples : (i + 1) * num_samples] @ right[i * num_samples :].T
        block = np.exp(np.maximum(block, -2.5, out=block), out=block)  # Subnormal numbers are slow.
        for index, kernel in enumerate(kernels):
            block = np.square(block, out=block) if index else block
            kernel[i, i:] = kernel[i:, i] = (weights @ block).reshape(-1, num_samples) @ weights
    return kernels


def compute_log_evidence(kernel: np.ndarray, targets: np.ndarray) -> float:
    """Return ln N(targets | 0, a (kernel + ridge)) up to a constant, at the best a and ridge."""
    kernel = kernel - kernel.mean(axis=0) - kernel.mean(axis=1, keepdims=True) + kernel.mean()
    eigenvalues, eigenvectors = np.linalg.eigh(kernel)
    eigenvalues = np.maximum(eigenvalues[1:], 0)  # Centering removes one dimension.
    squares = np.square(eigenvectors[:, 1:].T @ targets).sum(axis=1)
    variances = eigenvalues + (eigenvalues.mean() or 1) * np.geomspace(1e-4, 1e2, 40)[:, None]
    amplitudes = np.mean(squares / variances, axis=1)
    deviances = len(eigenvalues) * np.log(amplitudes) + np.log(variances).sum(axis=1)
    return float(-np.linalg.matrix_rank(targets) * deviances.min() / 2)


def _interpolate_maximum(values: list[float]) -> float:
    """Return the vertex of the parabola through the largest of evenly spaced values."""
    if (i := int(np.argmax(values))) in (0, len(values) - 1):
        return values[i]
    before, largest, after = values[i - 1 : i + 2]
    return largest + (after - before) ** 2 / (8 * (2 * largest - before - after) or math.inf)


def _compute_principal_axes(rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    basis = rng.standard_normal((rows.shape[1], CONFIG.num_components), "float32")
    for _ in range(3):  # Subspace iteration.
        basis = np.linalg.qr(rows.T @ (rows @ basis))[0]
    return basis
