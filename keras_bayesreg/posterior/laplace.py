"""The state of a Laplace approximation: curvature, sufficient statistics and precisions."""

import copy
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_bayesreg._data import adapters, arrays
from keras_bayesreg._types import Batch, Nest, Tensor
from keras_bayesreg._utils.tensor_ops import cast_like, flatten_non_none, get_dtype, to_numpy
from keras_bayesreg._utils.validation import validate_choice
from keras_bayesreg.losses.covariance import FactoredCovariance
from keras_bayesreg.posterior.blocks import CURVATURES, make_blocks, resolve_curvature
from keras_bayesreg.posterior.jacobians import Jacobian, Linearization, copy_values, count_weights
from keras_bayesreg.posterior.kronecker import KroneckerBlock
from keras_bayesreg.posterior.layer_selection import CollectorFilter, make_linearization
from keras_bayesreg.posterior.outputs import LabeledOutput, ModelLikelihood
from keras_bayesreg.posterior.prior_groups import make_prior_groups

_MAX_BATCH_FLOATS = 2**24
_MAX_NOISE_DRIFT = 0.01  # In ln β between outputs. Beyond it, the curvature must be summed again.


class Precisions(NamedTuple):
    """α for each prior group, and β for each output's channels (a single 1 if it has none)."""

    prior: list[np.ndarray]
    noise: list[np.ndarray]

    def flatten(self) -> np.ndarray:
        return np.hstack([*self.prior, *self.noise])


