"""The base class of all transforms."""

import inspect
import math
import types
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_bayesreg._backend import backend
from keras_bayesreg._data import tf_data
from keras_bayesreg._model.check_cache import run_cached_check
from keras_bayesreg._model.keras_internals import is_nested_call
from keras_bayesreg._types import Config, Nest, Shape, Tensor
from keras_bayesreg._utils import validation
from keras_bayesreg._utils.layout import Grid, Layout
from keras_bayesreg._utils.random import ReplicaSeedGenerator, SeedStateMixin
from keras_bayesreg._utils.tensor_ops import (
    cast_like,
    convert_to_float,
    get_dtype,
    upcast_to_float32,
)
from keras_bayesreg.layers import derivatives, pipelines, resampling


class Transform(SeedStateMixin):
    """A family of maps s(x, ξ) with s(x, 0) = x, and a zero-mean distribution p(ξ).

    The same object augments data and supplies the tangents τ = ∂s/∂ξ at ξ = 0. A subclass needs
    only `transform` and its `stddevs`.

    A direct call augments unless `training=False`, so `dataset.map(transform)` does. Inside a
    model, it augments only during training.

    For targets that are maps or points, a subclass also defines `transform_map` or
    `transform_points`, or sets `moves_positions = False` if the targets do not change.

    In a data pipeline it also accepts Keras's dict of `"images"`, with optional
    `"segmentation_masks"` and `"keypoints"`, and transforms them together.

    Args:
        stddevs: The K standard deviations of p(ξ). A subclass may instead set the attribute, at
            the latest in `build`.
        distribution: The family of p(ξ), `"normal"` or `"uniform"`. Both have those `stddevs`.
        seed: Seeds the samples of ξ.

    Example:
        >>> class Gain(kbr.layers.Transform):
        ...     def transform(self, x, xi):
        ...         return x * keras.ops.exp(xi)
        >>> tangents = Gain(stddevs=[0.1]).tangents([[1.0, 2.0]])
        >>> keras.ops.convert_to_numpy(tangents).tolist()
        [[[1.0, 2.0]]]

    Source: PRML 5.125.
    """

    max_stddev = math.inf  # A larger value can only be in the wrong units.
    moves_positions: bool | None = None  # Whether maps and points change too. None if undeclared.
    is_differentiable = True  # Whether s(x, ξ) is continuous in ξ, and so has a tangent.
    is_resolution_independent = False  # Whether ξ keeps its meaning when x is downsampled.
    max_parameter_groups = 16  # How many standard deviations `tune_transform` varies separately.
    evidence: Any = None  # The `EvidenceCurves` of `tune_transform`.
    _stddevs: Any = None
    _loaded_stddevs: Any = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Transform:
        # Keras records constructor arguments only if no base class defines `get_config`.
        transform = super().__new__(cls, *args, **kwargs)
        names = list(inspect.signature(cls.__init__).parameters)[1:]
        arguments = types.SimpleNamespace(dict(zip(names, args, strict=False)), **kwargs)
        object.__setattr__(transform, "_arguments", arguments)
        return transform

    def __init__(
        self,
        stddevs: Any = None,
        *,
        distribution: str = "normal",
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        validation.validate_choice("distribution", distribution, ("normal", "uniform"))
        self.distribution, self.seed = distribution, seed
        self.seed_generator = ReplicaSeedGenerator(seed)
        self.supports_masking = True
        if stddevs is not None:
            self.stddevs = stddevs

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if {"transform_map", "transform_points"} & set(cls.__dict__):
            cls.moves_positions = True

    @property
    def stddevs(self) -> Any:
        """The K standard deviations. An assigned value is saved, and used by the next `fit`."""
        return self._stddevs

    @stddevs.setter
    def stddevs(self, value: Any) -> None:
        if self._loaded_stddevs is not None and not self.built:  # `build` must not reset them.
            value, self._loaded_stddevs = self._loaded_stddevs, None
        if value is not None:
            value = np.atleast_1d(validation.validate_non_negative("stddevs", value, max_ndim=1))
        self._stddevs = value

    def transform(self, x: Tensor, xi: Tensor) -> Tensor:
        """Return s(x, ξ), shaped like `x`, for `xi` of shape (batch, K) in natural units."""
        raise NotImplementedError(f"{type(self).__name__} must define `transform(x, xi)`.")

    def transform_map(self, y: Tensor, xi: Tensor) -> Tensor:
        """Return the transformed map `y`, (batch, *spatial, channels), interpolated linearly.

        Its resolution may differ from the input's. Class masks and weights use this method too.
        """
        raise ValueError(f"{type(self).__name__} must define `transform_map` for map targets.")

    def transform_points(self, points: Tensor, xi: Tensor, x: Tensor) -> Tensor:
        """Return the positions in s(x, ξ) of `points` in `x`, with shape (batch, P, rank)."""
        raise ValueError(f"{type(self).__name__} must define `transform_points` for point targets.")

    def tangent(self, x: Tensor, direction: Tensor) -> Tensor:
        """Return Σ_j direction_j τ_j, shaped like `x`, for `direction` of shape (batch, K)."""
        x = self._convert_inputs(x)
        direction = self._convert_parameters(x, direction, "direction")
        return derivatives.compute_tangent(self.apply_to, x, direction, self._has_kink(x))

    def tangents(self, x: Tensor) -> Tensor:
        """Return all K tangents per unit of ξ, with shape (batch, K, ...)."""
        x = self._convert_inputs(x)
        unit_vectors = derivatives.make_unit_vectors(self.scales(x), x)
        return ops.stack([self.tangent(x, unit_vector) for unit_vector in unit_vectors], axis=1)

    def drift(self, x: Tensor) -> Tensor:
        """Return Σ_j σ_j² τ′_j with τ′ = ∂²s/∂ξ² at 0: twice the mean change of x under p(ξ)."""
        x = self._convert_inputs(x)
        if self._has_kink(x):
            raise ValueError(
                f"`{type(self).__name__}.transform` has a kink at xi = 0, and so no second "
                "derivative. Override `drift`, or use the tangent penalty."
            )
        return derivatives.compute_drift(self.apply_to, x, self.scales(x))

    def sample(self, x: Tensor) -> Tensor:
        """Sample one ξ from p(ξ) for each example of `x`, with shape (batch, K)."""
        scales = self.scales(x)
        shape = (ops.shape(x)[0], ops.shape(scales)[0])
        options = {"seed": self.seed_generator, "dtype": get_dtype(scales)}
        if self.distribution == "uniform":
            return scales * keras.random.uniform(shape, -(3**0.5), 3**0.5, **options)
        return scales * keras.random.normal(shape, **options)

    def apply_to(self, x: Tensor, xi: Tensor) -> Tensor:
        """Call `transform` on validated tensors of at least float32, and return `x`'s dtype."""
        x = self._convert_inputs(x)
        xi = self._convert_parameters(x, xi, "xi")
        return cast_like(self.transform(upcast_to_float32(x), xi), x)

    def scales(self, x: Tensor) -> Tensor:
        """Return `stddevs` as a tensor of shape (K,), for input like `x`."""
        x = self._convert_inputs(x)
        if self.stddevs is None:
            raise ValueError(
                f"{type(self).__name__} has no `stddevs`. Pass them to `Transform.__init__`, one "
                "for each entry of xi."
            )
        return cast_like(np.atleast_1d(self.stddevs).astype("float64"), upcast_to_float32(x))

    def leaves(self) -> list[Transform]:
        """Return the transforms that this one consists of, in order."""
        return [self]

    def get_grid(self, x: Tensor) -> Grid:
        """Return the spatial shape and the channel layout that this transform reads in `x`."""
        shape = tuple(x.shape)
        return Grid(shape[1:-1] or shape[1:] or (1,), Layout.CHANNELS_LAST)

    def transform_target(self, kind: str, y: Tensor, xi: Tensor, x: Tensor) -> Tensor:
        """Return the target of s(x, ξ), given the float target `y` of `x`.

        Args:
            kind: `"values"` for a map that is interpolated; `"labels"` for one that is not;
                `"weights"`, which are also zero outside the input; or `"points"`.
            y: A channels-last map at any resolution, or points (batch, P, rank) in pixels.
            xi: ξ, with shape (batch, K).
            x: The input.
        """
        if self.moves_positions is None:
            raise ValueError(
                f"{type(self).__name__} does not declare how map or point targets change. Define "
                "`transform_map` or `transform_points`, or set `moves_positions = False` if they "
                'do not. If the output is neither, pass `targets="fixed"`.'
            )
        if not self.moves_positions:
            return y
        if kind == "points":
            return self.transform_points(y, xi, x)
        if kind == "labels":
            return resampling.resample_labels(y, lambda values: self.transform_map(values, xi))
        return self.transform_map(y, xi)

    def compute_target_tangent(self, kind: str, y: Tensor, direction: Tensor, x: Tensor) -> Tensor:
        """Return the derivative of `transform_target` at ξ = 0 along `direction`."""
        return derivatives.compute_tangent(
            lambda y, xi: self.transform_target(kind, y, xi, x), y, direction, has_kink=True
        )

    def build(self, input_shape: Shape) -> None:
        """Create nothing. A subclass whose K depends on the input sets `stddevs` here."""

    @backend.disable_autograph
    def __call__(self, x: Nest, *args: Any, **kwargs: Any) -> Nest:
        if args:
            raise ValueError(
                f"{type(self).__name__} takes 1 positional argument. Received: {len(args) + 1}. "
                "For a dataset of pairs, use `dataset.map(lambda x, y: (transform(x), y))`."
            )
        if tf_data.is_foreign_tensor(x):
            return pipelines.call_in_tf_data(self, x, **kwargs)
        if isinstance(x, dict):
            return pipelines.call_on_dict(self, x, **kwargs)
        return super().__call__(x, **kwargs)

    def call(self, x: Tensor, training: bool | None = None) -> Tensor:
        if training is None:  # A default of True would make `model(x)` and exported models random.
            training = backend.is_tracing_dataset() or not is_nested_call(self)
        return self.apply_to(x, self.sample(x)) if training else self._convert_inputs(x)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def __repr__(self) -> str:
        stddevs = np.atleast_1d(self.stddevs if self.stddevs is not None else [])
        stddevs = stddevs if len(stddevs) <= 4 else np.unique(stddevs)[:4]
        return f"{type(self).__name__}({', '.join(f'{value:.3g}' for value in stddevs)})"

    def get_config(self) -> Config:
        config = {"distribution": self.distribution, "seed": self.seed, **super().get_config()}
        arguments = {k: v for k, v in self._arguments.__dict__.items() if k not in config}
        if self._overrides_method("get_config"):  # The override stores its own arguments.
            arguments = {k: v for k, v in arguments.items() if k == "stddevs"}
        if "stddevs" in arguments and not self._overrides_method("__init__"):
            arguments["stddevs"] = self.stddevs
        elif self._stddevs is not None and not self._overrides_method("from_config"):
            arguments["present_stddevs"] = self.stddevs
        return {**keras.tree.map_structure(self._serialize_argument, arguments), **config}

    @classmethod
    def from_config(cls, config: Config) -> Any:
        transform = cls(**{k: v for k, v in config.items() if k != "present_stddevs"})
        if "present_stddevs" in config:
            is_set_in_build = transform.stddevs is None
            transform.stddevs = config["present_stddevs"]
            transform._loaded_stddevs = transform.stddevs if is_set_in_build else None
        return transform

    def _serialize_argument(self, value: Any) -> Any:
        value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
        if not isinstance(value, str | int | float | list | None):
            raise NotImplementedError(
                f"{type(self).__name__} needs a `get_config` to store its argument {value!r}."
            )
        return value

    def _overrides_method(self, method_name: str) -> bool:
        method = inspect.getattr_static(type(self), method_name)
        return method is not inspect.getattr_static(Transform, method_name)

    def _convert_inputs(self, x: Tensor) -> Tensor:
        """Convert `x` to a float tensor, and build the layer on first use, as a call does."""
        x = convert_to_float(x, self.compute_dtype)
        if not self.built:
            self.build(tuple(x.shape))
        return x

    def _convert_parameters(self, x: Tensor, xi: Tensor, name: str) -> Tensor:
        """Convert the argument `name` to a tensor, and validate that its shape is (batch, K)."""
        scales = self.scales(x)
        xi, expected_shape = cast_like(xi, scales), (x.shape[0], scales.shape[0])
        if not validation.are_shapes_compatible(tuple(xi.shape), expected_shape):
            raise ValueError(
                f"`{name}` must have shape (batch, K) = {expected_shape} for "
                f"{type(self).__name__}. Received: {name}.shape={tuple(xi.shape)}"
            )
        return xi

    def _has_kink(self, x: Tensor) -> bool:
        key = "kink", len(x.shape)
        return run_cached_check(self, key, lambda: derivatives.validate_and_detect_kink(self, x))
