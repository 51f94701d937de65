"""Testing on a probe batch whether the backend differentiates a model correctly.

TensorFlow silently drops some second derivatives: a bilinear resize beside a skip connection gives
a partial Jτ. PyTorch computes a wrong gradient of Jτ through some fused kernels. So each model is
tested in the execution mode that it will run in.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_bayesreg._backend import backend
from keras_bayesreg._model import hooks, traversal
from keras_bayesreg._model.check_cache import run_cached_check
from keras_bayesreg._model.input_specs import get_fixed_batch_size
from keras_bayesreg._model.placeholders import make_probe_batch
from keras_bayesreg._model.scopes import make_stateless_scope
from keras_bayesreg._model.stateless import StatelessModel
from keras_bayesreg._types import Nest, Tensor
from keras_bayesreg._utils import autodiff
from keras_bayesreg._utils.autodiff import TensorFunction, compute_relative_error
from keras_bayesreg._utils.tensor_ops import (
    cast_like,
    dot_per_example,
    get_dtype,
    is_float,
    upcast_to_float32,
)


@dataclasses.dataclass(frozen=True)
class GradientCheckConfig:
    """Tolerances, tuned on the test suite's sweep over Keras's layers.

    Attributes:
        autodiff_tolerance: Between two autodiff results. It exceeds the rounding error of TF32.
        difference_tolerance: Between autodiff and finite differences, which may cross kinks.
        step_exponent: The difference step is the machine epsilon to this power.
        step_factor: The ratio between the steps that are tried.
    """

    autodiff_tolerance: float = 0.01
    difference_tolerance: float = 0.1
    step_exponent: float = 0.4
    step_factor: float = 8.0


_CONFIG = GradientCheckConfig()


def choose_difference_step(
    model: StatelessModel, x: Nest, leaf_indices: Sequence[int], jit_compile: bool = False
) -> float | None:
    """Return None if autodiff computes Jτ correctly, and else the step for a central difference.

    Args:
        model: The model to differentiate.
        x: A batch, of which only the shapes and dtypes matter.
        leaf_indices: The leaves of `x` to differentiate with respect to.
        jit_compile: Whether XLA compiles the caller.
    """
    if not backend.NEEDS_GRADIENT_CHECKS:
        return None
    mode, leaves = backend.get_execution_mode(jit_compile), keras.tree.flatten(x)
    step = _get_default_step(model, [leaves[index] for index in leaf_indices])
    has_loops = any(isinstance(c, keras.layers.RNN) and not c.unroll for c in model.layers)
    if has_loops and mode == "xla" and not backend.SUPPORTS_XLA_LOOP_HESSIANS:
        return step
    shapes = tuple(tuple(leaf.shape[1:]) for leaf in leaves if leaf is not None)

    def check_without_offsets() -> float | None:
        # The probe lacks the offset of the data, so subtracting that would saturate activations.
        names = {keras.layers.Rescaling: "offset", keras.layers.Normalization: "mean"}
        with hooks.override_attributes(
            (c, names[type(c)], 0.0) for c in model.layers if type(c) in names
        ):
            return _check_derivatives(model.model, model.training, x, leaf_indices, mode, step)

    key = "step", model.training, tuple(leaf_indices), mode, shapes
    return run_cached_check(model.model, key, check_without_offsets)


def validate_weight_overrides(
    model: StatelessModel, x: Nest, weights: list[keras.Variable]
) -> None:
    """Raise if a layer reads its weights outside Keras, and so ignores a `StatelessScope`."""

    def project_outputs(values: list[Tensor] | None = None) -> Tensor:
        outputs = model(x, zip(weights, values, strict=True) if values else ())
        return sum(ops.sum(make_normal_like(y.value) * upcast_to_float32(y.value)) for y in outputs)

    values = [ops.copy(weight.value) for weight in weights]
    (total,), vjp_fn = backend.vjp(lambda values: [project_outputs(values)], values)
    actual = vjp_fn([ops.ones_like(total)])
    expected = backend.compute_gradients(project_outputs, weights)
    for weight, matches in zip(weights, compare_gradients(model, actual, expected), strict=True):
        if not matches:
            raise ValueError(
                f"The network ignores overrides of its weight '{weight.path}', as happens inside a "
                "`TorchModuleWrapper`. Write that part with Keras layers."
            )


def compare_gradients(model: StatelessModel, actual: list, expected: list) -> list[bool]:
    """Return whether each pair of gradients matches, allowing for rounding error around zero."""
    tolerance = 2 * max(_CONFIG.autodiff_tolerance, _get_default_step(model, []))
    differences = [a - cast_like(b, a) for a, b in zip(actual, expected, strict=True)]
    errors, norms = (
        np.array([float(ops.sum(ops.square(ops.stop_gradient(upcast_to_float32(t))))) for t in ts])
        for ts in (differences, expected)
    )
    return list(errors <= tolerance**2 * (norms + 1e-6 * norms.sum()))


def make_normal_like(x: Tensor, seed: int = 1) -> Tensor:
    """Return a reproducible standard normal tensor shaped like `x`, in at least float32."""
    return cast_like(np.random.default_rng(seed).normal(size=x.shape), upcast_to_float32(x))


def _get_default_step(model: StatelessModel, tensors: list[Tensor]) -> float:
    """Return a relative step that balances rounding error against curvature and kinks."""
    dtypes = [layer.compute_dtype for layer in model.layers if layer.weights]
    epsilon = autodiff.get_machine_epsilon([*dtypes, *map(get_dtype, tensors)])
    return epsilon**_CONFIG.step_exponent


def _check_derivatives(
    model: keras.Model, training: bool, x: Nest, leaf_indices: Sequence[int], mode: str, step: float
) -> float | None:
    x = make_probe_batch(x, get_fixed_batch_size(model) or 3)
    leaves = keras.tree.flatten(x)
    xs = [leaves[index] for index in leaf_indices]
    # A zero-initialized kernel would hide the layers before it.
    overrides = [
        (weight, make_normal_like(weight) / 10)
        for weight in model.trainable_weights
        if "bias" not in weight.name and not ops.any(weight.value != 0)
    ]

    def make_forward_fn(training: bool) -> tuple[StatelessModel, TensorFunction]:
        stateless_model = StatelessModel(model, training)
        with make_stateless_scope(model, overrides):
            stateless_model.record_pass(x)

        def forward_fn(xs: list[Tensor]) -> list[Tensor]:
            replacements = dict(zip(leaf_indices, xs, strict=True))
            batch = [replacements.get(index, leaf) for index, leaf in enumerate(leaves)]
            outputs = stateless_model(keras.tree.pack_sequence_as(x, batch), overrides)
            return [y.value if y.logits is None else y.logits for y in outputs]

        return stateless_model, forward_fn

    stateless_model, fn = make_forward_fn(training)
    is_deterministic = compute_relative_error(fn(xs), fn(xs)) < step**2
    if not is_deterministic:  # Autodiff is still correct for some draw of the randomness.
        stateless_model, fn = make_forward_fn(False)
    has_loops = bool(traversal.find_loop_layers(model))
    is_correct, best_step = _compare_with_differences(fn, xs, mode, step, has_loops)
    if is_correct:
        return None
    if not is_deterministic:
        raise ValueError(
            f"Model '{model.name}' has no second derivative on this backend, and finite "
            "differences need reproducible randomness. Give its random layers a `seed`."
        )
    _validate_layer_gradients(stateless_model, x, step)
    return best_step


def _compare_with_differences(
    fn: TensorFunction, xs: list[Tensor], mode: str, step: float, has_loops: bool
) -> tuple[bool, float]:
    """Test Jv against differences, and Jv and its gradient against Jᵀu. Also choose a step."""
    vs = [cast_like(make_normal_like(x), x) for x in xs]
    trials = []
    for h in (step, step / _CONFIG.step_factor, min(step * _CONFIG.step_factor, 0.1)):
        forward, backward = autodiff.compute_one_sided_differences(fn, xs, vs, h / 2)  # x ≈ ½.
        central = [(a + b) / 2 for a, b in zip(forward, backward, strict=True)]
        trials.append((compute_relative_error(forward, backward), h, central))
    min_asymmetry, best_step, best_estimate = min(trials, key=lambda trial: trial[0])
    best_step = step if trials[0][0] < _CONFIG.difference_tolerance else best_step
    # ⟨u, Jv⟩ = ⟨Jᵀu, v⟩ for any u. The differences contain any component that Jv has lost.
    u = [ops.stop_gradient(estimate) for estimate in best_estimate]

    def compute_products(xs: list[Tensor]) -> list[Tensor]:
        ys, vjp_fn = backend.vjp(fn, xs)
        jv = autodiff.transpose_vjp(vjp_fn, ys)(vs)
        return [dot_per_example(u, jv), dot_per_example(vjp_fn(u), vs), *jv]

    def differentiate_products(xs: list[Tensor]) -> Nest:
        (u_jv, ju_v, *jv), vjp_fn = backend.vjp(compute_products, xs)
        one, zeros = ops.ones_like(u_jv), [ops.zeros_like(t) for t in jv]
        return u_jv, ju_v, jv, vjp_fn([one, 0 * one, *zeros]), vjp_fn([0 * one, one, *zeros])

    try:
        # Tracing a loop's third derivative takes a minute, so that one is tested eagerly.
        compiled_fn = backend.compile_for_mode(
            differentiate_products, "eager" if has_loops else mode
        )
        u_jv, ju_v, jv, *gradients = compiled_fn(xs)
        if has_loops:
            u_jv, ju_v, *jv = backend.compile_for_mode(compute_products, mode)(xs)
    except backend.MISSING_GRADIENT_ERRORS:
        return False, best_step
    difference_error = min(compute_relative_error(jv, central) for _, _, central in trials)
    tolerance = max(_CONFIG.autodiff_tolerance, step)
    is_correct = (
        difference_error < max(_CONFIG.difference_tolerance, 6 * step, min(2 * min_asymmetry, 0.5))
        and compute_relative_error([u_jv], [ju_v]) < tolerance
        # The product is appended, so that rounding error around a zero gradient does not count.
        and compute_relative_error([*gradients[0], u_jv], [*gradients[1], u_jv]) < tolerance
    )
    return is_correct, best_step


def _validate_layer_gradients(model: StatelessModel, x: Nest, step: float) -> None:
    """Raise if a layer with a wrong backward pass follows trainable weights.

    Finite differences correct Jτ, but not the gradient that reaches those weights.
    """
    calls = []

    def record_call(layer: keras.Layer, call: Callable, *args: Any, **kwargs: Any) -> Nest:
        calls.append((layer, args, kwargs))
        return call(*args, **kwargs)

    leaf_layers = (layer for layer in model.layers if not traversal.get_children(layer))
    with hooks.intercept_calls(leaf_layers, record_call):
        model(x)

    follows_weights = False
    for layer, args, kwargs in calls:
        if layer.trainable_weights:
            follows_weights = True
        elif follows_weights and args and _has_wrong_gradient(layer, args, kwargs, step):
            raise ValueError(
                f"This backend's gradient through layer '{layer.name}' ({type(layer).__name__}) "
                "is wrong, so the weights before it cannot be trained. Move the layer before all "
                "trainable weights, replace it with a `kbr.layers` transform, or use JAX."
            )


def _has_wrong_gradient(layer: keras.Layer, args: tuple, kwargs: dict, step: float) -> bool:
    if not (ops.is_tensor(args[0]) and is_float(args[0])):
        return False
    rewind_rng = backend.checkpoint_rng()

    def forward_fn(xs: list[Tensor]) -> list[Tensor]:
        with rewind_rng(), make_stateless_scope(layer):
            return keras.tree.flatten(layer.call(xs[0], *args[1:], **kwargs))

    xs = [make_probe_batch(args[0], len(args[0]))]
    ys, vjp_fn = backend.vjp(forward_fn, xs)
    if not all(map(is_float, ys)):
        return False
    u = [cast_like(make_normal_like(y, seed=2), y) for y in ys]
    gradient = vjp_fn(u)  # A zero gradient is a deliberate stop, and passes.
    expected = [dot_per_example(gradient, gradient)]
    differences = (  # A kink in the layer, as in max pooling, needs the smaller step.
        autodiff.compute_central_difference(forward_fn, xs, gradient, h)
        for h in (step, step / _CONFIG.step_factor)
    )
    errors = (compute_relative_error([dot_per_example(u, jv)], expected) for jv in differences)
    return all(error > max(2 * _CONFIG.autodiff_tolerance, 6 * step) for error in errors)