class Laplace:
    """A Gaussian around the weights. It reads the model's priors and loss, and never writes them.

    Attributes:
        estimates: The precisions to use where no prior or loss states one.
        squared_norms: wᵀw for each prior group, around the prior's mean.
        statistics: Each output's sufficient statistics.
        fitted_noise: The β that the curvature sums include.
        num_targets: The number of targets with a positive weight, in entries of z.
    """

    def __init__(self, linearization: Linearization, curvature: str) -> None:
        self.linearization, self.likelihood = linearization, linearization.likelihood
        self.curvature, self.blocks = curvature, make_blocks(linearization, curvature)
        self.groups = make_prior_groups([w for block in self.blocks for w in block.weights])
        self.statistics: list[np.ndarray] = []
        self._factorized_for: np.ndarray | None = None
        self._covariance_functions: list[Callable] = []
        self._lock = threading.RLock()

    @property
    def precisions(self) -> Precisions:
        """The present values of the priors and losses, and `estimates` for the rest."""
        groups = zip(self.groups, self.estimates.prior, strict=True)
        outputs = zip(self.likelihood, self.estimates.noise, strict=True)
        return Precisions(
            [
                np.asarray(g.prior.precision / g.precision_divisor) if g.prior else a
                for g, a in groups
            ],
            [beta if o.compiled.estimated else o.get_compiled_precision() for o, beta in outputs],
        )

    @property
    def is_stale(self) -> bool:
        """Whether β has changed by more than a common factor since `fit`."""
        return bool(np.ptp(self._compute_log_noise_ratios(self.precisions)) > _MAX_NOISE_DRIFT)

    def copy_weights(self) -> None:
        """Linearize at the model's present weights."""
        self.linearization.values = copy_values(self.linearization.model)

    def reset_estimates(self, num_examples: int) -> None:
        """Start β at the loss's value, and α at what `L2` implies or else at its upper bound."""
        get_value, loss_scale = self.linearization.get_value, self.likelihood.loss_scale
        self.squared_norms = [group.compute_squared_norm(get_value) for group in self.groups]
        alphas = [
            2 * num_examples * g.l2 / loss_scale if g.l2 else np.sum(g.sizes) / (np.sum(norm) or 1)
            for g, norm in zip(self.groups, self.squared_norms, strict=True)
        ]
        betas = [output.get_compiled_precision() for output in self.likelihood]
        self.estimates = Precisions(list(map(np.asarray, alphas)), betas)

    def fit(self, batches: Iterable[Batch], curvature_fraction: float = 1.0) -> None:
        """Sum the likelihood and its curvature over the data, at the present β.

        With a `curvature_fraction` below 1, the curvature is estimated from that fraction of each
        batch, and from one random direction in z.
        """
        for block in self.blocks:
            block.reset_sums()
        self.fitted_noise, self._factorized_for = self.precisions.noise, None
        statistics, self.num_targets, rng = [], 0, np.random.default_rng(0)
        for batch in self.split_batches(batches, True, curvature_fraction):
            x = arrays.convert_to_tensors(batch[0])
            if curvature_fraction < 1:
                labeled = self.likelihood.attach_targets(
                    self.linearization.compute_latents(x), batch
                )
                self._add_sampled_curvature(batch, curvature_fraction, rng)
            else:
                latents, compute_jacobian = self.linearization.linearize(x)
                labeled = self.likelihood.attach_targets(latents, batch)
                self._add_curvature(labeled, compute_jacobian)
            pairs = list(zip(self.likelihood, labeled, strict=True))
            statistics.append([output.compute_statistics(data) for output, data in pairs])
            self.num_targets += sum(int(np.count_nonzero(to_numpy(d.weights))) for d in labeled)
        if not self.num_targets:
            raise ValueError("`sample_weight` is zero for every example, or all are ignored.")
        self.statistics = [np.sum(parts, axis=0) for parts in zip(*statistics, strict=True)]

    def fit_copy(self, batches: Iterable[Batch]) -> Laplace:
        """Return an approximation with the same weights and precisions, fitted to other data."""
        other = copy.copy(self)
        other.blocks = make_blocks(self.linearization, self.curvature)
        other.fit(batches)
        return other

    def factorize(self) -> None:
        """Factorize the blocks, unless they are already for the present precisions."""
        with self._lock:
            precisions = self.precisions
            if np.array_equal(key := precisions.flatten(), self._factorized_for):  # type: ignore[arg-type]
                return
            beta = math.exp(np.mean(self._compute_log_noise_ratios(precisions)))
            groups = zip(self.groups, precisions.prior, strict=True)
            alphas = {id(w): g.broadcast_alpha(a, w) for g, a in groups for w in g.weights}
            for block in self.blocks:
                block.factorize([alphas[id(weight)] for weight in block.weights], beta)
            self._factorized_for, self._covariance_functions = key, []

    def compute_log_evidence(self) -> float:
        """Return ln p(D | α, β) (PRML 5.175)."""
        self.factorize()
        alphas, betas = self.precisions
        outputs = zip(self.likelihood, self.statistics, betas, strict=True)
        log_likelihood = sum(o.compute_log_likelihood(s, beta) for o, s, beta in outputs)
        groups = zip(self.groups, alphas, self.squared_norms, strict=True)
        log_prior = sum(np.sum(g.sizes * np.log(a) - a * norm) for g, a, norm in groups) / 2
        return float(log_likelihood + log_prior - sum(b.log_determinant for b in self.blocks) / 2)

    def compute_gammas(self) -> list[np.ndarray]:
        """Return γ, the effective number of weights, for each entry of each α (PRML 5.179)."""
        self.factorize()
        variances = {
            id(w): v for b in self.blocks for w, v in zip(b.weights, b.variances, strict=True)
        }
        return [
            np.maximum(group.sizes - alpha * group.sum_values(lambda w: variances[id(w)]), 0)
            for group, alpha in zip(self.groups, self.precisions.prior, strict=True)
        ]

    def compute_leverages(self, batches: Iterable[Batch]) -> np.ndarray:
        """Return the leverage of each of the C entries of z, summed over `batches`."""
        compute_covariance, leverages = (
            self.make_covariance_function(),
            np.zeros(self.likelihood.size),
        )
        for batch in self.split_batches(batches):
            latents, jacobian_fn = self.linearization.linearize(arrays.convert_to_tensors(batch[0]))
            rows = self._compute_fisher_rows(self.likelihood.attach_targets(latents, batch))
            leverages += to_numpy(compute_covariance(jacobian_fn(rows)).compute_diagonal()).sum(0)
        return leverages

    def make_covariance_function(self) -> Callable[[Jacobian], FactoredCovariance]:
        """Return J ↦ J Σ Jᵀ for the present precisions. Later changes do not affect it."""
        with self._lock:
            self.factorize()
            is_double = any(get_dtype(w) == "float64" for w in self.linearization.weights)
            functions = self._covariance_functions = self._covariance_functions or [
                b.make_covariance_function("float64" if is_double else "float32")
                for b in self.blocks
            ]
        return lambda j: FactoredCovariance([factor for fn in functions for factor in fn(j)])

    def sample_offsets(self, rng: np.random.Generator) -> dict[int, np.ndarray]:
        """Sample each covered weight's offset from its mean, by the weight's id."""
        self.factorize()
        pairs = (zip(b.weights, b.sample_offsets(rng), strict=True) for b in self.blocks)
        return {id(weight): offset for block in pairs for weight, offset in block}

    def sample_latent_changes(self, x: Nest, n: int, rng: np.random.Generator) -> tuple[list, list]:
        """Return each output's z, and J times `n` sampled offsets, with shape (n, *z.shape)."""
        latents, compute_jacobian = self.linearization.linearize(x)
        jacobian, parts = compute_jacobian(None), []
        size = count_weights(self.linearization.weights)
        size += len(latents[0]) * self.linearization.count_floats_per_example()
        for start in range(0, n, step := max(1, _MAX_BATCH_FLOATS // size)):
            samples = [self.sample_offsets(rng) for _ in range(min(step, n - start))]
            offsets = {
                k: cast_like(np.stack([s[k] for s in samples]), latents[0]) for k in samples[0]
            }
            parts.append(
                sum(
                    b.multiply_jacobian(jacobian, [offsets[id(w)] for w in b.weights])
                    for b in self.blocks
                )
            )
        changes = [ops.concatenate(parts)]
        if len(latents) > 1:
            changes = [changes[0][:, :, columns] for columns in self.likelihood.get_columns()]
        return latents, [
            ops.reshape(c, (n, *z.shape)) for c, z in zip(changes, latents, strict=True)
        ]

    def split_batches(
        self, batches: Iterable[Batch], for_fitting: bool = False, curvature_fraction: float = 1.0
    ) -> Iterator[Batch]:
        """Yield the data in batches whose temporaries fit in a fixed amount of memory."""
        # Summing Kronecker factors forms no Jacobian, but costs their size for each batch.
        blocks = [b for b in self.blocks if not (for_fitting and isinstance(b, KroneckerBlock))]
        num_floats = self.linearization.count_floats_per_example(curvature_fraction < 1)
        num_floats += max((block.floats_per_example for block in blocks), default=0)
        sum_size = sum(math.prod(s) for b in self.blocks for s in b.get_sum_shapes().values())
        max_size = max(_MAX_BATCH_FLOATS, for_fitting * sum_size) / num_floats / curvature_fraction
        if isinstance(batches, adapters.BatchReader):
            batches = batches.read_batches(max(1, int(max_size)))
        for batch in batches:
            growth = _count_input_values(batch[0]) / _count_input_values(self.likelihood.example)
            size = max(1, int(max_size / max(growth, 1)))
            for start in range(0, arrays.count_examples(batch), size):
                yield arrays.slice_examples(batch, slice(start, start + size))

    def _add_curvature(self, labeled: list[LabeledOutput], compute_jacobian: Callable) -> None:
        if self.linearization.is_direct:
            labeled = [LabeledOutput(*(ops.reshape(v, (-1, v.shape[-1])) for v in labeled[0]))]
        weights = np.mean([to_numpy(d.weights).reshape(len(d.z), -1).mean(1) for d in labeled], 0)
        if self.linearization.is_direct and isinstance(block := self.blocks[0], KroneckerBlock):
            family, (z, _, w) = self.likelihood.outputs[0].family, labeled[0]
            w = family.expand_weights(w) * cast_like(self.fitted_noise[0], z)
            block.add_batch(compute_jacobian(None), weights)
            block.sums["gg"] += family.sum_information(z, w)
            return
        jacobian = compute_jacobian(self._compute_fisher_rows(labeled))
        for curvature_block in self.blocks:
            curvature_block.add_batch(jacobian, weights)

    def _add_sampled_curvature(
        self, batch: Batch, fraction: float, rng: np.random.Generator
    ) -> None:
        size = arrays.count_examples(batch)
        indices = rng.permutation(size)[: math.ceil(fraction * size)]
        sample = arrays.slice_examples(batch, indices)
        latents, jacobian_fn = self.linearization.linearize(arrays.convert_to_tensors(sample[0]))
        signs = rng.choice([-1.0, 1.0], (1, len(indices), self.likelihood.size))
        labeled = self.likelihood.attach_targets(latents, sample)
        jacobian = jacobian_fn(
            self._compute_fisher_rows(labeled, signs * (size / len(indices)) ** 0.5)
        )
        for block in self.blocks:
            block.add_batch(jacobian, np.ones(len(indices)))

    def _compute_fisher_rows(self, labeled: list[LabeledOutput], u: Tensor = None) -> Tensor:
        """Return Rᵀu with shape (K, batch, C), where RᵀR is an example's weighted information.

        `u` broadcasts to that shape, and defaults to the C unit vectors.
        """
        sizes = [math.prod(data.z.shape[1:]) for data in labeled]
        u = np.eye(sum(sizes))[:, None] if u is None else u
        directions, parts = np.split(u, np.cumsum(sizes)[:-1], axis=2), []
        for output, (z, _, w), beta, direction in zip(
            self.likelihood, labeled, self.fitted_noise, directions, strict=True
        ):
            direction = cast_like(direction.reshape(*u.shape[:2], *z.shape[1:]), z)
            root_weights = ops.sqrt(output.family.expand_weights(w) * cast_like(beta, z))
            rows = output.family.multiply_by_fisher_root(z, root_weights * direction)
            parts.append(ops.reshape(rows, (len(u), len(z), -1)))
        return ops.concatenate(parts, axis=2) if len(parts) > 1 else parts[0]

    def _compute_log_noise_ratios(self, precisions: Precisions) -> np.ndarray:
        return np.log(np.hstack(precisions.noise) / np.hstack(self.fitted_noise))


def make_laplace(
    model: keras.Model,
    x: Nest,
    curvature: str,
    weights: str,
    collector_filter: CollectorFilter | None = None,
) -> tuple[Laplace, str]:
    """Return an unfitted approximation for inputs like `x`, and what `weights` resolved to."""
    validate_choice("curvature", curvature, CURVATURES)
    validate_choice("weights", weights, ("auto", "all", "last_layer"))
    linearization, weights = make_linearization(
        ModelLikelihood(model, x), weights, collector_filter
    )
    return Laplace(linearization, resolve_curvature(linearization, curvature)), weights


def _count_input_values(x: Nest) -> int:
    return sum(math.prod(array.shape[1:]) for array in flatten_non_none(x))
