"""The original network, as the source of distillation inputs and targets.

Source: Hinton, Vinyals and Dean, 2015; Beyer et al., 2022.
"""

from collections.abc import Iterable, Sequence

import keras
import numpy as np
from keras import layers, ops

from keras_bayesreg._data import arrays
from keras_bayesreg._model import cloning, traversal
from keras_bayesreg._model.input_specs import align_inputs
from keras_bayesreg._model.scopes import make_stateless_scope
from keras_bayesreg._model.stateless import StatelessModel
from keras_bayesreg._model.wrapper import ModelWrapper, apply_preprocessor, unwrap_model
from keras_bayesreg._types import Nest, Tensor
from keras_bayesreg._utils.tensor_ops import (
    append_axes,
    cast_like,
    convert_to_float,
    flatten_non_none,
    is_float,
    map_non_none,
)
from keras_bayesreg.compression.distillation import divergences
from keras_bayesreg.compression.distillation.config import CONFIG
from keras_bayesreg.compression.distillation.data import preprocess_inputs
from keras_bayesreg.losses.compile_config import CompiledLossConfig
from keras_bayesreg.losses.output_head import OutputHead
from keras_bayesreg.penalties.transformed_inputs import TransformedInputs

_LOOKUP_TYPES = (layers.Embedding, layers.CategoryEncoding, layers.IntegerLookup, layers.Hashing)


class Teacher:
    """A frozen clone of `model` that generates distillation inputs and computes the loss.

    Args:
        model: A compiled model. If it is a `TangentPropModel`, half of each batch is transformed.
        sample_inputs: Batches of its inputs, on which the scale of each output is measured.
        keep: The names of the layers that no student may change.

    Attributes:
        network: The clone, without a preprocessor. Students run it with other weights.
        kept_layers: The layers of `network` that `keep` names, and their sublayers.
        frozen_layers: Those that are not trainable in `model`.
        sample_inputs: The batches, as `network` takes them.
    """

    def __init__(
        self, model: keras.Model, sample_inputs: list[Nest], keep: Sequence[str] = ()
    ) -> None:
        self._clone = cloning.clone_model(unwrap_model(model))
        self._loss_config = CompiledLossConfig(model.loss)
        self.network = strip_preprocessor(self._clone)
        self.transform = map_non_none(_clone_transform, _find_transform(model))
        all_layers = traversal.list_layers(self.network)
        self.kept_layers = _find_kept_layers(all_layers, keep)
        self.frozen_layers = [layer for layer in all_layers if not layer.trainable]
        self._fixed_weight_ids = _freeze_weights(self.network, self.kept_layers)

        # Text is tokenized in the input pipeline. Images are preprocessed after the transform.
        self._has_text = any(x.dtype.kind in "OSU" for x in flatten_non_none(sample_inputs[0]))
        self.sample_inputs = [preprocess_inputs(self._clone, x) for x in sample_inputs]
        self._is_mixed = _find_continuous_inputs(self.network, self.sample_inputs[0])
        has_batch_norm = any(isinstance(layer, layers.BatchNormalization) for layer in all_layers)
        self._mixup_power = CONFIG.batch_norm_mixup_power if has_batch_norm else 1
        passes = [self.compute_targets(arrays.convert_to_tensors(x)) for x in self.sample_inputs]
        outputs = list(zip(*passes, strict=True))
        self._is_pooled = _find_open_outputs(self.network, outputs)
        self._channel_weights = list(
            map(divergences.compute_channel_weights, outputs, self._is_pooled)
        )
        if self.transform is not None:  # Builds the transforms.
            self.generate_inputs(arrays.convert_to_tensors(self.tokenize_text(sample_inputs[0])))

    def is_learnable(self, weight: keras.Variable) -> bool:
        """Return whether a student trains `weight` by gradient. That includes frozen kernels."""
        return id(weight) not in self._fixed_weight_ids and not weight.name.startswith("moving_")

    def tokenize_text(self, x: Nest) -> Nest:
        return preprocess_inputs(self._clone, x) if self._has_text else x

    def generate_inputs(self, x: Nest) -> Nest:
        """Return inputs for `network` near the batch `x`, a result of `tokenize_text`."""
        if self.transform is not None:
            inputs = TransformedInputs(x, self.transform, self._clone)
            is_odd = ops.arange(inputs.batch_size)[:, None] % 2
            x = inputs.apply_transforms(
                [xi * cast_like(is_odd, xi) for xi in inputs.sample_parameters()]
            )
        x = x if self._has_text else apply_preprocessor(self._clone, x)
        pairs = zip(keras.tree.flatten(x), self._is_mixed, strict=True)
        mixed = [
            _mix_examples(leaf, self._mixup_power) if is_mixed else leaf for leaf, is_mixed in pairs
        ]
        return keras.tree.pack_sequence_as(x, mixed)

    def compute_targets(self, x: Nest) -> list[OutputHead]:
        with make_stateless_scope(self.network):
            return self.compute_heads(self.network, x)

    def compute_heads(self, network: keras.Model, x: Nest) -> list[OutputHead]:
        """Run `network` in inference mode, in the caller's variable scope."""
        stateless = StatelessModel(network)
        return self._loss_config.make_heads(stateless, stateless.run_in_scope(x))

    def compute_losses(self, targets: list[OutputHead], heads: list[OutputHead]) -> Tensor:
        """Return each example's loss: 0 for the teacher's outputs, and about 1 for a constant."""
        losses = []
        for target, head, weights in zip(targets, heads, self._channel_weights, strict=True):
            terms = divergences.compute_divergences(target, head.scores)
            losses.append(ops.sum(terms * cast_like(weights, terms), axis=1))
        return sum(losses) / len(losses)

    def compute_agreement(
        self, network: keras.Model, batches: Iterable[Nest]
    ) -> tuple[float, list[np.ndarray]]:
        """Return the agreement of `network` with the teacher, overall and by output and channel."""
        statistics = []
        for x in batches:
            x = arrays.convert_to_tensors(preprocess_inputs(self._clone, x))
            with make_stateless_scope(network):
                targets, heads = self.compute_targets(x), self.compute_heads(network, x)
            pairs = zip(
                map(divergences.count_agreement, targets, heads), self._is_pooled, strict=True
            )
            statistics.append(
                [s.sum(1, keepdims=True) if is_pooled else s for s, is_pooled in pairs]
            )
        totals = [np.sum(counts, axis=0) for counts in zip(*statistics, strict=True)]
        overall, by_channel = zip(*map(divergences.compute_agreement, targets, totals), strict=True)
        return float(np.mean(overall)), list(by_channel)


