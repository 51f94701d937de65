"""Soft weight sharing: a Gaussian mixture prior with trainable parameters."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_bayesreg._model import keras_internals
from keras_bayesreg._types import Config, Tensor
from keras_bayesreg._utils.tensor_ops import cast_like, to_numpy, upcast_to_float32
from keras_bayesreg._utils.validation import (
    validate_count,
    validate_finite,
    validate_non_negative,
    validate_positive,
)
from keras_bayesreg.regularizers import mixture_ops, mixture_parameters
from keras_bayesreg.regularizers.mixture_ops import Mixture
from keras_bayesreg.regularizers.mixture_parameters import MIXTURE
from keras_bayesreg.regularizers.prior import FunctionRegularizer, Prior


@keras.saving.register_keras_serializable("keras_bayesreg")
class MixtureOfGaussiansPrior(Prior):
    """A Gaussian mixture whose parameters `fit` learns along with the weights.

        p(w) = Σ_j π_j N(w | μ_j, σ_j²),      penalty = −strength · Σ_i ln p(w_i) / N

    Args:
        components: The number of components, including a pinned one. By default the length of
            `means`, `stddevs` or `mixing`, or else 8.
        num_examples: N, the number of training examples.
        strength: λ in PRML 5.139. At 1 the optimum is the posterior mode. Assigning to `.strength`
            takes effect at the next step.
        means: The initial μ. If `means`, `stddevs` and `mixing` are all None, `with_prior`
            initializes them from the model's weights; see `start_from`.
        stddevs: The initial σ: a scalar, or one for each component.
        mixing: The initial π, which must sum to 1.
        zero_mixing: Pins the first component at μ = 0 with this π. The others divide the rest.
        min_stddev: The lower bound on σ, which keeps a component from collapsing onto one weight.
        precision_hyperprior: The shape and rate (a, b) of a Gamma prior on each 1/σ². Its mode is
            σ² = b / (a − 1).
        mixing_hyperprior: The concentration, at least 1, of a symmetric Dirichlet prior on the free
            π, which keeps components in use.
        trainable: Whether `fit` learns the mixture.

    Example:
        >>> prior = kbr.regularizers.MixtureOfGaussiansPrior(means=[-1, 1], num_examples=100)
        >>> keras.ops.convert_to_numpy(prior.responsibilities([0.0])).tolist()
        [[0.5, 0.5]]

    Source: PRML 5.136–5.147; Nowlan and Hinton, 1992; Ullrich, Meeds and Welling, 2017.
    """

    def __init__(
        self,
        components: int | None = None,
        *,
        num_examples: int | None = None,
        strength: float = 0.0002,
        means: Any = None,
        stddevs: Any = None,
        mixing: Any = None,
        zero_mixing: float | None = None,
        min_stddev: float | None = None,
        precision_hyperprior: tuple[float, float] | None = None,
        mixing_hyperprior: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_examples=num_examples, **kwargs)
        if components is None:
            components = next((len(v) for v in (means, stddevs, mixing) if np.ndim(v) == 1), 8)
        self.components = validate_count("components", components, 1 if zero_mixing is None else 2)
        self.zero_mixing = zero_mixing
        if zero_mixing is not None and validate_positive("zero_mixing", zero_mixing) >= 1:
            raise ValueError(f"`zero_mixing` must be below 1. Received: zero_mixing={zero_mixing}")
        if min_stddev is None:
            smallest = 1.0 if stddevs is None else validate_positive("stddevs", stddevs, 1).min()
            min_stddev = min(1e-3, float(smallest) / 2)
        self.min_stddev = float(validate_positive("min_stddev", min_stddev))
        self.precision_hyperprior = self.mixing_hyperprior = None
        if precision_hyperprior is not None:
            gamma = validate_positive("precision_hyperprior", precision_hyperprior, max_ndim=1)
            if gamma.shape != (2,):
                raise ValueError(
                    "`precision_hyperprior` must be a shape and a rate. "
                    f"Received: precision_hyperprior={precision_hyperprior!r}"
                )
            self.precision_hyperprior = tuple(gamma.tolist())
        if mixing_hyperprior is not None:
            self.mixing_hyperprior = float(validate_finite("mixing_hyperprior", mixing_hyperprior))
            if self.mixing_hyperprior < 1:  # Below 1 the density has no maximum.
                raise ValueError(
                    "`mixing_hyperprior` must be at least 1. "
                    f"Received: mixing_hyperprior={mixing_hyperprior!r}"
                )

        self._strength = self._add_variable("strength", validate_non_negative("strength", strength))
        initial_anchor = self._make_anchor(*self._fill_defaults(means, stddevs, mixing))
        is_default = all(value is None for value in (means, stddevs, mixing))
        self._default_anchor: Any = initial_anchor.astype(self.dtype) if is_default else None
        has_hyperprior = precision_hyperprior is not None or mixing_hyperprior is not None
        self._theta = self.add_weight(
            (3 * self.components + 1,),
            lambda shape, dtype: initial_anchor[-shape[0] :],
            autocast=False,
            name="mixture",
            # On the prior's own variable, it counts once however many layers share the prior.
            regularizer=FunctionRegularizer(self._compute_hyperprior) if has_hyperprior else None,
        )
        self._anchor = self._add_variable("anchor", initial_anchor)

    @property
    def means(self) -> np.ndarray:
        """μ."""
        return to_numpy(self.mixture().means)

    @property
    def stddevs(self) -> np.ndarray:
        """σ."""
        return to_numpy(self.mixture().stddevs)

    @property
    def mixing(self) -> np.ndarray:
        """π."""
        return np.exp(to_numpy(self.mixture().log_mixing))

    @property
    def strength(self) -> float:
        """λ."""
        return float(to_numpy(self._strength))

    @strength.setter
    def strength(self, value: float) -> None:
        self._strength.assign(validate_non_negative("strength", value))

    def penalty(self, w: Tensor) -> Tensor:
        """Return −strength · Σ ln p(w) / N."""
        w = upcast_to_float32(w)
        mixture = keras_internals.call_once_per_step(self._update_anchor)
        omega = mixture_ops.compute_penalty(w, *(cast_like(values, w) for values in mixture))
        return cast_like(self._strength.value, w) * omega / self.num_examples

    def log_prob(self, w: Tensor) -> Tensor:
        return ops.logsumexp(self._compute_log_joint(w), axis=-1)

    def responsibilities(self, w: Tensor) -> Tensor:
        """Return γ_j(w), each component's posterior probability, shaped (*w.shape, components)."""
        return ops.softmax(self._compute_log_joint(w), axis=-1)

    def sample(self, shape: tuple[int, ...], seed: Any = None) -> Tensor:
        if not isinstance(seed, keras.random.SeedGenerator):
            seed = keras.random.SeedGenerator(seed)
        means, stddevs, log_mixing = self.mixture()
        j = keras.random.categorical(log_mixing[None], math.prod(shape), seed=seed)
        j = ops.reshape(j, shape)
        noise = keras.random.normal(shape, dtype=self.dtype, seed=seed)
        return ops.take(means, j) + ops.take(stddevs, j) * noise

    def mixture(self) -> Mixture:
        """Return μ, σ and ln π as differentiable tensors."""
        return self._decode_parameters(self._compute_parameters())

    def assign(self, means: Any = None, stddevs: Any = None, mixing: Any = None) -> None:
        """Set μ, σ or π. An argument that is None keeps its current value."""
        pairs = zip((means, stddevs, mixing), (self.means, self.stddevs, self.mixing), strict=True)
        anchor = self._make_anchor(*(old if new is None else new for new, old in pairs))
        self._anchor.assign(anchor)
        self._theta.assign(anchor[3 * self.components :])
        self._default_anchor = None

    def start_from(self, weights: Any) -> None:
        """Space the components evenly over `weights`, an array or a list of arrays.

        Each σ equals the spacing, so that no weight starts bound to one component (PRML 5.5.7).
        """
        w = np.concatenate([to_numpy(array).ravel() for array in keras.tree.flatten(weights)])
        low, high = np.quantile(validate_finite("weights", w, max_ndim=1), [0.001, 0.999])
        margin = max(0.0, self.min_stddev * self.components - (high - low) / 2)
        self.assign(*self._cover_range(low - margin, high + margin))

    def has_default_start(self) -> bool:
        """Return whether the mixture received no initial values, and has not changed since."""
        state = ops.concatenate([self._compute_parameters(), self._theta.value])
        return np.array_equal(to_numpy(state), self._default_anchor)

    def merge(self, threshold: float = 0.1) -> int:
        """Merge components that nearly coincide, and return the number that remain in use.

        One component of a pair takes its total π, mean and variance. The other keeps its index with
        a π of nearly zero, so that no shape changes and training can continue.

        Args:
            threshold: The symmetric KL divergence below which two components are merged.
        """
        threshold = float(validate_non_negative("threshold", threshold))
        *values, is_used = mixture_parameters.merge_components(
            self.means, self.stddevs, self.mixing, threshold, self.zero_mixing is not None
        )
        self.assign(*values)
        return int(is_used.sum())

    def settings(self) -> Config:
        array_names = () if self.has_default_start() else ("means", "stddevs", "mixing")
        names = ("components", "strength", "zero_mixing", "min_stddev")
        config = {
            n: getattr(self, n) for n in (*names, "precision_hyperprior", "mixing_hyperprior")
        }
        return config | {name: getattr(self, name).tolist() for name in array_names}

    def load_own_variables(self, store: Any) -> None:
        values = {key: store[key][()] for key in store.keys()}  # noqa: SIM118
        if len(values) == 2:  # Up to 0.5.0 there was no anchor, and θ was [p, 1].
            theta = max(values.values(), key=np.ndim)
            values["2"] = np.concatenate([theta[:-1], theta])
        super().load_own_variables(values)

    def _update_anchor(self) -> Mixture:
        """Move the anchor to the current θ, which leaves p(θ) unchanged, and return the mixture."""
        parameters = self._compute_parameters()
        if self.trainable and keras_internals.can_assign_variables():
            self._anchor.assign(ops.stop_gradient(ops.concatenate([parameters, self._theta.value])))
        return self._decode_parameters(parameters)

    def _compute_parameters(self, theta: Tensor = None) -> Tensor:
        theta = ops.convert_to_tensor(self._theta if theta is None else theta)
        anchor = ops.convert_to_tensor(self._anchor)
        return mixture_parameters.compute_parameters(theta, anchor, self.min_stddev)

    def _decode_parameters(self, parameters: Tensor) -> Mixture:
        return mixture_parameters.decode_mixture(parameters, self.min_stddev, self.zero_mixing)

    def _compute_log_joint(self, w: Tensor) -> Tensor:
        w = upcast_to_float32(w)
        mixture = self._decode_parameters(cast_like(self._compute_parameters(), w))
        log_joint = mixture_ops.compute_log_joint(ops.reshape(w, (-1,)), mixture)
        return ops.reshape(ops.transpose(log_joint), (*ops.shape(w), self.components))

    def _compute_hyperprior(self, theta: Tensor) -> Tensor:
        _, stddevs, log_mixing = self._decode_parameters(self._compute_parameters(theta))
        log_density = 0.0  # Constants are dropped.
        if self.precision_hyperprior:
            a, b = self.precision_hyperprior
            log_density += ops.sum(-2 * (a - 1) * ops.log(stddevs) - b / ops.square(stddevs))
        if self.mixing_hyperprior:
            free_log_mixing = log_mixing[0 if self.zero_mixing is None else 1 :]
            log_density += (self.mixing_hyperprior - 1) * ops.sum(free_log_mixing)
        return self._convert_to_loss(-self._strength.value * log_density / self.num_examples)

    def _cover_range(self, low: float, high: float) -> tuple[np.ndarray, ...]:
        """Return μ, σ and π of equal components that are evenly spaced from `low` to `high`."""
        num_free = self.components - (self.zero_mixing is not None)
        spacing = (high - low) / num_free
        means = low + spacing * (np.arange(num_free) + 0.5)
        if self.zero_mixing is not None:
            means = np.append(0.0, means)
        stddevs = np.full(self.components, max(spacing, 2 * self.min_stddev))
        return means, stddevs, np.full(self.components, 1 / self.components)

    def _fill_defaults(self, means: Any, stddevs: Any, mixing: Any) -> list[Any]:
        low, high = MIXTURE.default_range
        if means is not None and (mu := validate_finite("means", means, max_ndim=1)).size > 1:
            low, high = mu.min(), mu.max()
        pairs = zip((means, stddevs, mixing), self._cover_range(low, high), strict=True)
        return [default if value is None else value for value, default in pairs]

    def _make_anchor(self, means: Any, stddevs: Any, mixing: Any) -> np.ndarray:
        """Validate μ, σ and π, and return concatenate([p₀, θ₀]) with θ₀ = [0, …, 0, 1]."""
        mu = validate_finite("means", means, max_ndim=1)
        sigma = validate_positive("stddevs", stddevs, max_ndim=1)
        pi = validate_non_negative("mixing", mixing, max_ndim=1)
        if sigma.ndim == 0:
            sigma = np.full(self.components, sigma)
        for name, values in (("means", mu), ("stddevs", sigma), ("mixing", pi)):
            if values.shape != (self.components,):
                raise ValueError(
                    f"`{name}` must have one entry for each of the {self.components} components. "
                    f"Received: {name}={values.tolist()}"
                )
        if sigma.min() < self.min_stddev * (1 - 1e-5):
            raise ValueError(
                f"`stddevs` must be at least min_stddev={self.min_stddev}. "
                f"Received: stddevs={sigma.tolist()}"
            )
        if abs(pi.sum() - 1) > 1e-3:
            raise ValueError(f"`mixing` must sum to 1. Received: mixing={pi.tolist()}")
        if self.zero_mixing is not None and mu[0] != 0:
            raise ValueError(
                f"With `zero_mixing`, the first of the `means` must be 0. Received: {mu.tolist()}"
            )
        parameters = mixture_parameters.encode_mixture(mu, sigma, pi, self.min_stddev)
        return np.concatenate([parameters, np.zeros_like(parameters), [1.0]])
