"""The only module that reads what Keras has no public accessor for.

`tests/_model/test_keras_internals.py` fails when a Keras release changes any of it.
"""

import inspect
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import keras

from keras_bayesreg._types import Config, Nest, Tensor

_FIT_PARAMETERS = inspect.signature(keras.Model.fit).parameters
# The methods that lead to a regularizer call, with their local name for each `TrainingStep` field.
_STEP_METHODS: dict[str, dict[str, str]] = {
    "losses": {},
    "train_step": {},
    "compute_loss": {"outputs": "y_pred", "targets": "y", "sample_weight": "sample_weight"},
    # JAX collects the regularization losses in the forward pass, before `compute_loss`.
    "stateless_call": {"outputs": "outputs"},
    "compute_loss_and_updates": {"targets": "y", "sample_weight": "sample_weight"},
}


class TrainingStep(NamedTuple):
    """A compiled model whose loss is being computed, and what is known of the current batch."""

    model: keras.Model
    outputs: Nest = None
    targets: Nest = None
    sample_weight: Nest = None


def get_attributes(instance: Any) -> Config:
    """Return the instance attributes of a layer, optimizer or metric, without its properties."""
    return dict(vars(instance))


def find_members(instance: Any, member_type: Any) -> Iterator[Any]:
    """Yield the objects of `member_type` that `instance` holds, directly or in containers."""

    def search_value(value: Any) -> Iterator[Any]:
        if isinstance(value, list | tuple | dict):
            for item in list(value.values() if isinstance(value, dict) else value):
                yield from search_value(item)
        elif isinstance(value, member_type):
            yield value

    return search_value(vars(instance))


def get_compile_arguments(model: keras.Model) -> Config:
    """Return the objects that `compile` received. `get_compile_config` would serialize them."""
    return dict(model._compile_config.config)


def get_metric_direction(model: keras.Model, name: str) -> str | None:
    """Return `"up"` or `"down"`, whichever improves the metric `name`, or None if unspecified."""
    metrics = (leaf for metric in model.metrics for leaf in getattr(metric, "metrics", [metric]))
    return next((getattr(m, "_direction", None) for m in metrics if m.name == name), None)


def get_mask(tensor: Tensor) -> Tensor | None:
    """Return the Keras mask of a tensor or `KerasTensor`, or None if it has none."""
    from keras.src.backend.common.masking import get_keras_mask

    return get_keras_mask(tensor)


def can_assign_variables() -> bool:
    """Return whether an assignment is safe here. Outside a scope, JAX would store a tracer."""
    from keras.src.backend.common.stateless_scope import in_stateless_scope

    return keras.config.backend() != "jax" or in_stateless_scope()


def is_nested_call(layer: keras.Layer) -> bool:
    """Return whether the forward pass of a layer other than `layer` is on the call stack."""
    frames = (f for f in _iterate_frames() if f.f_code.co_name.endswith(("call", "__call__")))
    callers = (frame.f_locals.get("self") for frame in frames)
    return any(isinstance(caller, keras.Layer) and caller is not layer for caller in callers)


def find_training_step() -> TrainingStep | None:
    """Return the innermost model with a compiled loss that is computing its losses, or None.

    Keras passes a regularizer nothing but the weight, so this reads the call stack.
    """
    model = None
    batch: Config = {}
    for frame in _iterate_frames():
        if (local_names := _STEP_METHODS.get(frame.f_code.co_name)) is None:
            continue
        owner = frame.f_locals.get("self")
        if model is None and isinstance(owner, keras.Model) and owner.loss is not None:
            model = owner
        if owner is model:
            batch = {field: frame.f_locals.get(name) for field, name in local_names.items()} | batch
    return None if model is None else TrainingStep(model, **batch)


def call_once_per_step[T](fn: Callable[[], T]) -> T:
    """Return `fn()`, cached for the regularizer calls of one evaluation of `Layer.losses`.

    The cache is a local of that call, so no traced tensor outlives its trace.
    """
    for frame in _iterate_frames():
        if frame.f_code.co_name == "_get_regularization_losses":
            cache = frame.f_locals.setdefault("keras_bayesreg_cache", {})
            if fn not in cache:
                cache[fn] = fn()
            return cache[fn]
    return fn()


def get_fit_arguments(model: keras.Model) -> Config:
    """Return the non-default arguments of the running `model.fit`, which callbacks do not receive.

    Where a subclass overrides `fit`, its caller's arguments take precedence over those that it
    passes to `super().fit`. The exception is `callbacks`, which is the running `CallbackList`.
    """
    arguments: Config = {}
    for frame in _iterate_frames():
        if frame.f_code.co_name != "fit" or frame.f_locals.get("self") is not model:
            continue
        names, varargs_name, kwargs_name, values = inspect.getargvalues(frame)
        positional_names = list(_FIT_PARAMETERS)[frame.f_code.co_argcount :]
        received = {name: values.get(name) for name in names[1:]}
        received.update(zip(positional_names, values.get(varargs_name or "", ()), strict=False))
        received.update(values.get(kwargs_name or "", {}))
        if "callbacks" in arguments:
            received.pop("callbacks", None)
        arguments |= {k: v for k, v in received.items() if not _is_fit_default(k, v)}
    return arguments


def _is_fit_default(name: str, value: Any) -> bool:
    default = _FIT_PARAMETERS[name].default if name in _FIT_PARAMETERS else None
    return value is None or (isinstance(value, int | float | str) and value == default)


def _iterate_frames() -> Iterator[FrameType]:
    """Yield the frames of the call stack, from the innermost outward."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame
