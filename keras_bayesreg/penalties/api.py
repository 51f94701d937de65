"""The penalties of PRML 5.5.4 and 5.5.5 for a model and a batch, with one value per example."""

import functools
import math
from typing import Any

import keras
from keras import ops

from keras_bayesreg._backend import backend
from keras_bayesreg._data.arrays import convert_to_arrays
from keras_bayesreg._model.gradient_checks import choose_difference_step
from keras_bayesreg._model.stateless import StatelessModel
from keras_bayesreg._types import Nest, Tensor
from keras_bayesreg._utils.autodiff import compute_central_difference, run_eagerly
from keras_bayesreg._utils.tensor_ops import is_float, map_non_none
from keras_bayesreg._utils.validation import validate_count
from keras_bayesreg.layers import Noise
from keras_bayesreg.losses.compile_config import CompiledLossConfig
from keras_bayesreg.penalties import equations
from keras_bayesreg.penalties.equations import Vector
from keras_bayesreg.penalties.output_jacobian import OutputJacobian, validate_num_passes
from keras_bayesreg.penalties.targets import compute_example_losses, resolve_targets
from keras_bayesreg.penalties.transformed_inputs import TransformedInputs


@backend.disable_autograph
def tangent_penalty(
    model: keras.Model, x: Nest, transform: Nest, on: str = "auto", targets: Nest = "auto"
) -> Tensor:
    """Measure how much the model's output changes along a transform's tangents.

        Ω = ½ Σ_j σ_j² ‖J τ_j − τ_y,j‖²,      J = ∂y/∂x

    Like every penalty here, it runs the model in inference mode on the whole of `x`, and is
    differentiable in the weights.

    Args:
        model: The model.
        x: A batch of inputs.
        transform: A `kbr.layers.Transform`. For several inputs, a list like theirs with None for
            untransformed ones, or a dict with some of their keys.
        on: What y is: `"outputs"`, `"logits"` (centered, for a softmax), or `"auto"`, which means
            logits for a classifier and outputs otherwise. A classifier is identified by its last
            activation or its compiled loss.
        targets: How each output's target changes, along τ_y; see `TangentPropModel`.

    Returns:
        Ω, with shape (batch,).

    Example:
        >>> total = keras.layers.Dense(1, kernel_initializer="ones")
        >>> net = keras.Sequential([keras.Input((3,)), total])
        >>> omega = kbr.penalties.tangent_penalty(net, np.zeros((1, 3)), kbr.layers.Brightness(2.0))
        >>> float(keras.ops.convert_to_numpy(omega)[0])  # ½ · 2² · 3²
        18.0

    Source: PRML 5.126 and 5.128.
    """
    jacobian = _linearize_model(model, x, transform, on, targets)
    return equations.compute_tangent_penalty(jacobian.compute_covariance(), jacobian.make_metric())


@backend.disable_autograph
def tikhonov_penalty(model: keras.Model, x: Nest) -> Tensor:
    """Return ½ ‖∂y/∂x‖²_F for each example, over every float input: what input noise penalizes.

    Source: PRML 5.135.
    """
    x = _convert_batch(x)

    def make_noise(leaf: Tensor) -> Noise | None:
        is_noisy = len(keras.tree.flatten(x)) == 1 or is_float(leaf)
        return run_eagerly(lambda: Noise(1.0, seed=0)) if is_noisy else None

    jacobian = _linearize_model(model, x, map_non_none(make_noise, x), "outputs", "fixed")
    return equations.compute_tikhonov_penalty(jacobian.compute_covariance())


