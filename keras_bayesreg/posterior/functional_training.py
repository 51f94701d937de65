"""Training new values for a model's weights, without cloning or modifying the model."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_bayesreg._backend import backend
from keras_bayesreg._data import arrays
from keras_bayesreg._model import hooks, traversal
from keras_bayesreg._model.stateless import StatelessModel
from keras_bayesreg._types import Nest, Tensor
from keras_bayesreg._utils.tensor_ops import append_axes, cast_like, get_dtype
from keras_bayesreg.posterior.jacobians import Linearization, count_weights, get_trainable_weights
from keras_bayesreg.posterior.outputs import ModelLikelihood
from keras_bayesreg.regularizers import CenteredPrior, Prior

type Values = tuple[Tensor, list[Tensor]]
"""The trainable weights as one vector, and the values of all other variables."""


class FunctionalTrainer:
    """Minimizes a model's loss and regularizers with Adam. Dropout and normalization are active.

    Attributes:
        trained_values: The `Values` of the linearization.
        num_steps: The steps that all runs have taken.
    """

    def __init__(self, linearization: Linearization) -> None:
        self._linearization, self._likelihood = linearization, linearization.likelihood
        self._training_network = StatelessModel(linearization.model, training=True)
        self._weights = get_trainable_weights(linearization.model)
        weight_ids = set(map(id, self._weights))
        self._others = [v for v in linearization.model.variables if id(v) not in weight_ids]
        self._noise_precisions = [output.get_compiled_precision() for output in self._likelihood]
        state = [linearization.values[id(variable)] for variable in self._others]
        self.trained_values = _join_arrays(map(linearization.get_value, self._weights)), state
        self._run_step, self.num_steps = backend.compile_inference(self._compute_step), 0

    def compute_latents(self, values: Values, x: Nest) -> list[Tensor]:
        """Return each output's z in inference mode."""
        outputs = self._likelihood.network(x, self._pair_with_variables(values))
        return self._likelihood.extract_latents(outputs)

    def run_steps(
        self, batches: Iterator, rates: np.ndarray, rng: np.random.Generator
    ) -> Iterator[Values]:
        """Initialize the weights, and yield the values after each step.

        Args:
            batches: The inputs, and each output's converted targets and weights.
            rates: The learning rate of each step.
            rng: Draws the initial weights.
        """
        vector = _join_arrays(self._initialize_weight(weight, rng) for weight in self._weights)
        values, moments = (vector, self.trained_values[1]), (ops.zeros_like(vector),) * 2
        steps = np.arange(1, len(rates) + 1)
        for rate in rates * np.sqrt(1 - 0.999**steps) / (1 - 0.9**steps):  # With bias correction.
            batch = arrays.convert_to_tensors(next(batches))
            values, moments = self._run_step(values, moments, cast_like(rate, vector), *batch)
            self.num_steps += 1
            yield values

    def _initialize_weight(self, weight: keras.Variable, rng: np.random.Generator) -> np.ndarray:
        """Return a value that has seen no target: a prior's center, Glorot's, or a constant."""
        if isinstance(weight.regularizer, CenteredPrior):
            return self._linearization.get_value(weight.regularizer.center)
        value, shape = self._linearization.get_value(weight), tuple(weight.shape)
        if not traversal.is_float_matrix(weight):
            return np.full_like(value, value.mean())
        limit = math.sqrt(6 / (math.prod(shape[:-2]) * (shape[-2] + shape[-1])))
        return rng.uniform(-limit, limit, shape).astype(value.dtype)

    def _compute_step(
        self, values: Values, moments: tuple, rate: Tensor, x: Nest, targets: tuple, weights: tuple
    ) -> tuple[Values, tuple]:
        def compute_loss(vectors: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            overrides = self._pair_with_variables((vectors[0], values[1]))
            with keras.StatelessScope(overrides) as scope:
                latents = self._likelihood.extract_latents(self._training_network.run_in_scope(x))
                loss = self._compute_data_loss(latents, targets, weights)
                loss += sum(
                    self._compute_penalty(*pair) for pair in overrides[: len(self._weights)]
                )
            return [loss], [ops.stop_gradient(scope.get_current_value(v)) for v in self._others]

        (loss,), vjp_fn, state = backend.vjp_with_aux(compute_loss, [values[0]])
        (gradient,) = vjp_fn([ops.ones_like(loss)])
        mean = 0.9 * moments[0] + 0.1 * gradient
        variance = 0.999 * moments[1] + 0.001 * gradient * gradient
        return (values[0] - rate * mean / (ops.sqrt(variance) + 1e-7), state), (mean, variance)

    def _compute_data_loss(self, latents: list[Tensor], targets: tuple, weights: tuple) -> Tensor:
        total = 0.0
        outputs = zip(
            self._likelihood, self._noise_precisions, latents, targets, weights, strict=True
        )
        for output, beta, z, t, w in outputs:
            terms = append_axes(output.family.negative_log_prob(t, z), len(w.shape))
            scale = cast_like((output.spec.likelihood_scale or 0.0) * beta / z.shape[0], z)
            total += ops.sum(scale * w * terms)
        return total

    def _compute_penalty(self, weight: keras.Variable, value: Tensor) -> Tensor:
        if isinstance(weight.regularizer, Prior):
            return self._likelihood.prior_scale * weight.regularizer.penalty(value)
        return weight.regularizer(value) if weight.regularizer else 0.0

    def _pair_with_variables(self, values: Values) -> list[tuple[keras.Variable, Tensor]]:
        vector, state = values
        ends = np.cumsum([math.prod(weight.shape) for weight in self._weights])[:-1].tolist()
        parts = zip(self._weights, ops.split(vector, ends) if ends else [vector], strict=True)
        weights = [(w, ops.cast(ops.reshape(part, w.shape), get_dtype(w))) for w, part in parts]
        return [*weights, *zip(self._others, state, strict=True)]


def count_macs(likelihood: ModelLikelihood) -> int:
    """Return roughly the multiply-adds of a forward pass on the first example."""
    network, counts = (
        likelihood.network,
        [count_weights(get_trainable_weights(likelihood.network.model))],
    )
    loops = traversal.find_loop_layers(network.model)
    inner = {id(child) for layer in loops for child in traversal.get_children(layer)}
    kernel_sizes = {
        layer: count_weights([w for w in weights if "kernel" in w.name])
        for layer in network.layers
        if id(layer) not in inner
        and (weights := layer.weights if layer in loops else traversal.get_own_weights(layer))
    }

    def count_call(layer: keras.Layer, call: Callable, *args: Any, **kwargs: Any) -> Nest:
        outputs = call(*args, **kwargs)
        shape = keras.tree.flatten(args if layer in loops and args else outputs)[0].shape
        counts.append(kernel_sizes[layer] * math.prod(shape[1:-1]))
        return outputs

    with hooks.intercept_calls([layer for layer, size in kernel_sizes.items() if size], count_call):
        network(likelihood.example)
    return max(counts[0], sum(counts[1:]))


def _join_arrays(values: Any) -> Tensor:
    return ops.convert_to_tensor(np.concatenate([np.ravel(value) for value in values]))
