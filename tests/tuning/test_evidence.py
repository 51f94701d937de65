import numpy as np
import pytest
from helpers import assert_close, normal
from scipy import stats
from scipy.spatial import distance

from keras_bayesreg.tuning import evidence


def test_log_evidence_of_averaged_kernel_matches_scipy():
    copies, t = normal(24, 3) / 3, normal(8, 2).astype(float)
    kernel = np.exp(-distance.cdist(copies, copies, "sqeuclidean")).reshape(8, 3, 8, 3).mean((1, 3))
    assert_close(evidence.compute_averaged_kernels(copies, 3)[2], kernel)

    def compute_with_scipy(
        kernel,
    ):  # Of the seven contrasts, at the best amplitude and noise of a grid.
        q = np.linalg.svd(np.ones((1, 8)))[2][1:]
        grid = [(a, b) for a in np.geomspace(1e-2, 30, 30) for b in np.geomspace(1e-3, 3, 30)]
        return max(
            stats.multivariate_normal(cov=a * q @ kernel @ q.T + b * np.eye(7))
            .logpdf((q @ t).T)
            .sum()
            for a, b in grid
        )

    t, other = t - t.mean(0), kernel + t @ t.T / 20
    actual = evidence.compute_log_evidence(other, t) - evidence.compute_log_evidence(kernel, t)
    assert actual == pytest.approx(compute_with_scipy(other) - compute_with_scipy(kernel), abs=0.3)
