"""Kronecker-factored curvature of a dense or convolutional layer."""

import math

import numpy as np
from keras import ops
from scipy import linalg

from keras_bayesreg._types import Tensor
from keras_bayesreg.losses.covariance import CovarianceFactor
from keras_bayesreg.posterior.curvature import (
    CovarianceFunction,
    CurvatureBlock,
    convert_to_matrix,
    multiply_linear_jacobian,
)
from keras_bayesreg.posterior.jacobians import Jacobian
from keras_bayesreg.posterior.layer_io import LinearCollector, flatten_weight_axes

_MAX_FLOAT32_INPUT = 30.0  # For larger inputs, rounding error could outweigh a weak prior.
_OVERSAMPLING = 16  # Extra random directions, so that rounding error hides none of a range.


class KroneckerBlock(CurvatureBlock):
    """A layer's kernel and bias under H ≈ A ⊗ G, with A = E[aaᵀ] and G = Σ ggᵀ.

    In the eigenbases of A and G the kernel's precision is a diagonal d. The bias, whose input is 1
    and whose prior may differ, stays coupled to it through the Schur complement s.

    Source: Martens and Grosse, 2015; Ritter, Botev and Barber, 2018.
    """

    def __init__(self, collector: LinearCollector, floats_per_example: int) -> None:
        self.weights, self._collector = collector.weights, collector
        self.floats_per_example = floats_per_example

    def get_sum_shapes(self) -> dict[str, tuple[int, ...]]:
        inputs, units = self._collector.matrix_shape
        return {"aa": (inputs, inputs), "a": (inputs,), "n": (), "gg": (units, units)}

    def reset_sums(self) -> None:
        super().reset_sums()
        self._relative_alphas: np.ndarray | None = None
        self._num_rows = 0  # A bound on the rank of A. It stays 0 if `sums` come from a file.

    def add_batch(self, jacobian: Jacobian, example_weights: np.ndarray) -> None:
        """Add to `sums`. Where g is the identity, the caller adds G."""
        inputs, g = jacobian.layer_io[self._collector]
        a, num_positions = convert_to_matrix(inputs), inputs.shape[1]
        root_weights = np.repeat(np.sqrt(example_weights), num_positions).astype(a.dtype)
        if np.any(root_weights != 1):
            a = root_weights[:, None] * a
        aa = a.T @ a
        if aa.diagonal().max() > _MAX_FLOAT32_INPUT**2 * len(a):
            a = a.astype("float64")
            aa = a.T @ a
        self._num_rows += len(a)
        self.sums["aa"] += aa
        self.sums["a"] += root_weights @ a
        self.sums["n"] += np.sum(example_weights) * num_positions
        if g is not None:
            g = convert_to_matrix(g)
            self.sums["gg"] += g.T @ g

    def factorize(self, alphas: list[np.ndarray], beta: float) -> None:
        shape = tuple(self.weights[0].shape)
        input_alphas = np.broadcast_to(alphas[0], (*shape[:-1], 1)).ravel()
        alpha, relative_alphas = input_alphas[0], input_alphas / input_alphas[0]
        if self._relative_alphas is None or np.any(relative_alphas != self._relative_alphas):
            self._diagonalize_factors(relative_alphas)

        g = beta * self._lambda_g
        self._d = np.outer(self._lambda_a, g) + alpha
        self.log_determinant = np.log(self._d).sum() + len(g) * np.log(relative_alphas).sum()
        coupling = np.outer(self._mean_a, g)
        self._c = coupling / self._d  # The change of the kernel that offsets a change of the bias.
        self._s = np.full(len(g), math.inf)  # A missing bias has infinite precision.
        if len(self.weights) == 2:
            self._s = alphas[1].item() + np.maximum(g - (coupling * self._c).sum(axis=0), 0)
            self.log_determinant += np.log(self._s).sum()

        conditional, offsets = (1 / self._d).mean(axis=1), self._c / np.sqrt(self._s * len(g))
        if alphas[0].size == 1:  # Only the trace is needed, which no rotation changes.
            kernel = np.mean(conditional + np.square(offsets).sum(axis=1), keepdims=True)
        else:
            kernel = np.square(self._u_a) @ conditional + np.square(self._u_a @ offsets).sum(axis=1)
            kernel = kernel.reshape(*shape[:-1], 1)
        self.variances = [kernel, (1 / self._s).mean(keepdims=True)][: len(self.weights)]

    def make_covariance_function(self, dtype: str) -> CovarianceFunction:
        arrays: tuple = self._u_a, self._u_g, self._c, 1 / self._d, 1 / self._s
        arrays = tuple(array.astype(dtype) for array in arrays)

        def compute_factors(jacobian: Jacobian) -> list[CovarianceFactor]:
            u_a, u_g, c, kernel_variance, bias_variance = map(ops.convert_to_tensor, arrays)
            a, g = jacobian.layer_io[self._collector]
            if a.shape[1] == 1:  # J is an outer product.
                a = ops.matmul(ops.reshape(a, (-1, a.shape[-1])), u_a)
                variances = ops.matmul(ops.square(a), kernel_variance)
                variances += ops.square(1 - ops.matmul(a, c)) * bias_variance
                basis = u_g if g is None else ops.matmul(g[:, :, 0], u_g)
                return [CovarianceFactor(basis, variances)]
            # Summing over the positions first leaves less to rotate.
            kernel = ops.matmul(self._collector.compute_kernel_jacobian(ops.matmul(a, u_a), g), u_g)
            bias = ops.matmul(ops.sum(g, axis=2), u_g) - ops.sum(kernel * c, axis=2)
            return [
                CovarianceFactor(flatten_weight_axes(kernel * ops.sqrt(kernel_variance))),
                CovarianceFactor(bias * ops.sqrt(bias_variance)),
            ]

        return compute_factors

    def sample_offsets(self, rng: np.random.Generator) -> list[np.ndarray]:
        kernel = rng.normal(size=self._d.shape) / np.sqrt(self._d)
        bias = rng.normal(size=len(self._s)) / np.sqrt(self._s)
        kernel = self._u_a @ (kernel - self._c * bias) @ self._u_g.T
        return [kernel.reshape(tuple(self.weights[0].shape)), self._u_g @ bias][: len(self.weights)]

    def multiply_jacobian(self, jacobian: Jacobian, offsets: list[Tensor]) -> Tensor:
        return multiply_linear_jacobian(*jacobian.layer_io[self._collector], *offsets)

    def _diagonalize_factors(self, relative_alphas: np.ndarray) -> None:
        # Whitening by each input's prior leaves one α, which any rotation keeps diagonal.
        self._relative_alphas, whitening = relative_alphas, relative_alphas**-0.5
        a = self.sums["aa"] * np.outer(whitening, whitening / self.sums["n"])
        self._lambda_a, eigenvectors = _diagonalize_matrix(a, self._num_rows or math.inf)
        self._u_a = whitening[:, None] * eigenvectors
        self._mean_a = self.sums["a"] / self.sums["n"] @ self._u_a
        self._lambda_g, self._u_g = _diagonalize_matrix(self.sums["gg"])


def _diagonalize_matrix(matrix: np.ndarray, max_rank: float = math.inf) -> tuple:
    """Return the eigenvalues and eigenvectors of a positive semidefinite matrix."""
    if 2 * (max_rank + _OVERSAMPLING) > len(matrix):
        eigenvalues, eigenvectors = np.linalg.eigh(matrix)
        return np.maximum(eigenvalues, 0), eigenvectors
    # Its products with random vectors span its range (Halko, Martinsson and Tropp, 2011).
    size = int(max_rank) + _OVERSAMPLING
    basis = linalg.qr(matrix @ np.random.default_rng(0).normal(size=(len(matrix), size)))[0]
    eigenvalues, eigenvectors = _diagonalize_matrix(basis[:, :size].T @ matrix @ basis[:, :size])
    basis[:, :size] = basis[:, :size] @ eigenvectors
    return np.pad(eigenvalues, (0, len(matrix) - size)), basis
