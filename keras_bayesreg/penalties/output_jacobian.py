"""The first-order response of a model's outputs to its transforms.

This computes their covariance S = Σ_j σ_j² (Jτ_j)(Jτ_j)ᵀ, in the form that `equations` takes. For a
target that changes with the input, along τ_y, it uses the residual Jτ − τ_y instead of Jτ.
"""

import functools
import itertools
import math

import keras
import numpy as np
from keras import ops

from keras_bayesreg._backend import backend
from keras_bayesreg._model.gradient_checks import choose_difference_step
from keras_bayesreg._model.stateless import StatelessModel
from keras_bayesreg._types import Nest, Tensor
from keras_bayesreg._utils import autodiff
from keras_bayesreg._utils.tensor_ops import cast_like, upcast_to_float32
from keras_bayesreg._utils.validation import validate_choice
from keras_bayesreg.losses.compile_config import CompiledLossConfig
from keras_bayesreg.losses.masking import apply_sequence_mask
from keras_bayesreg.penalties.equations import Covariance, Matrix, Vector
from keras_bayesreg.penalties.targets import Target, resolve_targets
from keras_bayesreg.penalties.transformed_inputs import TransformedInputs

MAX_PASSES = 1024
ON_CHOICES = ("auto", "outputs", "logits")


