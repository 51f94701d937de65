"""The callback that tunes prior and noise precisions by the evidence."""

from typing import Any

import keras
import numpy as np

from keras_bayesreg._data import adapters, arrays
from keras_bayesreg._model import keras_internals
from keras_bayesreg._model.input_specs import build_for_inputs
from keras_bayesreg._types import Config
from keras_bayesreg._utils.validation import validate_choice, validate_count
from keras_bayesreg.posterior import estimation, evidence
from keras_bayesreg.posterior.blocks import CURVATURES
from keras_bayesreg.posterior.jacobians import count_weights
from keras_bayesreg.posterior.laplace import Laplace, Precisions, make_laplace
from keras_bayesreg.posterior.layer_selection import MAX_AUTO_WEIGHTS

_MAX_FACTOR = 10  # The most that one update changes a precision by.
_SAMPLED_FRACTION = 0.125  # Of the examples, for the curvature of a large network.


class EvidenceTuning(keras.callbacks.Callback):
    """Set the strength of regularization from the training data, while `fit` runs.

    Every few epochs it re-estimates each `GaussianPrior`'s α, and each output's β in a
    `GaussianLikelihood`:

        α = γ / wᵀw,      β = (N − γ) / Σ (y − t)²,      γ the effective number of weights

    One prior object is one group of weights. With a precision for each input, γ is raised by 2,
    which switches off inputs that fit only by chance.

    The logs gain `log_evidence`, `noise_precision`, and `<prior's name>_precision`, which for a
    vector is its geometric mean. Train with an adaptive optimizer such as Adam, since the scale of
    the loss changes with β.

    Args:
        x: The training inputs, or a batched data set.
        y: Their targets, or None for a data set.
        every: The epochs between updates. By default 10, or a twentieth of those that have passed;
            a run of fewer than 30 epochs has about two.
        curvature: As for `Posterior`, over all trainable weights. By default Kronecker factors,
            and beyond a million weights a diagonal that is estimated from a sample.
        sample_weight: What `fit` is given, if anything. Its `class_weight` is taken from `fit`.
        batch_size: The maximum number of examples to process at once.

    Source: PRML 5.178 and 5.180; MacKay, 1992.
    """

    def __init__(
        self,
        x: Any,
        y: Any = None,
        *,
        every: int | None = None,
        curvature: str | None = None,
        sample_weight: Any = None,
        batch_size: int = 2048,
    ) -> None:
        super().__init__()
        self._reader_arguments = {
            "x": x,
            "y": y,
            "batch_size": batch_size,
            "allow_nan_inputs": True,
        }
        self._own_batches = adapters.BatchReader(
            **self._reader_arguments, sample_weight=sample_weight
        )
        self.every = None if every is None else validate_count("every", every)
        self.curvature = validate_choice("curvature", curvature, (None, *CURVATURES))

    def on_train_begin(self, logs: dict | None = None) -> None:
        fit_arguments = keras_internals.get_fit_arguments(self.model)
        self._batches = self._match_fit_data(fit_arguments)
        self._laplace = self._make_laplace()
        self._priors = [group.prior for group in self._laplace.groups if group.prior]
        if not self._priors:
            raise ValueError(
                "EvidenceTuning found no `GaussianPrior` on a trainable weight. Add one with "
                "`kbr.with_prior(model, kbr.regularizers.GaussianPrior(num_examples=len(x)))`."
            )
        self._losses = self._find_gaussian_losses()
        estimation.validate_priors(self._laplace, self._batches)
        for loss in self._losses:
            loss.estimated = True
        self._log_evidence: float | None = None
        self._num_epochs, self._fitted_after, self._has_updated = 0, -1, False
        self._noise_history: dict[int, list] = {}
        callbacks = getattr(fit_arguments.get("callbacks"), "callbacks", ())
        self._stoppers = [c for c in callbacks if getattr(c, "restore_best_weights", False)]

    def on_epoch_begin(self, epoch: int, logs: dict | None = None) -> None:
        # Updating here lets other callbacks see weights beside the precisions they trained under.
        if epoch == 0 and self._losses and not self.model.optimizer.iterations.numpy():
            self._synchronize_variables()
            batch = next(iter(self._batches))
            self._assign_precisions(estimation.compute_initial_precisions(self._laplace, batch))
        if self._is_update_due(epoch):
            self._update_precisions(epoch)
        self._noise_history[epoch] = [loss.precision for loss in self._losses]

    def on_epoch_end(self, epoch: int, logs: dict | None = None) -> None:
        self._num_epochs = epoch + 1
        if self._log_evidence is None:  # Some loggers take their columns from the first epoch.
            self._fit_laplace(self._num_epochs)
        if logs is None:
            return
        logs["log_evidence"] = self._log_evidence
        if self._losses:
            betas = np.hstack([loss.precision for loss in self._losses])
            logs["noise_precision"] = _compute_geometric_mean(betas)
        names = [prior.name for prior in self._priors]
        for index, prior in enumerate(self._priors):
            name = prior.name if names.count(prior.name) == 1 else f"{prior.name}_{index}"
            logs[f"{name}_precision"] = _compute_geometric_mean(prior.precision)

    def on_train_end(self, logs: dict | None = None) -> None:
        best_epochs = [c.best_epoch for c in self._stoppers if c.best_weights is not None]
        if best_epochs:  # The weights that `EarlyStopping` restores include each α, but not β.
            for loss, beta in zip(self._losses, self._noise_history[best_epochs[-1]], strict=True):
                loss.assign_estimate(beta)
        elif self._num_epochs and not self._has_updated:
            self._update_precisions(self._num_epochs)

    def _is_update_due(self, epoch: int) -> bool:
        """Return whether to update after this many epochs. Resuming a run makes no difference."""
        if self.every:
            return epoch > 0 and epoch % self.every == 0
        due_epoch = min_interval = min(10, (self.params["epochs"] + 2) // 3)
        while due_epoch < epoch:
            due_epoch += max(min_interval, due_epoch // 20)
        return due_epoch == epoch

    def _synchronize_variables(self) -> None:
        """Copy the model's present weights and noise precisions into the Laplace state."""
        _ = self.model  # On JAX, this brings the variables up to date.
        self._laplace.copy_weights()
        self._laplace.reset_estimates(self._batches.num_examples)

    def _fit_laplace(self, epoch: int) -> None:
        self._synchronize_variables()
        is_sampled = self._laplace.curvature == "sampled"
        self._laplace.fit(self._batches, _SAMPLED_FRACTION if is_sampled else 1.0)
        self._log_evidence, self._fitted_after = self._laplace.compute_log_evidence(), epoch

    def _update_precisions(self, epoch: int) -> None:
        laplace, batches = self._laplace, self._batches
        if self._fitted_after != epoch:
            self._fit_laplace(epoch)
        gamma_fractions = estimation.compute_gamma_fractions(laplace, batches)
        precisions = estimation.update_precisions(laplace, gamma_fractions, _MAX_FACTOR)
        if self._losses or any(output.family.is_classifier for output in laplace.likelihood):
            ratio = estimation.compute_gradient_ratio(laplace, batches)
            precisions = evidence.hold_prior_while_growing(precisions, laplace.precisions, ratio)
        self._assign_precisions(precisions)
        self._has_updated = True

    def _assign_precisions(self, precisions: Precisions) -> None:
        for group, alpha in zip(self._laplace.groups, precisions.prior, strict=True):
            if group.prior:
                group.prior.precision = alpha
        for output, beta in zip(self._laplace.likelihood, precisions.noise, strict=True):
            if output.has_noise_precision:
                output.spec.loss.assign_estimate(beta)

    def _make_laplace(self) -> Laplace:
        x = arrays.slice_examples(self._batches.peek_chunk()[0], slice(1))
        build_for_inputs(self.model, arrays.convert_to_tensors(x))
        laplace, _ = make_laplace(self.model, x, self.curvature or "kron", "all")
        is_large = count_weights(laplace.linearization.weights) > MAX_AUTO_WEIGHTS
        return (
            Laplace(laplace.linearization, "sampled")
            if is_large and not self.curvature
            else laplace
        )

    def _find_gaussian_losses(self) -> list[Any]:
        outputs = [output for output in self._laplace.likelihood if output.has_noise_precision]
        if any(output.compiled is not output.spec.loss for output in outputs):
            raise ValueError(
                "Mean squared error has no noise precision to tune. Compile the model with "
                "`kbr.losses.GaussianLikelihood()`."
            )
        if len({id(output.compiled) for output in outputs}) < len(outputs):
            raise ValueError(
                "Several outputs share one `GaussianLikelihood`, and each has its own noise. "
                "Compile the model with a list or dict that holds one for each."
            )
        return [output.compiled for output in outputs]

    def _match_fit_data(self, fit_arguments: Config) -> adapters.BatchReader:
        """Return the data, weighted as in `fit`. Raise if `fit` holds some of it out."""
        batches = self._own_batches
        if split := fit_arguments.get("validation_split"):
            num_trained = _count_trained_examples(self.model, fit_arguments)
            if batches.num_examples > num_trained:
                raise ValueError(
                    f"With validation_split={split}, `fit` trains on {num_trained} examples, and "
                    f"EvidenceTuning has {batches.num_examples}. Pass `validation_data` instead, "
                    "and give this callback and the priors the training part alone."
                )
        if batches.peek_chunk()[2] is not None:
            return batches
        class_weight = fit_arguments.get("class_weight")
        if fit_arguments.get("sample_weight") is not None and not class_weight:
            raise ValueError("`fit` has a `sample_weight`. Give EvidenceTuning the same.")
        return adapters.BatchReader(**self._reader_arguments, class_weight=class_weight)


def _count_trained_examples(model: keras.Model, fit_arguments: Config) -> int:
    """Return how many examples a `fit` with `validation_split` trains on."""
    x, validation_data = fit_arguments["x"], fit_arguments.get("validation_data")
    num_examples = keras.tree.flatten(x)[0].shape[0]
    if type(model).fit is keras.Model.fit:  # It has replaced `x` with the training part.
        return num_examples
    num_trained = int(num_examples * (1 - fit_arguments["validation_split"]))
    held_out_shape = getattr(keras.tree.flatten(validation_data)[0], "shape", (0,))
    # `validation_data` from the caller takes precedence over the split.
    return num_trained if num_trained + held_out_shape[0] == num_examples else num_examples


def _compute_geometric_mean(values: Any) -> float:
    return float(np.exp(np.mean(np.log(values))))
