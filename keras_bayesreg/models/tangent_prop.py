"""Training a network to be invariant to a transform."""

import dataclasses
import inspect
import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_bayesreg._backend import backend
from keras_bayesreg._data import adapters
from keras_bayesreg._model.check_cache import compute_fingerprint
from keras_bayesreg._model.input_specs import build_for_inputs, build_from_network
from keras_bayesreg._model.stateless import StatelessModel
from keras_bayesreg._model.wrapper import ModelWrapper
from keras_bayesreg._types import Config, Nest, Tensor
from keras_bayesreg._utils import validation
from keras_bayesreg._utils.random import ReplicaSeedGenerator, SeedStateMixin
from keras_bayesreg._utils.tensor_ops import cast_like, flatten_non_none, map_non_none
from keras_bayesreg.losses.compile_config import CompiledLossConfig
from keras_bayesreg.models import data_checks, unlabeled_feed
from keras_bayesreg.models.consistency import compute_unlabeled_loss
from keras_bayesreg.models.labeled_batch import LabeledBatch
from keras_bayesreg.models.penalty_estimator import estimate_penalty, uses_subset
from keras_bayesreg.models.text import tokenize_data
from keras_bayesreg.penalties.output_jacobian import ON_CHOICES
from keras_bayesreg.penalties.targets import (
    STORED_AUTO_KIND,
    resolve_targets,
    validate_target_kinds,
)
from keras_bayesreg.penalties.transformed_inputs import TransformedInputs, validate_transforms

_MISSING_TARGETS_MESSAGE = f"{adapters.MISSING_TARGETS_MESSAGE} Pass other inputs as `unlabeled`."
_UNLABELED_LOGS = ("unlabeled_loss", "unlabeled_share")
_SETTINGS = (
    *("targets", "penalty", "on", "estimator", "fraction"),
    *("augment", "unlabeled_strength", "check_finite", "seed"),
)


@dataclasses.dataclass(frozen=True)
class PenaltyDefaults:
    """The defaults of `TangentPropModel`. Those of the tangent penalty were tuned on MNIST."""

    strength: float = 0.01
    augmented_strength: float = 0.0025
    taylor_strength: float = 1.0
    fraction: float = 0.25


_DEFAULTS = PenaltyDefaults()


