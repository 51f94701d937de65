"""Reading a classifier's penultimate features and its probabilities."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_bayesreg._backend import backend
from keras_bayesreg._data import arrays
from keras_bayesreg._model import hooks, traversal
from keras_bayesreg._model.stateless import StatelessModel
from keras_bayesreg._types import Nest, Tensor
from keras_bayesreg._utils.layout import Layout
from keras_bayesreg._utils.tensor_ops import is_float, upcast_to_float32
from keras_bayesreg.losses.compile_config import CompiledLossConfig
from keras_bayesreg.losses.output_head import OutputHead
from keras_bayesreg.models.config import PROPAGATION
from keras_bayesreg.models.consistency import compute_probabilities


class FeatureExtractor:
    """Runs a network in inference mode, and returns `(features, probabilities)` for some outputs.

    An output's features are the input of its final layer: the last one with a weight matrix.

    Args:
        model: The network.
        loss_config: Its losses.
        output_indices: The flat indices of the outputs to read.
        batch_size: The size that every batch is padded to, so that one trace serves all.
    """

    def __init__(
        self,
        model: keras.Model,
        loss_config: CompiledLossConfig,
        output_indices: list[int],
        batch_size: int,
    ) -> None:
        self._model, self._loss_config = model, loss_config
        self._output_indices, self._batch_size = output_indices, batch_size
        self._final_layers: set[keras.Layer] = set()
        self._compiled_fn = backend.compile_inference(self._run_network)

    def __call__(self, groups: list[Nest]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the pair of each output, for the examples of all `groups` in order."""
        values, results = [variable.value for variable in self._model.variables], []
        for x in groups:
            num_examples = arrays.count_examples(x)
            for start in range(0, num_examples, self._batch_size):
                indices = np.minimum(start + np.arange(self._batch_size), num_examples - 1)
                batch = arrays.convert_to_tensors(arrays.slice_examples(x, indices))
                result = arrays.convert_to_arrays(self._compiled_fn(values, batch))
                results.append(arrays.slice_examples(result, slice(num_examples - start)))
        return arrays.concatenate_by_shape(results)[0]

    def has_constant_features(self, x: Nest) -> bool:
        """Return whether only the final layers train. A pass on an example of `x` finds those."""
        self([arrays.slice_examples(x, slice(1))])
        final_ids = {id(weight) for layer in self._final_layers for weight in layer.weights}
        weights = traversal.get_network_weights(self._model)
        return all(id(weight) in final_ids or not weight.trainable for weight in weights)

    def _run_network(self, values: list[Tensor], x: Nest) -> list[tuple[Tensor, Tensor]]:
        network, calls = StatelessModel(self._model), []

        def record_call(layer: keras.Layer, call: Callable, *args: Any, **kwargs: Any) -> Nest:
            y = call(*args, **kwargs)
            if args and ops.is_tensor(args[0]) and ops.is_tensor(y) and is_float(args[0]):
                calls.append((layer, args[0], y))
            return y

        # A tensor of a loop body cannot leave it.
        candidates = set(network.layers) - set(traversal.find_loop_layers(self._model))
        with hooks.intercept_calls(filter(_has_weight_matrix, candidates), record_call):
            outputs = network(x, zip(self._model.variables, values, strict=True))
        heads = self._loss_config.make_heads(network, outputs)
        return [self._read_output(heads[index], calls) for index in self._output_indices]

    def _read_output(self, head: OutputHead, calls: list[tuple]) -> tuple[Tensor, Tensor]:
        def rank_call(index: int) -> tuple[bool, bool, int]:
            y = calls[index][2]
            return y is head.y or y is head.scores, y.shape[-1] == head.y.shape[-1], index

        features = head.scores
        if calls:
            layer, features, _ = calls[max(range(len(calls)), key=rank_call)]
            self._final_layers.add(layer)
        probabilities = ops.reshape(compute_probabilities(head), (self._batch_size, -1))
        return _reduce_features(upcast_to_float32(features)), probabilities


def _has_weight_matrix(layer: keras.Layer) -> bool:
    return any(map(traversal.is_float_matrix, traversal.get_own_weights(layer)))


def _reduce_features(features: Tensor) -> Tensor:
    """Average over any positions, and hash to at most `max_features` columns with random signs."""
    if len(features.shape) > 2:
        channel_axis = Layout.from_data_format().channel_axis if len(features.shape) > 3 else -1
        features = ops.moveaxis(features, channel_axis, -1)
        features = ops.mean(features, tuple(range(1, len(features.shape) - 1)))
    features = ops.reshape(features, (features.shape[0], -1))
    size = features.shape[1]
    num_columns = min(size, PROPAGATION.max_features)
    signs = np.random.default_rng(0).choice([-1, 1], size).astype("float32")
    padded = ops.pad(ops.multiply(features, signs), [(0, 0), (0, -size % num_columns)])
    return ops.sum(ops.reshape(padded, (features.shape[0], -1, num_columns)), axis=1)
