"""Reading from a model's loss and last layer whether an output's entries share a unit."""

import keras

from keras_bayesreg._export.comparison import Arrays, OutputUnits
from keras_bayesreg._export.serving import ServingModel, join_path
from keras_bayesreg._model.stateless import StatelessModel
from keras_bayesreg._types import Nest
from keras_bayesreg.losses.compile_config import CompiledLossConfig

_FEATURE_LAYERS = (
    keras.layers.BatchNormalization,
    keras.layers.LayerNormalization,
    keras.layers.UnitNormalization,
    keras.layers.GlobalAveragePooling1D,
    keras.layers.GlobalAveragePooling2D,
    keras.layers.GlobalAveragePooling3D,
    keras.layers.GlobalMaxPooling1D,
    keras.layers.GlobalMaxPooling2D,
    keras.layers.GlobalMaxPooling3D,
    keras.layers.MaxPooling1D,
    keras.layers.MaxPooling2D,
)
# These end both hidden blocks and regression heads, so the layer before them decides.
_PASS_THROUGH_LAYERS = (
    keras.layers.Activation,
    keras.layers.Add,
    keras.layers.Dropout,
    keras.layers.Flatten,
    keras.layers.ReLU,
    keras.layers.Reshape,
)


def resolve_output_units(
    serving: ServingModel, batch: Arrays, num_outputs: int
) -> list[OutputUnits]:
    """Return the name and normalization of each flattened output of `serving`.

    Class scores and hidden features share a unit. Any other output has one for each target.
    """
    x, *other_arguments = serving.pack_arguments(batch)
    if other_arguments:  # Such a model cannot be compiled or traversed.
        return [OutputUnits(str(index)) for index in range(num_outputs)]
    network, stateless = serving.network, StatelessModel(serving.network)
    heads = CompiledLossConfig(getattr(network, "loss", None)).make_heads(stateless, stateless(x))
    specs = [head.spec for head in heads]
    if serving.is_posterior:
        is_classifier = any(spec.is_classifier for spec in specs)
        names = _name_outputs(serving.model, serving.model.output)
        return [OutputUnits(name, is_shared=is_classifier) for name in names]
    is_features = not any(spec.loss for spec in specs) and _ends_in_features(network)
    return [
        OutputUnits(name, spec.channel_axis, spec.is_classifier or is_features)
        for name, spec in zip(
            _name_outputs(network, stateless.output_structure), specs, strict=True
        )
    ]


def _name_outputs(model: keras.Model, structure: Nest) -> list[str]:
    """Return each output's key, or else the name of its layer, or else its index."""
    paths = [path for path, _ in keras.tree.flatten_with_path(structure)]
    is_sequential = isinstance(model, keras.Sequential)
    names = [model.layers[-1].name] if is_sequential else getattr(model, "output_names", [])
    if len(names) == len(paths) and not isinstance(structure, dict):
        return names
    return [join_path(path) or "0" for path in paths]


def _ends_in_features(layer: keras.Layer) -> bool:
    """Return whether `layer` returns hidden features, of which some may be nearly constant."""
    if isinstance(layer, keras.Model):
        if hasattr(layer, "default_lora_layer_names"):  # A KerasHub backbone.
            return True
        layers = [child for child in layer.layers if not isinstance(child, _PASS_THROUGH_LAYERS)]
        has_one_output = len(getattr(layer, "outputs", None) or ()) == 1
        return has_one_output and bool(layers) and _ends_in_features(layers[-1])
    return isinstance(layer, _FEATURE_LAYERS) or type(layer).__name__.startswith("Transformer")