class OutputJacobian:
    """A model, linearized at a batch.

    Args:
        model: The model.
        loss_config: Its losses, which identify a classifier with no final activation.
        inputs: The batch and its transforms.
        on: What to differentiate: `"outputs"`, `"logits"`, or `"auto"` for a classifier's logits
            and any other output as it is.
        targets: The target kind of each output.
        jit_compile: Whether XLA compiles the caller.

    Attributes:
        targets: The `Target` of each output.
    """

    def __init__(
        self,
        model: StatelessModel,
        loss_config: CompiledLossConfig,
        inputs: TransformedInputs,
        on: str = "auto",
        targets: Nest = "auto",
        jit_compile: bool = False,
    ) -> None:
        self._on, self._inputs = validate_choice("on", on, ON_CHOICES), inputs

        def run_model(tensors: Vector) -> tuple[Vector, Vector]:
            """Return the values to differentiate, and the masks of their valid positions."""
            heads = loss_config.make_heads(model, model(inputs.replace_tensors(tensors)))
            # Not a result, as JAX returns only tensors. Later code reads only their shapes.
            self.targets = resolve_targets(model, heads, inputs, targets, on)
            ys = [apply_sequence_mask(h.y if on == "outputs" else h.scores, h.y) for h in heads]
            return ys, [target.make_tangent_mask() for target in self.targets]

        float_batch = inputs.replace_tensors(inputs.tensors)
        self._step = choose_difference_step(model, float_batch, inputs.indices, jit_compile)
        self._model_fn = lambda tensors: run_model(tensors)[0]
        if self._step is None:
            self._ys, self._vjp_fn, self._masks = backend.vjp_with_aux(run_model, inputs.tensors)
        else:
            self._ys, self._masks = run_model(inputs.tensors)
        self._has_target_tangents = any(target.is_transformed for target in self.targets)

    def sample_covariance(self, seed: keras.random.SeedGenerator) -> Covariance:
        """Return an unbiased estimate of S, in one pass for any K."""
        residual = self._make_residual_fn()(self._inputs.sample_parameter_direction(seed))
        return [(residual, residual)]

    def compute_covariance(self) -> Covariance:
        """Return S, in one pass for each tangent, or for each output value if those are fewer."""
        num_tangents, num_outputs = self._inputs.count_parameters() or math.inf, math.inf
        if self._step is None:
            num_outputs = sum(math.prod(n or math.inf for n in y.shape[1:]) for y in self._ys)
        validate_num_passes(min(num_tangents, num_outputs))
        if num_outputs < num_tangents:
            return self._compute_covariance_by_rows()
        residuals = map(self._make_residual_fn(), self._inputs.iterate_directions())
        return ((residual, residual) for residual in residuals)

    def make_metric(self, weights: list[Tensor] | None = None) -> Matrix:
        """Return the M that centers logits, and weights each output's examples or positions."""

        def apply_metric(target: Target, delta: Tensor, weight: Tensor) -> Tensor:
            delta = upcast_to_float32(delta)
            if self._on != "outputs":
                delta = target.head.center_logits(delta, assume_softmax=self._on == "logits")
            return (
                delta
                if weight is None
                else delta * cast_like(target.broadcast_weights(weight), delta)
            )

        weights = weights or [None] * len(self.targets)
        return lambda deltas: list(map(apply_metric, self.targets, deltas, weights))

    def _make_residual_fn(self) -> Matrix:
        """Return the function from a direction of ξ to Jτ − τ_y."""
        if self._step is None:
            jvp_fn = autodiff.transpose_vjp(self._vjp_fn, self._ys)
        else:
            jvp_fn = functools.partial(
                autodiff.compute_central_difference,
                self._model_fn,
                self._inputs.tensors,
                step=self._step,
            )

        def compute_residual(direction: Vector) -> Vector:
            deltas = jvp_fn(self._inputs.compute_tangents(direction))
            if not self._has_target_tangents:
                return deltas
            expected = self._compute_target_tangents(direction)
            return self._apply_masks(list(map(ops.subtract, deltas, expected)))

        return compute_residual

    def _compute_target_tangents(self, direction: Vector) -> Vector:
        pairs = zip(self.targets, self._ys, strict=True)
        return [target.compute_tangent(y, direction) for target, y in pairs]

    def _apply_masks(self, deltas: Vector) -> Vector:
        return [d * cast_like(mask, d) for d, mask in zip(deltas, self._masks, strict=True)]

    def _compute_covariance_by_rows(self) -> Covariance:
        """Return S = R Rᵀ, with one backward pass for each row of R = [σ_j (Jτ_j − τ_y,j)]_j."""
        scales, ones = self._inputs.get_scales(), ops.ones((ops.shape(self._ys[0])[0], 1))
        sizes = [math.prod(y.shape[1:]) for y in self._ys]

        def compute_tangents(units: Vector) -> Vector:
            direction = self._inputs.tie_parameters(list(map(ops.multiply, units, scales)))
            expected = self._compute_target_tangents(direction) if self._has_target_tangents else []
            return [*self._inputs.compute_tangents(direction), *expected]

        def compute_row(unit: Vector) -> Tensor:
            unit = self._apply_masks(unit)
            cotangents = [*self._vjp_fn(unit), *(-u for u in unit if self._has_target_tangents)]
            return ops.concatenate(tangents_vjp_fn(cotangents), axis=1)

        def unflatten_outputs(flat: Tensor) -> Vector:
            bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
            return [
                cast_like(ops.reshape(flat[:, start:stop], (-1, *y.shape[1:])), y)
                for y, (start, stop) in zip(self._ys, bounds, strict=True)
            ]

        zeros = [cast_like(ones, s) * (0 * s) for s in scales]
        tangents_vjp_fn = backend.vjp(compute_tangents, zeros)[1]
        units = [unflatten_outputs(ones * cast_like(unit, ones)) for unit in np.eye(sum(sizes))]
        rows = ops.stack(list(map(compute_row, units)), axis=1)  # (batch, outputs, K)
        covariance = ops.matmul(rows, ops.swapaxes(rows, 1, 2))
        return ((unit, unflatten_outputs(covariance[:, i])) for i, unit in enumerate(units))


def validate_num_passes(num_passes: float) -> None:
    if num_passes > MAX_PASSES:
        raise ValueError(
            f"The exact penalty would take {num_passes} passes through the model, and the limit is "
            f'{MAX_PASSES}. Use `estimator="sampled"` or `average_error`, whose cost does not grow '
            "with the number of tangents."
        )