@backend.disable_autograph
def average_error(
    model: keras.Model,
    x: Nest,
    y: Nest,
    transform: Nest,
    loss: Any,
    samples: int = 32,
    targets: Nest = "auto",
) -> Tensor:
    """Estimate each example's loss under the transform, E_ξ[loss(y(s(x, ξ)), t)].

    Args:
        model: The model.
        x: A batch of inputs.
        y: Their targets t.
        transform: As for `tangent_penalty`.
        loss: A Keras loss, its name, or a function of `(y_true, y_pred)` with one value per
            example; or a list or dict of them, one for each output.
        samples: The number of samples of ξ. They are antithetic, which cancels first-order noise.
        targets: As for `tangent_penalty`. Positions from outside the input are masked.

    Returns:
        The mean over the samples, with shape (batch,).

    Source: PRML 5.130.
    """
    stateless, inputs = (
        StatelessModel(model),
        TransformedInputs(_convert_batch(x), transform, model),
    )
    total, y = 0.0, _convert_batch(y)
    xis: Vector = []
    for index in range(validate_count("samples", samples)):
        xis = inputs.sample_parameters() if index % 2 == 0 else [-xi for xi in xis]
        outputs = stateless(inputs.apply_transforms(xis))
        heads = CompiledLossConfig(loss).make_heads(stateless, outputs)
        resolved = resolve_targets(stateless, heads, inputs, targets)
        total += compute_example_losses(resolved, stateless.match_outputs(y), xis)
    return total / samples


@backend.disable_autograph
def taylor_penalty(
    model: keras.Model, x: Nest, y: Nest, transform: Nest, loss: Any, targets: Nest = "auto"
) -> Tensor:
    """Return what the transform adds to each example's loss L, to second order in σ.

        ½ Σ_j σ_j² d²L/dξ_j² = ½ Σ_j σ_j² (τ_jᵀ ∇∇L τ_j + τ′_jᵀ ∇L)

    For L = ½ (y − t)² each term is ½ σ² [(y − t)(τ′ᵀ∇y + τᵀ∇∇y τ) + (τᵀ∇y)²]. The book prints the
    factor ½ on the first of these only, which is an erratum. The result can be negative.

    The arguments are those of `average_error`. The loss must be twice differentiable, and the
    targets must be fixed.

    Source: PRML 5.131 and 5.132.
    """
    stateless, inputs = (
        StatelessModel(model),
        TransformedInputs(_convert_batch(x), transform, model),
    )
    validate_num_passes(inputs.count_parameters() or math.inf)

    def compute_losses(tensors: Vector) -> Vector:
        outputs = stateless(inputs.replace_tensors(tensors))
        heads = CompiledLossConfig(loss).make_heads(stateless, outputs)
        resolved = resolve_targets(stateless, heads, inputs, targets)
        if any(target.is_transformed for target in resolved):
            raise ValueError(
                "`taylor_penalty` takes only fixed targets. For maps and points, use "
                "`average_error` or `tangent_penalty`."
            )
        return [compute_example_losses(resolved, stateless.match_outputs(_convert_batch(y)), [])]

    def compute_gradient(tensors: Vector) -> Vector:
        (losses,), vjp_fn = backend.vjp(compute_losses, tensors)
        return vjp_fn([ops.ones_like(losses)])

    step = choose_difference_step(stateless, inputs.replace_tensors(inputs.tensors), inputs.indices)
    if step is None:
        gradient, hessian = backend.vjp(compute_gradient, inputs.tensors)
    else:
        gradient = compute_gradient(inputs.tensors)
        hessian = functools.partial(
            compute_central_difference, compute_gradient, inputs.tensors, step=step
        )
    tangents = map(inputs.compute_tangents, inputs.iterate_directions())
    drift = [transform.drift(x) for transform, x in inputs.get_pairs()]
    return equations.compute_taylor_penalty(tangents, drift, gradient, hessian)


def _convert_batch(x: Any) -> Nest:
    if not any(map(ops.is_tensor, keras.tree.flatten(x))):
        x = convert_to_arrays(x)
    return map_non_none(ops.convert_to_tensor, x)


def _linearize_model(
    model: keras.Model, x: Nest, transform: Nest, on: str, targets: Nest
) -> OutputJacobian:
    inputs = TransformedInputs(_convert_batch(x), transform, model)
    loss_config = CompiledLossConfig(getattr(model, "loss", None))
    return OutputJacobian(StatelessModel(model), loss_config, inputs, on, targets)
