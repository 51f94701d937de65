"""Priors over weights, as Keras regularizers."""

import contextvars
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_bayesreg._model import keras_internals
from keras_bayesreg._types import Config, Tensor
from keras_bayesreg._utils.tensor_ops import append_axes, cast_like, to_numpy, upcast_to_float32
from keras_bayesreg._utils.validation import validate_count, validate_finite, validate_positive
from keras_bayesreg.regularizers.loss_scaling import find_loss_scale

_is_serializing = contextvars.ContextVar("is_serializing", default=False)


class Prior(keras.regularizers.Regularizer, keras.Layer):
    """A density p(w) over weights. As a regularizer it gives the gradient of −Σ ln p(w) / N.

    It adds zero to the value of the loss, so `val_loss` and early stopping measure only the fit to
    the validation data. `penalty` returns the value.

    A prior is also a layer, so the layer that receives it tracks, trains and saves its variables.
    Layers may share a prior, and freezing one of them does not freeze the prior.

    Args:
        num_examples: N, the number of training examples. Keras averages the loss over a batch, so
            dividing by N makes the optimum the posterior mode at any batch size.
        loss_scale: The factor on the mean negative log likelihood in a loss that does not declare
            it: a custom function, mean squared error, or a loop over an uncompiled model. The prior
            is multiplied by it too. A compiled likelihood determines the factor instead.
    """

    def __init__(
        self, *, num_examples: int | None = None, loss_scale: float = 1.0, **kwargs: Any
    ) -> None:
        num_examples = validate_count("num_examples", num_examples)
        keras.Layer.__init__(self, **{"dtype": keras.config.floatx(), **kwargs})
        self.num_examples = num_examples
        self.loss_scale = float(validate_positive("loss_scale", loss_scale))
        self.built = True

    def log_prob(self, w: Tensor) -> Tensor:
        """Return the normalized ln p(w) of each element of `w`."""
        raise NotImplementedError

    def sample(self, shape: tuple[int, ...], seed: Any = None) -> Tensor:
        """Draw weights of this shape. `seed` is an integer or a `keras.random.SeedGenerator`."""
        raise NotImplementedError

    def penalty(self, w: Tensor) -> Tensor:
        """Return −Σ ln p(w) / N."""
        return -ops.sum(self.log_prob(w)) / self.num_examples

    def __call__(self, w: Tensor) -> Tensor:
        return self._convert_to_loss(self.penalty(w))

    def _convert_to_loss(self, penalty: Tensor) -> Tensor:
        scale = keras_internals.call_once_per_step(find_loss_scale)
        scale = self.loss_scale if scale is None else scale
        return cast_like(scale, penalty) * (penalty - ops.stop_gradient(penalty))

    @property
    def trainable(self) -> bool:
        return keras.Layer.trainable.fget(self)

    @trainable.setter
    def trainable(self, value: bool) -> None:
        """Ignore the flag that a parent layer propagates: other layers may share the prior."""

    def settings(self) -> Config:
        """Return the constructor's arguments that a subclass adds."""
        raise NotImplementedError

    def get_config(self) -> Config:
        # Keras assigns a shared object ID only on the second serialization, which is too late for
        # the first layer's config. Serializing once here makes that the second.
        if not _is_serializing.get():
            token = _is_serializing.set(True)
            try:
                keras.saving.serialize_keras_object(self)
            finally:
                _is_serializing.reset(token)
        names = ("name", "dtype", "trainable", "num_examples", "loss_scale")
        return {**{name: getattr(self, name) for name in names}, **self.settings()}

    def _add_variable(self, name: str, value: np.ndarray) -> keras.Variable:
        """Store `value` in a non-trainable variable, so that changing it needs no retracing."""
        return self.add_weight(
            value.shape, lambda shape, dtype: value, trainable=False, autocast=False, name=name
        )


class FunctionRegularizer(keras.regularizers.Regularizer):
    """Adapts `fn` to the regularizer interface. It is not serializable."""

    def __init__(self, fn: Callable[[Tensor], Tensor]) -> None:
        self._fn = fn

    def __call__(self, w: Tensor) -> Tensor:
        return self._fn(w)


