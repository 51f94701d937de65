"""The Laplace approximation around a trained model."""

import itertools
import math
import os
from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_bayesreg._data import adapters, arrays, dataframes
from keras_bayesreg._model import traversal
from keras_bayesreg._model.stateless import StatelessModel
from keras_bayesreg._types import Nest
from keras_bayesreg._utils.tensor_ops import map_non_none
from keras_bayesreg._utils.validation import validate_count, validate_non_negative
from keras_bayesreg.posterior import calibration, conformal, estimation, serialization, serving
from keras_bayesreg.posterior.laplace import Laplace, make_laplace
from keras_bayesreg.posterior.outputs import validate_finite_outputs
from keras_bayesreg.posterior.predictive import LatentDistribution, Prediction


class Posterior:
    """A Gaussian over a trained model's weights, for the evidence and for calibrated error bars.

        q(w) = N(w | w_MAP, A⁻¹),      A = diag(α) + β H,      H the Gauss-Newton curvature

    The likelihood is the compiled loss, and α comes from the model's `GaussianPrior`s or Keras's
    `L2`. The evidence estimates α for each weight tensor that has neither, and each output's β
    unless the loss states it. The posterior follows later changes to those priors, or by one
    factor to all noise precisions, and keeps the weights that it was made at.

    Args:
        model: A trained model. Each output is compiled with a `kbr.losses.Likelihood`, mean squared
            error, binary or categorical cross-entropy, or the Poisson loss.
        x: The training inputs, or a batched data set.
        y: Their targets, or None for a data set.
        validation_data: Examples that training did not use, as for `fit`. Predictions are
            calibrated on them, and intervals and sets are split conformal. Without them the
            calibration cross-validates, which for a regressor can take as long as its training.
        curvature: `"full"`; `"kron"`, which factors dense and convolutional layers and keeps the
            diagonal of the rest; `"diagonal"`; or `"auto"`, which is full for up to 1,500 weights,
            and Kronecker beyond that or for a last layer that runs at each pixel or step.
        weights: `"all"` that are trainable, `"last_layer"`, or `"auto"`, which is all for up to a
            million weights and 100 outputs of a fixed shape.
        sample_weight: As in the `fit` that trained the model, with any class weights multiplied in.
            For Gaussian noise it is a relative precision: 1/s² for a known error s.
        batch_size: The maximum number of examples to process at once.
        verbose: Whether a pass over the data that takes more than a few seconds shows its progress.

    Attributes:
        curvature: The curvature in use.
        weights: `"all"` or `"last_layer"`.

    Example:
        >>> prior = kbr.regularizers.GaussianPrior(1.0, num_examples=3)
        >>> line = keras.layers.Dense(1, use_bias=False, kernel_regularizer=prior)
        >>> net = keras.Sequential([keras.Input((1,)), line])
        >>> net.compile("adam", kbr.losses.GaussianLikelihood(1.0))
        >>> posterior = kbr.Posterior(net, np.ones((3, 1)), np.zeros(3))
        >>> posterior.predict([[2.0]]).variance.round(4).tolist()  # 1/β + x² / (α + 3β)
        [[2.0]]

    Source: PRML 5.7; MacKay, 1992; Immer, Korzepa and Bauer, 2021.
    """

    _state: serialization.PosteriorState
    _network: StatelessModel

    def __init__(
        self,
        model: keras.Model,
        x: Any,
        y: Any = None,
        *,
        validation_data: Any = None,
        curvature: str = "auto",
        weights: str = "auto",
        sample_weight: Any = None,
        batch_size: int = 2048,
        verbose: int = 1,
    ) -> None:
        options: dict = {"batch_size": batch_size, "verbose": verbose, "allow_nan_inputs": True}
        batches = adapters.BatchReader(x, y, sample_weight=sample_weight, **options)
        column_names = dataframes.get_column_names(x)
        laplace, weights = make_laplace(model, next(iter(batches))[0], curvature, weights)
        validation = _read_validation_data(validation_data, laplace, column_names, options)
        estimation.validate_priors(laplace, batches)
        laplace.reset_estimates(batches.num_examples)
        estimation.maximize_evidence(laplace, batches)
        calibrations, scores = calibration.calibrate_outputs(laplace, batches, validation)
        state = laplace, weights, column_names, calibrations, scores, laplace.precisions.flatten()
        self._set_state(serialization.PosteriorState(*state))

    @property
    def variance_scale(self) -> Nest:
        """The calibrated factor on the variance of the network's outputs, or logits, in `predict`.

        Assigning to it also resets a classifier's temperature to 1. So 1 gives the textbook
        prediction, and 0 the network's own probabilities.
        """
        return self._pack_values(c.variance_scale for c in self._state.calibrations)

    @variance_scale.setter
    def variance_scale(self, value: Nest) -> None:
        scales = self._network.match_outputs(value)
        calibrations = [
            c._replace(
                variance_scale=float(validate_non_negative("variance_scale", s)), temperature=1.0
            )
            for c, s in zip(self._state.calibrations, scales, strict=True)
        ]
        self._state = self._state._replace(calibrations=calibrations)

    @property
    def temperature(self) -> Nest:
        """The calibrated divisor of a classifier's logits in `predict`. A regressor's is 1."""
        return self._pack_values(c.temperature for c in self._state.calibrations)

    @property
    def log_evidence(self) -> float:
        """ln p(D), the probability of the targets with the weights integrated out (PRML 5.175)."""
        return self._get_laplace().compute_log_evidence()

    @property
    def effective_parameters(self) -> float:
        """γ, the number of weights that the data determines rather than the prior (PRML 5.179)."""
        return float(sum(map(np.sum, self._get_laplace().compute_gammas())))

    @property
    def noise_precision(self) -> Nest:
        """The calibrated β: a float, an array with an entry for each output, or None."""
        predictors = calibration.make_predictors(self._state.laplace, self._state.calibrations)
        betas = (p.noise_precision / p.calibration.noise_scale for p in predictors)
        return self._pack_values(
            None if p.family.precision is None else beta if np.ptp(beta) else beta[0].item()
            for p, beta in zip(predictors, betas, strict=True)
        )

    def predict(self, x: Any, batch_size: int = 2048, verbose: int = 1) -> Prediction:
        """Average the network over the posterior, linearized in the weights (PRML 5.172, 5.190).

        Args:
            x: Inputs, or a batched data set. A data frame's columns are matched by name.
            batch_size: The maximum number of examples to process at once.
            verbose: Whether long work shows its progress.
        """
        results = self._map_batches(
            self._make_predict_function(), x, batch_size, verbose, "float64"
        )
        return Prediction(**results)

    def predict_interval(
        self, x: Any, confidence_level: float = 0.95, batch_size: int = 2048, verbose: int = 1
    ) -> tuple[Nest, Nest]:
        """Return `(lower, upper)` bounds on a regressor's targets, each shaped like the mean.

        With `validation_data` they are split conformal: a new example like those lies inside with a
        probability of at least `confidence_level`. Otherwise they come from the predictive density.
        Among several outputs, a classifier's bounds are None.
        """
        self._validate_output_kind("predict_interval", is_classifier=False)
        predict_fn = self._make_predict_function(confidence_level, ("lower", "upper"))
        results = self._map_batches(predict_fn, x, batch_size, verbose, "float64")
        return results["lower"], results["upper"]

    def predict_set(
        self, x: Any, confidence_level: float = 0.95, batch_size: int = 2048, verbose: int = 1
    ) -> Nest:
        """Return a classifier's plausible labels, as booleans shaped like the probabilities.

        With `validation_data` they are split conformal: a true label is in the set with a
        probability of at least `confidence_level`. Otherwise they are the most probable labels up
        to that level. For a sigmoid, True means that the label cannot be ruled out. Among several
        outputs, a regressor's set is None.
        """
        self._validate_output_kind("predict_set", is_classifier=True)
        predict_fn = self._make_predict_function(confidence_level, ("prediction_set",))
        return self._map_batches(predict_fn, x, batch_size, verbose, "bool")["prediction_set"]

    def sample_functions(self, x: Any, n: int, seed: int | None = None) -> Nest:
        """Sample `n` whole functions, with the variance that `predict` states as `model_variance`.

        Each is joint over all of `x`, and the same seed gives the same functions at any `x`.

        Returns:
            The network's outputs under each sample, without noise, with shape (n, examples, ...).
        """
        n, seeds = validate_count("n", n), np.random.SeedSequence(seed)
        laplace, calibrations = self._get_laplace(), self._state.calibrations

        def sample_outputs(x: Nest) -> Nest:
            latents, deltas = laplace.sample_latent_changes(x, n, np.random.default_rng(seeds))
            return self._network.pack_outputs(
                o.family.compute_sample_mean(z / c.temperature, math.sqrt(c.variance_scale) * delta)
                for o, c, z, delta in zip(
                    laplace.likelihood, calibrations, latents, deltas, strict=True
                )
            )

        return self._map_batches(sample_outputs, x, 2048, 1, "float64", axis=1)

    def as_model(self, confidence_level: float | None = None) -> keras.Model:
        """Return a Keras model that gives `predict`'s `{"mean": ..., "variance": ...}`.

        With a `confidence_level` it also gives `lower` and `upper`, or `prediction_set`. It holds
        the posterior as it is now, and has nothing to train. `kbr.export` serves it.
        """
        names = "mean", "variance", "lower", "upper", "prediction_set"
        predict_fn = self._make_predict_function(confidence_level, names, for_export=True)
        return serving.make_serving_model(self._state.laplace.linearization, predict_fn)

    def check_portable(self) -> None:
        if weights := self._state.laplace.linearization.explicit_weights:
            raise ValueError(
                f"Weight '{weights[0].path}' is differentiated example by example, which this "
                'format cannot hold. Export a SavedModel, or use `weights="last_layer"`.'
            )

    def sample(self, seed: int | np.random.Generator | None = None) -> list[np.ndarray]:
        """Sample one set of weights, in the form that the model's `set_weights` takes.

        The network is not linear over such a distance, so its outputs at these weights vary far
        more than `predict` says. To sample functions, use `sample_functions`.
        """
        laplace = self._get_laplace()
        offsets = laplace.sample_offsets(np.random.default_rng(seed))
        network_ids = set(map(id, traversal.get_network_weights(self.model)))
        get_value = laplace.linearization.get_value
        means = [
            (w, get_value(w) if id(w) in network_ids else w.numpy()) for w in self.model.weights
        ]
        return [(mean + offsets.get(id(w), 0)).astype(mean.dtype) for w, mean in means]

    def save(self, path: str | os.PathLike) -> None:
        """Write the model, curvature and calibration to one file. It holds no training example."""
        serialization.save_state(path, self._state._replace(laplace=self._get_laplace()))

    @classmethod
    def load(cls, path: str | os.PathLike, **kwargs: Any) -> Posterior:
        """Read what `save` wrote. `kwargs` go to `load_model`, and the model is then `.model`."""
        posterior = cls.__new__(cls)
        posterior._set_state(serialization.load_state(path, **kwargs))
        return posterior

    def _set_state(self, state: serialization.PosteriorState) -> None:
        self._state, self._network = state, state.laplace.likelihood.network
        self.model, self.curvature = self._network.model, state.laplace.curvature
        self.weights = state.weights

    def _get_laplace(self) -> Laplace:
        if self._state.laplace.is_stale:
            raise ValueError(
                "The noise precisions of the outputs have changed by different factors since this "
                "posterior was made. Make it again."
            )
        return self._state.laplace

    def _validate_output_kind(self, method: str, is_classifier: bool) -> None:
        if all(o.family.is_classifier != is_classifier for o in self._state.laplace.likelihood):
            kind, other = ("classifier", "interval") if is_classifier else ("regressor", "set")
            raise ValueError(
                f"`{method}` needs a {kind}'s output, and model '{self.model.name}' has none. "
                f"Use `predict_{other}`."
            )

    def _make_predict_function(
        self,
        confidence_level: float | None = None,
        names: tuple[str, ...] = ("mean", "variance", "model_variance"),
        for_export: bool = False,
    ) -> Callable[[Nest], dict[str, Nest]]:
        """Return a function from input tensors to those of the results in `names` that exist."""
        laplace, state = self._get_laplace(), self._state
        predictors = calibration.make_predictors(laplace, state.calibrations)
        region_fns: list = [lambda z, variance: {}] * len(predictors)
        if confidence_level is not None or "mean" not in names:
            if state.scores and not np.allclose(
                laplace.precisions.flatten(), state.scored_precisions, atol=0
            ):
                raise ValueError(
                    "A prior or noise precision has changed since this posterior was calibrated on "
                    "`validation_data`. Make it again."
                )
            pairs = itertools.zip_longest(predictors, state.scores or ())
            region_fns = [conformal.make_region_function(*p, confidence_level) for p in pairs]
        distribution = LatentDistribution(laplace, embed_weights=for_export)

        def predict_batch(x: Nest) -> dict[str, Nest]:
            results = []
            for predictor, region_fn, latent in zip(
                predictors, region_fns, distribution(x), strict=True
            ):
                if not for_export:
                    validate_finite_outputs([latent[0]], x)
                results.append(region_fn(*latent))
                if "mean" in names:
                    mean, model_variance, noise = predictor.compute_moments(*latent)
                    variance = model_variance + noise
                    results[-1] |= {
                        "mean": mean,
                        "variance": variance,
                        "model_variance": model_variance,
                    }
            present = (name for name in names if any(name in result for result in results))
            packed = {n: self._network.pack_outputs(r.get(n) for r in results) for n in present}
            return serving.drop_none(packed) if for_export else packed

        return predict_batch

    def _pack_values(self, values: Iterable[Any]) -> Nest:
        values = list(values)
        return self._network.pack_outputs(values) if values[1:] else values[0]

    def _map_batches(
        self, fn: Callable, x: Any, batch_size: int, verbose: int, dtype: str, axis: int = 0
    ) -> Nest:
        """Apply `fn` to the tensors of each batch, and concatenate its results along `axis`."""
        x = dataframes.reorder_columns(x, self._state.column_names)
        batches = adapters.BatchReader(
            x, None, batch_size, require_targets=False, verbose=verbose, allow_nan_inputs=True
        )
        parts = [
            map_non_none(ops.convert_to_numpy, fn(arrays.convert_to_tensors(batch[0])))
            for batch in self._state.laplace.split_batches(batches)
        ]
        return keras.tree.map_structure(
            lambda *a: None if a[0] is None else np.concatenate(a, axis, dtype=dtype), *parts
        )


def _read_validation_data(
    data: Any, laplace: Laplace, column_names: dataframes.ColumnNames, options: dict
) -> adapters.BatchReader | None:
    """Return a reader of `validation_data`, after checking its first example against the model."""
    if data is None:
        return None
    if not adapters.is_dataset(data) and not (
        isinstance(data, tuple | list) and len(data) in (2, 3)
    ):
        raise ValueError(
            "`validation_data` must be `(x, y)`, `(x, y, sample_weight)` or a batched data set. "
            f"Received: {type(data).__name__}"
        )
    x, y, weights = (data, None, None) if adapters.is_dataset(data) else (*data, None)[:3]
    try:
        x = dataframes.reorder_columns(x, column_names)
        batches = adapters.BatchReader(x, y, sample_weight=weights, **options)
        batch = next(laplace.split_batches(batches))
        latents = laplace.linearization.compute_latents(arrays.convert_to_tensors(batch[0]))
        laplace.likelihood.attach_targets(latents, batch)
    except ValueError as error:
        raise ValueError(f"`validation_data` must be like the training data. {error}") from error
    return batches
