"""Adjusting the priors during training, so that the file ends at its size budget.

The *threshold* below which a latent weight is quantized to zero is solved for, so that the file
would meet the budget at any step, and the zero component is sized to cover just those weights. The
priors' *strength* rises while the threshold exceeds its target, and falls otherwise. Late in the
run the threshold hardly moves, so the strength follows the size of the file instead.
"""

import math
from collections.abc import Callable

import numpy as np

from keras_bayesreg.compression.distillation.stages import DIVERGENCE_MESSAGE, StageController
from keras_bayesreg.compression.distillation.student import Student
from keras_bayesreg.compression.quantization.codebooks import Clusters, Codebook, SortedKernel
from keras_bayesreg.compression.quantization.config import CONFIG
from keras_bayesreg.compression.quantization.weights import CodebookWeight, UniformQuantizedWeight
from keras_bayesreg.compression.serialization.coding import Encoder, SymbolHistogram
from keras_bayesreg.compression.serialization.weights_file import MAX_OVERHEAD_BYTES
from keras_bayesreg.regularizers.mixture_ops import Mixture

_MIN_TOLERANCE = 1e-6  # The smallest relative change of the threshold that float32 resolves.


class RateController(StageController):
    """Controls a `Student` whose kernels are `CodebookWeight`s, to fit in `max_bytes`."""

    def __init__(self, student: Student, max_bytes: float) -> None:
        super().__init__(student, CONFIG.num_updates)
        self._max_bytes = max_bytes
        self._kernels = {
            i: w for i, w in student.get_latents().items() if isinstance(w, CodebookWeight)
        }
        self._initial_strength = CONFIG.initial_budget_loss / (8 * math.log(2) * max_bytes)
        self._strength = self._initial_strength
        self._read_weights()

        magnitudes = np.concatenate([np.abs(k.latent).ravel() for k in self._sorted.values()])
        # A non-zero weight costs about a byte, which is accurate enough to start the search.
        zero_quantile = 1 - min(0.9, max_bytes / magnitudes.size)
        self._threshold = max(float(np.quantile(magnitudes, zero_quantile)), 0.02)
        for _ in range(2):
            self._clusters = {
                i: Clusters.from_latent(k.latent, self._kernels[i].num_components, self._threshold)
                for i, k in self._sorted.items()
            }
            self._fit_threshold()
        self._target_threshold = CONFIG.threshold_growth * self._threshold
        self._zero_fraction = float(np.clip(np.mean(magnitudes < self._threshold), 0.1, 1 - 1e-4))
        self._write_priors(0.0)

    def update(self, previous_progress: float, progress: float) -> None:
        self._read_weights()
        num_bytes = self._count_bytes(self._threshold) if progress >= CONFIG.size_phase else None
        if progress < CONFIG.cluster_freeze:
            for index, kernel in self._sorted.items():
                self._clusters[index] = self._clusters[index].refit(kernel.latent, self._threshold)
        # Undecided weights lie within one step of the threshold. A coarse move would zero them all.
        tolerance = max(0.003 * (1 - progress) ** 2, _MIN_TOLERANCE)
        self._fit_threshold(CONFIG.budget_fraction, tolerance)
        self._update_strength(progress, progress - previous_progress, num_bytes)
        self._write_priors(progress)

    def finish(self) -> None:
        """Set codebooks that meet the budget, if any threshold does."""
        self._read_weights()
        if self._count_bytes(self._threshold) > self._max_bytes:
            self._fit_threshold(tolerance=_MIN_TOLERANCE)
        for index, kernel in self._kernels.items():
            kernel.set_codebook(self._make_codebook(index, self._threshold))

    def get_state(self) -> list[np.ndarray]:
        clusters = (np.stack([c.means, c.proportions]) for c in self._clusters.values())
        return [np.array([self._strength, self._threshold]), *clusters]

    def set_state(self, state: list[np.ndarray]) -> None:
        self._strength, self._threshold = map(float, state[0])
        self._clusters = {i: Clusters(*s) for i, s in zip(self._clusters, state[1:], strict=True)}

    def _update_strength(self, progress: float, elapsed: float, num_bytes: float | None) -> None:
        threshold_ratio = self._threshold / self._target_threshold
        if num_bytes is not None:
            excess = num_bytes / (CONFIG.budget_fraction * self._max_bytes) - 1
            self._strength *= math.exp(CONFIG.size_gain * elapsed * np.clip(excess, -0.02, 0.02))
        elif progress >= CONFIG.threshold_phase:
            excess = np.clip(math.log(threshold_ratio), -0.5, 0.5)
            self._strength *= math.exp(CONFIG.threshold_gain * elapsed * excess)
        # Weights accumulate at the threshold and pin it, so it may never respond to more strength.
        self._strength = min(
            self._strength, self._initial_strength * max(1.0, threshold_ratio) ** 2
        )

    def _read_weights(self) -> None:
        weights = self.student.model.weights
        self._sorted = {
            i: SortedKernel(k.value.numpy(), weights[i].dtype) for i, k in self._kernels.items()
        }
        if not all(np.isfinite(kernel.max_magnitude) for kernel in self._sorted.values()):
            raise FloatingPointError(DIVERGENCE_MESSAGE)
        other_indices = [index for index in range(len(weights)) if index not in self._kernels]
        self._other_bits = Encoder(self.student.compute_final_weights(other_indices)).count_bits()

    def _write_priors(self, progress: float) -> None:
        free_stddev = self._threshold * np.interp(progress, *CONFIG.stddev_schedule)
        # The zero component is the most responsible one up to the threshold.
        odds = max(3.0, 8 * self._zero_fraction / (1 - self._zero_fraction))
        zero_stddev = self._threshold / math.sqrt(2 * math.log(odds))
        for index, kernel in self._kernels.items():
            clusters, sorted_kernel = self._clusters[index], self._sorted[index]
            stddevs = np.maximum(
                [zero_stddev, *[free_stddev] * len(clusters.means)], CONFIG.min_stddev
            )
            proportions = np.append(
                self._zero_fraction, (1 - self._zero_fraction) * clusters.proportions
            )
            mixture = Mixture(np.append(0.0, clusters.means), stddevs, np.log(proportions))
            kernel.set_prior(mixture, self._strength, sorted_kernel.max_magnitude + 1)
            kernel.set_codebook(codebook := self._make_codebook(index, self._threshold))
            sparsity = _compute_log_sparsity(sorted_kernel.compute_histogram(codebook))
            kernel.group_penalty.assign(
                CONFIG.group_penalty * sparsity * self._strength / self._target_threshold
            )
        for latent in self.student.latents:
            if isinstance(latent, UniformQuantizedWeight):
                latent.prior.scale = 1 / self._strength
            latent.hardness.assign(np.interp(progress, *CONFIG.hardness_schedule))

    def _make_codebook(self, index: int, threshold: float) -> Codebook:
        return self._clusters[index].make_codebook(threshold, self._kernels[index].scale)

    def _count_bytes(self, threshold: float) -> float:
        kernel_bits = sum(
            kernel.compute_histogram(self._make_codebook(index, threshold)).count_bits()
            for index, kernel in self._sorted.items()
        )
        return (self._other_bits + kernel_bits) / 8 + MAX_OVERHEAD_BYTES

    def _fit_threshold(self, budget_fraction: float = 1.0, tolerance: float = 0.003) -> None:
        # Below `low`, zero is not the nearest level. Above `high`, most kernels are all zeros.
        low = min(np.abs(clusters.means).min() for clusters in self._clusters.values()) / 2
        high = 0.99 * float(np.median([kernel.max_magnitude for kernel in self._sorted.values()]))
        self._threshold = _find_lowest(
            lambda threshold: self._count_bytes(threshold) <= budget_fraction * self._max_bytes,
            self._threshold,
            (low, max(low, high)),
            tolerance,
        )


def _find_lowest(
    predicate: Callable[[float], bool], start: float, bounds: tuple[float, float], tolerance: float
) -> float:
    """Find where a monotonic `predicate` turns true, by exponential search and bisection."""
    near = float(np.clip(start, *bounds))
    is_true, factor = predicate(near), 1 + 4 * tolerance
    while True:
        far = float(np.clip(near / factor if is_true else near * factor, *bounds))
        if far == near:
            return near
        if predicate(far) != is_true:
            break
        near, factor = far, factor**2
    low, high = sorted((near, far))
    while high > low * (1 + tolerance):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if predicate(middle) else (middle, high)
    return high


def _compute_log_sparsity(histogram: SymbolHistogram) -> float:
    """Return about ln(target density / density), over a kernel's non-zero rows and columns."""
    block_size = math.prod((*histogram.shape[:-2], *histogram.block_shape[-2:]))
    return math.log1p(CONFIG.target_density * block_size / max(histogram.counts.sum(), 1))
