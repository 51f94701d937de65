"""Per-example derivatives of a network's outputs in its weights.

Weights with a `LayerIOCollector` take one batched backward pass for each output. The others are
differentiated example by example.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_bayesreg._backend import backend
from keras_bayesreg._model import hooks, traversal
from keras_bayesreg._types import Nest, Tensor
from keras_bayesreg._utils.tensor_ops import (
    cast_like,
    flatten_non_none,
    get_dtype,
    map_non_none,
    upcast_to_float32,
)
from keras_bayesreg.posterior.layer_io import LayerIOCollector, LinearCollector
from keras_bayesreg.posterior.outputs import ModelLikelihood

_MIN_TRACED_ACTIVATIONS = 2**20  # From this size, a backward pass takes longer than tracing it.


@dataclasses.dataclass
class Jacobian:
    """A batch's derivatives of z, or of C linear combinations of its entries.

    Attributes:
        layer_io: The a and g of each collector. g is None where it is the identity.
        explicit: For each other weight, by its id, a tensor of shape (batch, C, size).
    """

    layer_io: dict[LayerIOCollector, tuple[Tensor, Tensor]]
    explicit: dict[int, Tensor] = dataclasses.field(default_factory=dict)

    def get_layer_io(self, collector: LayerIOCollector) -> tuple[Tensor, Tensor]:
        """Return a and g, with the identity written out."""
        a, g = self.layer_io[collector]
        if g is None:
            identity = cast_like(np.eye(collector.weights[0].shape[-1])[:, None], a)
            g = ops.zeros_like(a[:, None, :, :1]) + identity
        return a, g

    def compute_matrices(self, weights: list[keras.Variable]) -> list[Tensor]:
        """Return the derivatives in each of `weights`, with shape (batch, C, size)."""
        requested_ids, matrices = set(map(id, weights)), dict(self.explicit)
        for collector in self.layer_io:
            if ids := requested_ids & set(map(id, collector.weights)):
                a, g = self.get_layer_io(collector)
                if ids == {id(getattr(collector.layer, "bias", None))}:  # Skip a large kernel.
                    matrices[ids.pop()] = ops.sum(g, axis=2)
                else:
                    jacobians = collector.compute_jacobians(a, g)
                    matrices.update(zip(map(id, collector.weights), jacobians, strict=True))
        return [matrices[id(weight)] for weight in weights]


class LayerCall(NamedTuple):
    """What a collector recorded in one call of its layer."""

    collector: LayerIOCollector
    recorded_input: Tensor
    s: Tensor


@dataclasses.dataclass(repr=False, eq=False)
class Linearization:
    """A network around fixed weight values.

    Attributes:
        likelihood: The network, and the definition of z.
        values: The value of each of the model's variables, by its id.
        weights: The weights to differentiate.
        collectors: For some of their layers, in call order: s on the first example.
        is_direct: Whether z is the s of the only collector. Then there is no backward pass, and a
            `Jacobian` treats each position of each example as an example.
    """

    likelihood: ModelLikelihood
    values: dict[int, Tensor]
    weights: list[keras.Variable]
    collectors: dict[LayerIOCollector, Tensor]
    is_direct: bool = False

    def __post_init__(self) -> None:
        self.model = self.likelihood.network.model
        self._variables = self.model.variables
        collected_ids = {id(w) for collector in self.collectors for w in collector.weights}
        self.explicit_weights = [w for w in self.weights if id(w) not in collected_ids]
        self._differentiate_examples = backend.compile_inference(self._compute_explicit_jacobians)

    def get_value(self, variable: keras.Variable) -> np.ndarray:
        return ops.convert_to_numpy(self.values[id(variable)])

    def count_positions(self, collector: LayerIOCollector) -> int:
        """Return the T of `collector` on the first example."""
        shape = self.collectors[collector].shape
        return math.prod(shape[1:]) // shape[collector.channel_axis]

    def count_floats_per_example(self, is_single_pass: bool = False) -> int:
        """Return the size of the activations and the `Jacobian` of the first example."""
        sizes = [math.prod(s.shape[1:]) for s in self.collectors.values()]
        linear = (c for c in self.collectors if isinstance(c, LinearCollector))
        patch_size = sum(self.count_positions(c) * c.matrix_shape[0] for c in linear)
        pass_size = self.likelihood.size + sum(sizes) + count_weights(self.explicit_weights)
        num_passes = 1 if self.is_direct or is_single_pass else self.likelihood.size
        return 2 * max(sizes, default=0) + patch_size + num_passes * pass_size

    def compute_latents(self, x: Nest, overrides: dict[int, Tensor] | None = None) -> list[Tensor]:
        """Return each output's z. `overrides` replaces some of `values`."""
        values = {**self.values, **(overrides or {})}
        outputs = self.likelihood.network(x, [(v, values[id(v)]) for v in self._variables])
        return self.likelihood.extract_latents(outputs)

    def record_calls(
        self, x: Nest, perturbations: Iterator[Tensor] | None = None
    ) -> tuple[list[Tensor], list[LayerCall]]:
        """Return each output's z and the collected calls. Each s gains the next perturbation."""
        calls, collectors = [], {collector.layer: collector for collector in self.collectors}

        def call_layer(layer: keras.Layer, call: Callable, inputs: Tensor, **kwargs: Any) -> Any:
            def perturb(recorded_input: Tensor, s: Tensor) -> Tensor:
                calls.append(LayerCall(collectors[layer], recorded_input, s))
                return s if perturbations is None else s + next(perturbations)

            return collectors[layer].call_layer(call, perturb, inputs, **kwargs)

        with hooks.intercept_calls(collectors, call_layer):
            return self.compute_latents(x), calls

    def linearize(self, x: Nest) -> tuple[list[Tensor], Callable[[Tensor], Jacobian]]:
        """Return each output's z, and a function from rows (K, batch, C) to rows · ∂z/∂w.

        For `rows=None`, the function returns ∂z/∂w itself.
        """
        if self.is_direct:
            latents, [(collector, recorded_input, _)] = self.record_calls(x)
            a = collector.extract_inputs(recorded_input)
            a = ops.reshape(a, (-1, 1, a.shape[-1]))
            return latents, lambda rows: Jacobian(
                {collector: (a, None if rows is None else ops.swapaxes(rows, 0, 1)[:, :, None])}
            )
        latents, backpropagate = self.make_backpropagation(x)

        def compute_jacobian(rows: Tensor) -> Jacobian:
            values = [self.values[id(v)] for v in self._variables]
            explicit = self._differentiate_examples(values, x) if self.explicit_weights else []
            if rows is None:
                z = self.likelihood.flatten_latents(latents)
                rows = ops.zeros_like(z) + cast_like(np.eye(z.shape[1])[:, None], z)
            else:
                explicit = [ops.matmul(ops.swapaxes(rows, 0, 1), j) for j in explicit]
            matrices = dict(zip(map(id, self.explicit_weights), explicit, strict=True))
            return Jacobian(backpropagate(ops.unstack(rows)), matrices)

        return latents, compute_jacobian

    def make_backpropagation(self, x: Nest) -> tuple[list[Tensor], Callable[[list], dict]]:
        """Return each output's z, and a function from cotangents (batch, C) to `layer_io`."""
        if not self.collectors:
            return self.compute_latents(x), lambda cotangents: {}
        templates = list(self.collectors.values())
        if _get_example_shapes(x) != _get_example_shapes(self.likelihood.example):
            templates = [call.s for call in self.record_calls(x)[1]]
        batch_size = ops.shape(keras.tree.flatten(x)[0])[0]
        zeros = [ops.zeros((batch_size, *s.shape[1:]), get_dtype(s)) for s in templates]

        def run_perturbed(perturbations: list[Tensor]) -> tuple[list[Tensor], Nest]:
            latents, calls = self.record_calls(x, iter(perturbations))
            z = self.likelihood.flatten_latents(latents)
            return [z], (latents, [call.recorded_input for call in calls])

        (z,), vjp_fn, (latents, recorded_inputs) = backend.vjp_with_aux(run_perturbed, zeros)
        optimize_vjp = functools.cache(lambda: backend.optimize_vjp(vjp_fn, [z]))
        size = sum(math.prod(n for n in zero.shape if isinstance(n, int)) for zero in zeros)

        def backpropagate(cotangents: list[Tensor]) -> dict:
            is_large = size > _MIN_TRACED_ACTIVATIONS and len(cotangents) > 1
            fn = optimize_vjp() if is_large else vjp_fn
            gradients = zip(*(fn([cotangent]) for cotangent in cotangents), strict=True)
            triples = zip(self.collectors, recorded_inputs, gradients, strict=True)
            return {c: (c.extract_inputs(a), c.stack_gradients(g)) for c, a, g in triples}

        return latents, backpropagate

    def _compute_explicit_jacobians(self, values: list[Tensor], x: Nest) -> list[Tensor]:
        current = dict(zip(map(id, self._variables), values, strict=True))
        ids, size = list(map(id, self.explicit_weights)), self.likelihood.size
        has_loops = bool(traversal.find_loop_layers(self.model))

        def differentiate_example(example: Nest) -> list[Tensor]:
            def compute_z(weights: list[Tensor]) -> list[Tensor]:
                batch = map_non_none(lambda tensor: tensor[None], example)
                latents = self.compute_latents(
                    batch, current | dict(zip(ids, weights, strict=True))
                )
                return [self.likelihood.flatten_latents(latents)[0]]

            (z,), vjp_fn = backend.vjp(compute_z, [current[key] for key in ids])
            identity = cast_like(np.eye(size), z)
            if has_loops:  # TensorFlow cannot map over the gradient of a loop.
                rows = zip(*(vjp_fn([row]) for row in ops.unstack(identity)), strict=True)
                jacobians = list(map(ops.stack, rows))
            else:
                jacobians = backend.map_examples(lambda row: vjp_fn([row]), identity, False)
            return [upcast_to_float32(ops.reshape(j, (size, -1))) for j in jacobians]

        return backend.map_examples(differentiate_example, x, has_loops)


def copy_values(model: keras.Model) -> dict[int, Tensor]:
    """Return a snapshot of the model's variables, for `Linearization.values`."""
    return {id(v): ops.copy(ops.stop_gradient(v.value)) for v in model.variables}


def count_weights(weights: list[keras.Variable]) -> int:
    return sum(math.prod(weight.shape) for weight in weights)


def get_trainable_weights(model: keras.Model) -> list[keras.Variable]:
    """Return the trainable weights of `model`, without those of its priors."""
    return [weight for weight in traversal.get_network_weights(model) if weight.trainable]


def _get_example_shapes(x: Nest) -> list[tuple]:
    return [tuple(leaf.shape[1:]) for leaf in flatten_non_none(x)]