def strip_preprocessor(model: keras.Model) -> keras.Model:
    """Return the network of a KerasHub task, which shares its layers, or else `model` itself."""
    is_task = hasattr(model, "preprocess_samples")
    return keras.Model(model.input, model.output, name=model.name) if is_task else model


def _freeze_weights(network: keras.Model, kept_layers: list[keras.Layer]) -> set[int]:
    """Freeze the variables but not the layers, and return the ids of those that cannot be learned.

    A frozen `BatchNormalization` layer would ignore `training=True`.
    """
    network.trainable = True
    fixed_ids = {id(weight) for layer in kept_layers for weight in layer.weights}
    for weight in network.weights:
        if not (traversal.is_kernel(weight) or (weight.trainable and is_float(weight))):
            fixed_ids.add(id(weight))
        weight.trainable = False
    return fixed_ids


def _find_kept_layers(all_layers: list[keras.Layer], names: Sequence[str]) -> list[keras.Layer]:
    if unknown := set(names) - {layer.name for layer in all_layers}:
        raise ValueError(f"`keep` names {sorted(unknown)}, and the model has no such layer.")
    named = (layer for layer in all_layers if layer.name in names)
    return [sublayer for layer in named for sublayer in traversal.list_layers(layer)]


def _find_continuous_inputs(network: keras.Model, x: Nest) -> list[bool]:
    """Return whether mixup applies to each leaf of `x`: a float input, with no codes or padding."""
    has_lookup = any(isinstance(layer, _LOOKUP_TYPES) for layer in traversal.list_layers(network))
    leaves = keras.tree.flatten(x)
    if has_lookup or traversal.find_masking_layers(network):
        return [False] * len(leaves)
    if not getattr(network, "inputs", None):
        return [leaf is not None and leaf.dtype.kind == "f" for leaf in leaves]
    inputs = network.inputs[0] if isinstance(network, keras.Sequential) else network.input
    specs, indices = align_inputs(inputs, keras.tree.pack_sequence_as(x, list(range(len(leaves)))))
    float_indices = {index for spec, index in zip(specs, indices, strict=True) if is_float(spec)}
    return [leaf is not None and index in float_indices for index, leaf in enumerate(leaves)]


def _find_open_outputs(network: keras.Model, outputs: list[tuple[OutputHead, ...]]) -> list[bool]:
    """Return whether the channel axis of each output can vary, as that of (batch, steps) does."""
    specs = StatelessModel(network).run_symbolically() or [heads[0].output for heads in outputs]
    return [
        len(set(map(divergences.count_channels, heads))) > 1
        or (len(spec.value.shape) > 1 and spec.value.shape[heads[0].spec.channel_axis] is None)
        for spec, heads in zip(specs, outputs, strict=True)
    ]


def _mix_examples(x: Tensor, power: int) -> Tensor:
    """Apply mixup with the previous example, by a fraction that grows along the batch."""
    x, batch_size = convert_to_float(x), ops.shape(x)[0]
    positions = cast_like(ops.arange(batch_size), x) / cast_like(batch_size, x)
    fractions = append_axes(CONFIG.max_mixup_fraction * positions**power, len(x.shape))
    return x + fractions * (ops.roll(x, 1, axis=0) - x)


def _find_transform(model: keras.Model) -> Nest:
    if not isinstance(model, ModelWrapper):
        return None
    return model.transform if hasattr(model, "transform") else _find_transform(model.model)


def _clone_transform(transform: keras.Layer) -> keras.Layer:
    try:
        return cloning.clone_layer(transform)
    except NotImplementedError:  # A custom transform can train without a config.
        return transform