@keras.saving.register_keras_serializable("keras_bayesreg")
class TangentPropModel(ModelWrapper, SeedStateMixin):
    """A network that `fit` trains to be invariant or equivariant to a transform.

        objective = loss + λ · mean_n Ω_n,      Ω = ½ Σ_j σ_j² ‖J τ_j − τ_y,j‖²,      J = ∂y/∂x

    It is compiled, fitted and saved like any model, and predicts as the network does. The logs show
    `loss` without the penalty, so that it compares with `val_loss`, and λΩ as `penalty`. `fit` also
    takes inputs without targets, as `unlabeled`. An attribute that is assigned later, such as
    `.augment`, takes effect at the next `fit`.

    Args:
        model: The network. It is trained in place, and stays available as `.model`.
        transform: A `kbr.layers.Transform`. For several inputs, a list like theirs with None for
            untransformed ones, or a dict with some of their keys. Inputs that share a geometric
            transform object share its parameters ξ. Without a transform there is no penalty, and
            `fit` needs `unlabeled`.
        targets: How the target transforms, along τ_y: `"fixed"`; `"map"`, for a value or class at
            each position; or `"points"`, for (x, y) in pixels. `"auto"` infers it from the output's
            shape, and raises if that is ambiguous, as for real values that could be points. For
            several outputs, a nest like theirs.
        strength: λ. The default is 1 for the Taylor penalty. For the tangent penalty it suits a
            classifier's logits. Ω is then averaged over an output's steps or pixels, and a
            regressor's is converted to the units of its loss. Assigning to `.strength` takes
            effect at the next step.
        penalty: `"tangent"`, or `"taylor"` for ½ Σ_j σ_j² (J τ_j)ᵀ H (J τ_j), where H is the
            Hessian of the loss. At strength 1, that approximates augmentation with p(ξ).
        on: What y is in the tangent penalty: `"outputs"`, `"logits"` (centered, for a softmax), or
            `"auto"`, which means logits for a classifier and outputs otherwise.
        estimator: `"sampled"` uses one random combination of the K tangents, so its cost does not
            grow with K. `"exact"` uses all K, on every example.
        fraction: The random fraction of each batch that the sampled estimator penalizes; by default
            a quarter.
        augment: Whether to train on s(x, ξ) for a random ξ, and take the tangents there. By
            default, only when `fit` receives `unlabeled`.
        unlabeled_strength: The weight of the loss on unlabeled examples.
        check_finite: Whether NaN or infinite data is an error. Disable it for a network that
            imputes missing values.
        seed: The seed of the sampled estimator, and of the batch order with `unlabeled`.

    Example:
        >>> net = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        >>> model = kbr.TangentPropModel(net, kbr.layers.Noise(0.1))
        >>> model.compile("sgd", "mse")
        >>> sorted(model.fit(np.eye(3), np.ones(3), verbose=0).history)
        ['loss', 'penalty']

    Source: PRML 5.127, 5.128 and 5.131.
    """

    train_function: Any

    def __init__(
        self,
        model: keras.Model,
        transform: Nest = None,
        *,
        targets: Nest = "auto",
        strength: float | None = None,
        penalty: str = "tangent",
        on: str = "auto",
        estimator: str = "sampled",
        fraction: float | None = None,
        augment: bool | None = None,
        unlabeled_strength: float = 1.0,
        check_finite: bool = True,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, **kwargs)
        if fraction is not None and estimator == "exact":
            raise ValueError(f'`fraction` needs estimator="sampled". Received: {fraction=}')
        if on != "auto" and penalty == "taylor":
            raise ValueError(f'`on` needs penalty="tangent". Received: {on=}')
        if fraction is None and estimator == "sampled":
            fraction = _DEFAULTS.fraction
        self.transform, self.targets, self.augment = transform, targets, augment
        self.penalty, self.on, self.estimator, self.fraction = penalty, on, estimator, fraction
        self.unlabeled_strength, self.check_finite = unlabeled_strength, check_finite
        self._validate_settings()
        self._seed = seed
        self.seed_generator = ReplicaSeedGenerator(seed)
        self._penalty_tracker = keras.metrics.Mean(name="penalty")
        self._unlabeled_trackers = [keras.metrics.Mean(name=name) for name in _UNLABELED_LOGS]
        self._non_finite_count = keras.metrics.Sum(name="missing_values")
        self._strength = self.add_weight(
            shape=(), initializer="zeros", trainable=False, autocast=False, name="strength"
        )
        self._normalizes_penalty = strength is None and penalty == "tangent"
        self.strength = self._get_default_strength(bool(augment)) if strength is None else strength
        self._has_default_strength = self._normalizes_penalty
        self._traced_fingerprint = 0
        build_from_network(self)

    @property
    def strength(self) -> float:
        """λ, the weight of the penalty."""
        return float(self._strength.numpy())

    @strength.setter
    def strength(self, value: float) -> None:
        self._strength.assign(float(validation.validate_non_negative("strength", value)))
        self._has_default_strength = False

    @property
    def seed(self) -> int | None:
        """The `seed` argument, which is read-only."""
        return self._seed

    def make_train_function(self, force: bool = False) -> Any:
        # A traced step holds the settings, and the results of the checks on the network.
        self._validate_settings()
        settings = compute_fingerprint(self.model, self.transform)
        settings += [repr(getattr(self, name)) for name in _SETTINGS]
        previous, self._traced_fingerprint = self._traced_fingerprint, hash(tuple(settings))
        previous_fn = self.train_function
        super().make_train_function(force or previous != self._traced_fingerprint)
        if self.train_function is not previous_fn:
            self.train_function = backend.guard_train_function(self, self.train_function)
        return self.train_function

    def fit(self, *args: Any, unlabeled: Any = None, **kwargs: Any) -> keras.callbacks.History:
        """Train as `keras.Model.fit` does, and on inputs without targets too.

        A classifier then trains on pseudo-labels, which are propagated from the labels over a
        nearest-neighbor graph of its own features. Any other output learns to agree with itself
        under the transform. An epoch has 500 steps, or one pass over the labeled examples if that
        is longer, unless `steps_per_epoch` is given.

        Args:
            *args: Go to `keras.Model.fit`.
            unlabeled: Inputs like `x`: arrays, a batched data set or an endless generator.
            **kwargs: Go to `keras.Model.fit`.

        Source: PRML 5.130; Iscen, Tolias, Avrithis and Chum, 2019.
        """
        arguments = inspect.signature(super().fit).bind(*args, **kwargs).arguments
        x, y = arguments.get("x"), arguments.get("y")
        if y is None and not adapters.is_dataset(x):
            raise ValueError(_MISSING_TARGETS_MESSAGE)
        if unlabeled is None and self.transform is None:
            raise ValueError("Without a `transform`, `fit` needs `unlabeled`. Received: None")
        self._validate_settings()
        if not self.compiled:
            raise ValueError("You must call `compile()` before `fit()`.")
        adapters.validate_fit_data(x, arguments.get("steps_per_epoch"))
        data_checks.validate_point_units(StatelessModel(self.model), self.targets, x, y)
        if self._has_default_strength:
            self._strength.assign(self._get_default_strength(self._should_augment(unlabeled)))

        arguments["x"] = tokenize_data(self.model, x)
        if isinstance(validation_data := arguments.get("validation_data"), tuple | list):
            x_val, *others = validation_data
            arguments["validation_data"] = tokenize_data(self.model, x_val), *others
        elif validation_data is not None:
            arguments["validation_data"] = tokenize_data(self.model, validation_data)
        callbacks = [data_checks.DataCheckCallback(self._non_finite_count)]
        if unlabeled is None:
            return self._run_fit(arguments, callbacks)
        arguments, relabeling = unlabeled_feed.prepare_fit(self, arguments, unlabeled)
        with arguments["x"].open_dataset() as batches:
            return self._run_fit({**arguments, "x": batches}, [*callbacks, relabeling])

    def call(self, inputs: Nest, training: bool = False) -> Nest:
        return super().call(unlabeled_feed.split_inputs(inputs)[0], training)

    def evaluate(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        return super().evaluate(tokenize_data(self.model, x), *args, **kwargs)

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        return super().predict(tokenize_data(self.model, x), *args, **kwargs)

    def train_step(self, *args: Any) -> Any:
        return backend.run_train_step(self, self._compute_objective, *args)

    def get_metrics_result(self) -> dict[str, Tensor]:
        # Only training computes the penalty, so `evaluate` returns what the network's own would.
        training_only = ("penalty", "missing_values", *_UNLABELED_LOGS)
        return {k: v for k, v in super().get_metrics_result().items() if k not in training_only}

    def export(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        """Export the plain network, as `kbr.export` does."""
        from keras_bayesreg import _export  # That package depends on this one.

        _export.export(self.model, filepath, *args, **kwargs)

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(store)
        defaults = np.array([_DEFAULTS.strength, _DEFAULTS.augmented_strength], "float32")
        self._has_default_strength &= self.strength in defaults  # Any other value was assigned.

    def get_config(self) -> Config:
        return {
            **super().get_config(),
            "config_version": 2,
            "strength": None if self._normalizes_penalty else self.strength,
            "transform": keras.saving.serialize_keras_object(self.transform),
            **{name: getattr(self, name) for name in _SETTINGS},
        }

    @classmethod
    def from_config(cls, config: Config) -> TangentPropModel:
        config = dict(config)
        if config.pop("config_version", 1) < 2:  # "auto" then read any vector as a fixed target.
            config["targets"] = keras.tree.map_structure(
                lambda kind: STORED_AUTO_KIND if kind == "auto" else kind,
                config.get("targets", "auto"),
            )
        # Stored configs may hold settings that have no effect.
        is_unused = {
            "fraction": config["estimator"] == "exact",
            "on": config["penalty"] == "taylor",
        }
        return super().from_config({k: v for k, v in config.items() if not is_unused.get(k)})

    def _validate_settings(self) -> None:
        if self.transform is not None:
            validate_transforms(self.transform)
        elif self.augment:
            raise ValueError("`augment=True` needs a `transform`. Received: transform=None")
        validate_target_kinds(self.targets)
        validation.validate_choice("penalty", self.penalty, ("tangent", "taylor"))
        validation.validate_choice("on", self.on, ON_CHOICES)
        validation.validate_choice("estimator", self.estimator, ("sampled", "exact"))
        validation.validate_choice("augment", self.augment, (None, False, True))
        validation.validate_choice("check_finite", self.check_finite, (False, True))
        validation.validate_non_negative("unlabeled_strength", self.unlabeled_strength)
        if (
            self.fraction is not None
            and validation.validate_positive("fraction", self.fraction) > 1
        ):
            raise ValueError(f"`fraction` must be at most 1. Received: fraction={self.fraction!r}")
        leaves = [leaf for t in flatten_non_none(self.transform) for leaf in t.leaves()]
        if leaves and not (self.augment or any(leaf.is_differentiable for leaf in leaves)):
            raise ValueError(
                f"`transform` has no tangent, so it needs `augment=True`. Received: "
                f"transform={self.transform!r}, augment={self.augment}"
            )

    def _get_default_strength(self, augment: bool) -> float:
        if self.penalty == "taylor":
            return _DEFAULTS.taylor_strength
        return _DEFAULTS.augmented_strength if augment else _DEFAULTS.strength

    def _should_augment(self, unlabeled: Any) -> bool:
        return unlabeled is not None if self.augment is None else self.augment

    def _run_fit(self, arguments: Config, own_callbacks: list) -> keras.callbacks.History:
        """Call `keras.Model.fit`, with `own_callbacks` before those in `arguments`."""
        callbacks = arguments.get("callbacks")
        if not isinstance(callbacks, keras.callbacks.CallbackList):
            callbacks = [*own_callbacks, *keras.tree.flatten(callbacks or [])]
            return super().fit(**{**arguments, "callbacks": callbacks})
        for callback in own_callbacks:
            callback.set_model(self)
        callbacks.callbacks[:0] = own_callbacks
        try:
            return super().fit(**arguments)
        finally:
            del callbacks.callbacks[: len(own_callbacks)]

    def _compute_objective(self, data: Nest) -> tuple[Tensor, dict[str, Tensor]]:
        """Return Ẽ = E + λΩ for a batch, with any unlabeled loss, and the logs (PRML 5.127)."""
        x, t, weights = keras.utils.unpack_x_y_sample_weight(data)
        x = map_non_none(lambda tensor: ops.convert_to_tensor(tensor, sparse=False), x)
        x, unlabeled = unlabeled_feed.split_inputs(x)
        build_for_inputs(self, x)
        loss_config = CompiledLossConfig.from_model(self, "`fit` minimizes it")
        x, t, weights, num_non_finite = self._prepare_batch(x, t, weights, loss_config)
        inputs = (
            None if self.transform is None else TransformedInputs(x, self.transform, self.model)
        )
        xis = inputs.sample_parameters() if inputs and self._should_augment(unlabeled) else []
        if inputs and xis:
            inputs = inputs.with_batch(x := inputs.apply_transforms(xis))

        network = StatelessModel(self.model, training=True)
        heads = loss_config.make_heads(network, network.record_pass(x))
        batch = LabeledBatch(network, heads, t, weights)
        if inputs and xis:
            targets = resolve_targets(network, heads, inputs, self.targets, self.on)
            batch = batch.transform_targets(targets, xis)
        loss = self.compute_loss(x, *batch.get_loss_arguments(), training=True)
        loss_tracker = next(metric for metric in self.metrics if metric.name == "loss")
        nan_if_invalid = cast_like(ops.where(num_non_finite > 0, math.nan, 0.0), loss)
        _track_term(loss_tracker, loss + nan_if_invalid, x)
        self._non_finite_count.update_state(num_non_finite)
        y_pred = network.pack_outputs(head.y for head in heads)
        logs = self.compute_metrics(x, batch.targets, y_pred, batch.sample_weight)

        if inputs:
            omega = estimate_penalty(self, loss_config, batch, inputs, self._normalizes_penalty)
            penalty = cast_like(self._strength, loss) * cast_like(omega, loss)
            logs["penalty"] = _track_term(self._penalty_tracker, penalty, x)
            loss += penalty
        if unlabeled is not None:
            term, share = compute_unlabeled_loss(
                batch, loss_config, unlabeled, inputs, self.targets, self.on
            )
            term *= self.unlabeled_strength
            term, share = (value / backend.get_num_replicas() for value in (term, share))
            for tracker, value in zip(self._unlabeled_trackers, (term, share), strict=True):
                logs[tracker.name] = _track_term(tracker, value, x)
            loss += cast_like(term, loss)
        return loss * cast_like(num_non_finite == 0, loss), logs

    def _prepare_batch(
        self, x: Nest, t: Nest, weights: Nest, loss_config: CompiledLossConfig
    ) -> tuple[Nest, Nest, Nest, Tensor]:
        """Zero and count the non-finite values, and roll the batch by a random offset."""
        if t is None:
            raise ValueError(_MISSING_TARGETS_MESSAGE)
        count = ops.zeros(())
        if self.check_finite:
            checked = t if loss_config.has_only_builtin_losses() else None
            (x, checked, weights), count = data_checks.replace_non_finite((x, checked, weights))
            t = t if checked is None else checked
        if self.transform is not None and uses_subset(
            self
        ):  # The penalized prefix is then an unbiased sample.
            offset = keras.random.randint((), 0, 2**30, seed=self.seed_generator)
            offset *= cast_like(self._strength.value > 0, offset)  # At λ = 0, Keras's own step.
            size = _get_batch_size(x)
            order = (ops.arange(size, dtype="int32") + offset) % size
            x, t, weights = map_non_none(lambda a: ops.take(a, order, 0), (x, t, weights))
        return x, t, weights, count


def _track_term(tracker: keras.metrics.Mean, term: Tensor, x: Nest) -> Tensor:
    """Add a replica's `term` of the objective for the batch `x`, and return the running mean."""
    tracker.update_state(ops.stop_gradient(term) * backend.get_num_replicas(), _get_batch_size(x))
    return tracker.result()


def _get_batch_size(x: Nest) -> Tensor:
    return ops.shape(flatten_non_none(x)[0])[0]
