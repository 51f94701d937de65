"""What a model output means, as its loss and final activation declare it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import keras

from keras_bayesreg._model.stateless import ModelOutput
from keras_bayesreg._types import Config, Shape, Tensor
from keras_bayesreg._utils.layout import Layout
from keras_bayesreg.losses.discrete import Binary, Categorical, Poisson, is_one_hot
from keras_bayesreg.losses.gaussian import GaussianLikelihood
from keras_bayesreg.losses.likelihood import Likelihood

_FAMILIES = (GaussianLikelihood, Binary, Categorical, Poisson)
_REGRESSION_LOSSES = {
    *(keras.losses.MeanAbsoluteError, keras.losses.mean_absolute_error),
    *(keras.losses.MeanAbsolutePercentageError, keras.losses.mean_absolute_percentage_error),
    *(keras.losses.MeanSquaredLogarithmicError, keras.losses.mean_squared_logarithmic_error),
    *(keras.losses.Huber, keras.losses.huber, keras.losses.LogCosh, keras.losses.log_cosh),
}


@dataclasses.dataclass(frozen=True)
class OutputSpec:
    """The static description of one output. Nothing here depends on the values in a batch.

    Attributes:
        shape: The output's batch shape.
        loss: Its Keras loss, as an object or function, or None.
        loss_weight: Its entry in `loss_weights`.
        activation: The sigmoid or softmax that ends it, if any.
        softmax_axis: The axis of that softmax.
    """

    shape: Shape
    loss: Any = None
    loss_weight: float = 1.0
    activation: Callable | None = None
    softmax_axis: int = -1

    @classmethod
    def from_output(cls, output: ModelOutput, loss: Any, loss_weight: Any = None) -> OutputSpec:
        """Resolve one output's `loss` and `loss_weight` arguments, as `compile` does."""
        shape = tuple(output.value.shape)
        if isinstance(loss, str) and loss.lower() in ("crossentropy", "ce"):
            loss = keras.losses.binary_crossentropy if shape[-1] == 1 else _compute_crossentropy
        elif loss is not None:
            loss = keras.losses.get(loss)
        loss_weight = 1.0 if loss_weight is None else loss_weight
        return cls(shape, loss, loss_weight, output.activation, output.axis)

    @functools.cached_property
    def likelihood(self) -> Likelihood | None:
        """The family whose negative log likelihood the loss is, or None."""
        if isinstance(self.loss, Likelihood):
            return self.loss
        if self.loss is _compute_crossentropy:
            return Categorical()
        return next((family() for family in _FAMILIES if self._has_loss(family.keras_losses)), None)

    @functools.cached_property
    def loss_options(self) -> Config:
        """The config of a built-in Keras loss. `from_logits` and others are not attributes."""
        is_builtin = self.likelihood not in (None, self.loss) and hasattr(self.loss, "get_config")
        return self.loss.get_config() if is_builtin else {}

    @functools.cached_property
    def label_family(self) -> Any:
        """The `Binary` or `Categorical` that the activation, or else the loss, implies; or None."""
        for family in _FAMILIES:
            if family.is_classifier and family.activation is self.activation:
                return family()
        return self.likelihood if self.likelihood and self.likelihood.is_classifier else None

    @property
    def is_categorical(self) -> bool:
        """Whether one axis scores mutually exclusive classes."""
        return isinstance(self.label_family, Categorical)

    @property
    def is_regression(self) -> bool:
        """Whether the loss is one for real values or counts, whatever the activation."""
        if self.likelihood:
            return not self.likelihood.is_classifier
        return self._has_loss(_REGRESSION_LOSSES)

    @property
    def is_classifier(self) -> bool:
        """Whether the targets are labels. If `is_regression` is false too, they are unknown."""
        return self.label_family is not None and not self.is_regression

    @property
    def channel_axis(self) -> int:
        """The axis of the classes or channels."""
        if self.is_categorical:
            return self.softmax_axis if self.activation else self.loss_options.get("axis", -1)
        return Layout.from_data_format().channel_axis if len(self.shape) > 3 else -1

    @property
    def likelihood_scale(self) -> float | None:
        """The factor on −ln p(t | z) in the compiled loss, or None if `shape` leaves it open.

        Keras averages over labels and positions, and multiplies by `loss_weights`.
        """
        if self.likelihood is None or self.likelihood is self.loss:
            return self.likelihood and self.loss_weight
        shape = list(self.shape)
        shape.append(shape.pop(self.channel_axis))
        sizes = self.likelihood.get_reduced_shape(tuple(shape))
        # Mean squared error is twice the Gaussian's term at β = 1.
        factor = self.loss_weight * (1 if self.likelihood.precision is None else 2)
        return None if None in sizes else factor / math.prod(sizes)

    def _has_loss(self, classes_and_functions: Iterable[Any]) -> bool:
        return not {self.loss, *type(self.loss).__mro__}.isdisjoint(classes_and_functions)


def _compute_crossentropy(targets: Tensor, y: Tensor) -> Tensor:
    """Choose the sparse or one-hot loss by shape, as `loss="crossentropy"` does."""
    if is_one_hot(targets, y):
        return keras.losses.categorical_crossentropy(targets, y)
    return keras.losses.sparse_categorical_crossentropy(targets, y)
