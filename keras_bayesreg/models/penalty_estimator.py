"""Estimating the mean invariance penalty of a training batch."""

from typing import Any

import keras
from keras import ops

from keras_bayesreg._backend import backend
from keras_bayesreg._model.input_specs import get_fixed_batch_size
from keras_bayesreg._model.scopes import make_stateless_scope
from keras_bayesreg._types import Nest, Tensor
from keras_bayesreg._utils.tensor_ops import cast_like, map_non_none, upcast_to_float32
from keras_bayesreg.losses.compile_config import CompiledLossConfig
from keras_bayesreg.losses.masking import copy_mask
from keras_bayesreg.models.labeled_batch import LabeledBatch
from keras_bayesreg.penalties import equations
from keras_bayesreg.penalties.equations import Matrix, Vector
from keras_bayesreg.penalties.output_jacobian import OutputJacobian
from keras_bayesreg.penalties.targets import resolve_targets
from keras_bayesreg.penalties.transformed_inputs import TransformedInputs

_FRACTION_DENOMINATOR = 1024  # Integer arithmetic keeps a static batch size static.


def uses_subset(model: Any) -> bool:
    """Return whether a `TangentPropModel` penalizes only a prefix of each batch."""
    return model.estimator == "sampled" and not get_fixed_batch_size(model.model)


def estimate_penalty(
    model: Any,
    loss_config: CompiledLossConfig,
    batch: LabeledBatch,
    inputs: TransformedInputs,
    normalize: bool,
) -> Tensor:
    """Return the mean Ω of `batch`, under the settings of the `TangentPropModel` `model`.

    `normalize` is as for `LabeledBatch.compute_penalty_weights`.
    """
    size = inputs.batch_size
    if uses_subset(model):
        numerator = max(1, round((model.fraction or 1) * _FRACTION_DENOMINATOR))
        size = (size * numerator + _FRACTION_DENOMINATOR - 1) // _FRACTION_DENOMINATOR
    prefix = inputs.with_batch(_take_prefix(inputs.batch, size))
    jacobian = OutputJacobian(
        batch.network, loss_config, prefix, model.on, model.targets, model.jit_compile
    )
    if model.estimator == "exact":
        covariance = jacobian.compute_covariance()
    else:
        covariance = jacobian.sample_covariance(model.seed_generator)

    if model.penalty == "taylor":  # The Hessian includes the loss's weights and reduction.
        hessian = _make_loss_hessian(model, batch, inputs.batch, size)
        omega = ops.sum(equations.compute_gauss_newton_penalty(covariance, hessian))
        return omega * cast_like(inputs.batch_size, omega) / cast_like(size, omega)
    targets = resolve_targets(batch.network, batch.heads, inputs, model.targets, model.on)
    weights = batch.compute_penalty_weights(targets, normalize)
    weights = [w[:size] if len(w.shape) else w for w in weights]
    omega = ops.mean(equations.compute_tangent_penalty(covariance, jacobian.make_metric(weights)))
    return omega / backend.get_num_replicas()


def _make_loss_hessian(model: keras.Model, batch: LabeledBatch, x: Nest, size: Tensor) -> Matrix:
    """Return v ↦ Hv for the compiled loss, in the scores of the first `size` examples."""
    scores = [upcast_to_float32(head.scores) for head in batch.heads]

    def compute_loss(scores: Vector) -> Vector:
        pairs = zip(batch.heads, scores, strict=True)
        ys = [copy_mask(head.y, head.activate_scores(z)) for head, z in pairs]
        with make_stateless_scope(model):  # `compute_loss` updates a tracker for each output.
            return [model.compute_loss(x, *batch.get_loss_arguments(ys), training=True)]

    def compute_gradient(scores: Vector) -> Vector:
        (loss,), vjp_fn = backend.vjp(compute_loss, scores)
        return vjp_fn([ops.ones_like(loss)])

    def pad_to_batch(delta: Tensor, z: Tensor) -> Tensor:
        return ops.concatenate([upcast_to_float32(delta), ops.zeros_like(z[size:])])

    hvp_fn = backend.vjp(compute_gradient, scores)[1]
    return lambda deltas: _take_prefix(hvp_fn(list(map(pad_to_batch, deltas, scores))), size)


def _take_prefix(nest: Nest, size: Tensor) -> Nest:
    return map_non_none(lambda tensor: tensor[:size], nest)