@keras.saving.register_keras_serializable("keras_bayesreg")
class GaussianPrior(Prior):
    """The Gaussian prior, which is equivalent to L2 regularization.

        p(w) = N(w | mean, 1/α)

    Args:
        precision: α. A vector has one entry for each input of the layer (a dense kernel's row or
            a convolution's input channel), for automatic relevance determination. It broadcasts
            along axis -2, which is the output axis of a transposed convolution.
            Assigning to `.precision` takes effect at the next step.
        num_examples: The number of training examples.
        mean: The mode: a scalar, or an array shaped like the weights.

    Example:
        >>> prior = kbr.regularizers.GaussianPrior(4.0, num_examples=100)
        >>> round(float(prior.penalty([1.0]) - prior.penalty([0.0])), 4)  # α w² / 2N
        0.02

    Source: PRML 5.124 and 5.162.
    """

    def __init__(
        self,
        precision: Any = 1.0,
        *,
        num_examples: int | None = None,
        mean: Any = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_examples=num_examples, **kwargs)
        self.mean = validate_finite("mean", mean, max_ndim=8)[()]
        precision = validate_positive("precision", precision, max_ndim=1)
        self._precision = self._add_variable("precision", precision)

    @property
    def precision(self) -> Any:
        """α, as a float, or as an array with one entry for each input."""
        return to_numpy(self._precision)[()]

    @precision.setter
    def precision(self, value: Any) -> None:
        shape = tuple(self._precision.shape)
        array = validate_positive("precision", value, max_ndim=1)
        if array.shape not in ((), shape):
            raise ValueError(f"`precision` must keep its shape {shape}. Received: {value!r}")
        self._precision.assign(array * np.ones(shape))

    def log_prob(self, w: Tensor) -> Tensor:
        w = upcast_to_float32(w)
        precision = self.spread(cast_like(self._precision.value, w), tuple(w.shape))
        deviation = w - self._get_mean(w)
        return (ops.log(precision / (2 * math.pi)) - precision * ops.square(deviation)) / 2

    def sample(self, shape: tuple[int, ...], seed: Any = None) -> Tensor:
        stddev = self.spread(ops.rsqrt(self._precision.value), tuple(shape))
        noise = keras.random.normal(shape, dtype=self.dtype, seed=seed)
        return self._get_mean(noise) + stddev * noise

    def _get_mean(self, w: Tensor) -> Tensor:
        if self.mean.shape not in ((), tuple(w.shape)):
            raise ValueError(
                f"`mean` must be shaped like the weights, {tuple(w.shape)}, not {self.mean.shape}. "
                "To center each kernel of a model, use `kbr.with_prior(..., centered=True)`."
            )
        return cast_like(self.mean, w)

    def spread(self, precision: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Reshape `precision` so that it broadcasts over weights of this shape."""
        if len(precision.shape) == 0:
            return precision
        if shape[-2:][:1] != tuple(precision.shape):
            raise ValueError(
                f"`precision` must have one entry for each input. It has {precision.shape[0]}, and "
                f"the weights have shape {shape}."
            )
        return append_axes(precision, min(len(shape), 2))

    def settings(self) -> Config:
        return {"precision": self.precision.tolist(), "mean": self.mean.tolist()}


@keras.saving.register_keras_serializable("keras_bayesreg")
class LaplacePrior(Prior):
    """The Laplace prior, which is equivalent to L1 regularization.

        p(w) = exp(−|w| / b) / 2b

    Args:
        scale: b. Assigning to `.scale` takes effect at the next step.
        num_examples: The number of training examples.

    Example:
        >>> prior = kbr.regularizers.LaplacePrior(0.5, num_examples=10)
        >>> round(float(prior.penalty([1.0, -2.0])), 4)  # Σ|w| / bN, as ln 2b is 0
        0.6
    """

    def __init__(
        self, scale: float = 1.0, *, num_examples: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(num_examples=num_examples, **kwargs)
        self._scale = self._add_variable("scale", validate_positive("scale", scale))

    @property
    def scale(self) -> float:
        """b."""
        return float(to_numpy(self._scale))

    @scale.setter
    def scale(self, value: float) -> None:
        self._scale.assign(validate_positive("scale", value))

    def log_prob(self, w: Tensor) -> Tensor:
        w = upcast_to_float32(w)
        scale = cast_like(self._scale.value, w)
        return -ops.abs(w) / scale - ops.log(2 * scale)

    def sample(self, shape: tuple[int, ...], seed: Any = None) -> Tensor:
        u = keras.random.uniform((2, *shape), dtype=self.dtype, seed=seed)
        return self._scale.value * (ops.log1p(-u[0]) - ops.log1p(-u[1]))

    def settings(self) -> Config:
        return {"scale": self.scale}


@keras.saving.register_keras_serializable("keras_bayesreg")
class CenteredPrior(Prior):
    """A prior shifted to the tensor `center`. `with_prior(..., centered=True)` creates it.

    Args:
        prior: The density of w − `center`. Several centered priors may share it.
        shape: The shape of the weights.

    Attributes:
        center: A variable, which is saved with the model.
    """

    def __init__(self, prior: Any, shape: tuple[int, ...], **kwargs: Any) -> None:
        prior = keras.saving.deserialize_keras_object(prior) if isinstance(prior, dict) else prior
        kwargs.setdefault("loss_scale", prior.loss_scale)
        super().__init__(**{**kwargs, "num_examples": prior.num_examples})
        self.prior = prior
        self.center = self.add_weight(
            shape, "zeros", trainable=False, autocast=False, name="center"
        )

    def log_prob(self, w: Tensor) -> Tensor:
        return self.prior.log_prob(self._subtract_center(w))

    def penalty(self, w: Tensor) -> Tensor:
        return self.prior.penalty(self._subtract_center(w))

    def sample(self, shape: tuple[int, ...], seed: Any = None) -> Tensor:
        return self.center.value + self.prior.sample(shape, seed)

    def settings(self) -> Config:
        prior = keras.saving.serialize_keras_object(self.prior)
        return {"prior": prior, "shape": tuple(self.center.shape)}

    def _subtract_center(self, w: Tensor) -> Tensor:
        return upcast_to_float32(w) - cast_like(self.center.value, upcast_to_float32(w))
