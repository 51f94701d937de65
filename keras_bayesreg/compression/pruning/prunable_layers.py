"""How each supported layer with weights loses units. A new layer type is one class here."""

from typing import Any, ClassVar

import keras
import numpy as np
from keras import layers

from keras_bayesreg._model import traversal
from keras_bayesreg._types import Config, Shape
from keras_bayesreg.compression.pruning.channel_maps import is_elementwise
from keras_bayesreg.compression.pruning.unit_registry import UnitRegistry

type UnitsByDimension = dict[str, np.ndarray]


class PrunableLayer:
    """Describes a layer in terms of named dimensions, such as "inputs", "outputs" and "heads".

    Attributes:
        layer_types: The exact classes that it describes. A subclass may compute something else.
        cost_dimensions: The layer's multiply-adds are proportional to the product of their sizes.
        gated_dimension: The dimension over which the layer sums, or None if it mixes no units.
            Zeroing an index of it is equivalent to removing that index.
    """

    layer_types: ClassVar[tuple[type, ...]]
    cost_dimensions: ClassVar[tuple[str, ...]] = ()
    gated_dimension: ClassVar[str | None] = None

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def is_supported(self, input_shapes: list[Shape]) -> bool:
        """Return whether this call of the layer can be pruned."""
        return getattr(self.layer, "data_format", None) != "channels_first"

    def assign_units(self, inputs: list[np.ndarray], registry: UnitRegistry) -> UnitsByDimension:
        """Return the unit ids along each dimension, given those of the channels of each input."""
        raise NotImplementedError

    def get_weight_axes(self, weight_name: str) -> dict[int, str]:
        """Return the dimension of each axis of a weight that shrinks. See `name_weights`."""
        raise NotImplementedError

    def get_config_updates(self, sizes: dict[str, int]) -> Config:
        """Return the constructor arguments that change for dimensions of these `sizes`."""
        return {}

    def get_gated_input(self) -> tuple[keras.Layer, int]:
        """Return the layer whose input has `gated_dimension`, and the axis of that input."""
        return self.layer, -1

    def find_connections(self) -> np.ndarray:
        """Return whether a non-zero weight links each index of `gated_dimension` to each output."""
        raise NotImplementedError


class PrunableLinear(PrunableLayer):
    """A dense layer or a convolution. All groups of a convolution lose the same indices."""

    layer_types: ClassVar[tuple[type, ...]] = (
        layers.Dense,
        layers.Conv1D,
        layers.Conv2D,
        layers.Conv3D,
    )
    cost_dimensions = ("inputs", "outputs")
    gated_dimension = "inputs"

    @property
    def num_groups(self) -> int:
        return getattr(self.layer, "groups", 1)

    @property
    def width_argument(self) -> str:
        return "units" if isinstance(self.layer, layers.Dense) else "filters"

    def assign_units(self, inputs: list[np.ndarray], registry: UnitRegistry) -> UnitsByDimension:
        width = getattr(self.layer, self.width_argument)
        outputs = registry.create_units(width, is_fixed=not is_elementwise(self.layer.activation))
        input_groups = np.split(inputs[0], self.num_groups)
        registry.tie_units(*input_groups)
        registry.tie_units(*np.split(outputs, self.num_groups))
        group_inputs = {"group_inputs": input_groups[0]} if self.num_groups > 1 else {}
        return {"inputs": inputs[0], "outputs": outputs, **group_inputs}

    def get_weight_axes(self, weight_name: str) -> dict[int, str]:
        inputs = "group_inputs" if self.num_groups > 1 else "inputs"
        return {-2: inputs, -1: "outputs"} if weight_name == "kernel" else {-1: "outputs"}

    def get_config_updates(self, sizes: dict[str, int]) -> Config:
        return {self.width_argument: sizes["outputs"]}

    def find_connections(self) -> np.ndarray:
        # A group is given the links of all groups, which tied units make equivalent.
        return np.tile(_find_nonzero_pairs(self.layer.kernel), (self.num_groups, 1))


class PrunableTransposedConvolution(PrunableLinear):
    layer_types = (layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose)

    def get_weight_axes(self, weight_name: str) -> dict[int, str]:
        return {-2: "outputs", -1: "inputs"} if weight_name == "kernel" else {-1: "outputs"}

    def find_connections(self) -> np.ndarray:
        return _find_nonzero_pairs(self.layer.kernel).T


class PrunableDepthwiseConvolution(PrunableLayer):
    layer_types = (layers.DepthwiseConv1D, layers.DepthwiseConv2D)
    cost_dimensions = ("inputs",)

    def is_supported(self, input_shapes: list[Shape]) -> bool:
        return super().is_supported(input_shapes) and is_elementwise(self.layer.activation)

    def assign_units(self, inputs: list[np.ndarray], registry: UnitRegistry) -> UnitsByDimension:
        return {"inputs": inputs[0], "outputs": np.repeat(inputs[0], self.layer.depth_multiplier)}

    def get_weight_axes(self, weight_name: str) -> dict[int, str]:
        return {-2: "inputs"} if weight_name == "kernel" else {-1: "outputs"}


class PrunableBatchNormalization(PrunableLayer):
    layer_types = (layers.BatchNormalization,)

    def is_supported(self, input_shapes: list[Shape]) -> bool:
        return len(input_shapes) == 1 and self.layer.axis in (-1, len(input_shapes[0]) - 1)

    def assign_units(self, inputs: list[np.ndarray], registry: UnitRegistry) -> UnitsByDimension:
        return {"outputs": inputs[0]}

    def get_weight_axes(self, weight_name: str) -> dict[int, str]:
        return {-1: "outputs"}


class PrunableAttention(PrunableLayer):
    """Multi-head attention, which loses whole heads. Its inputs and outputs keep their widths."""

    layer_types = (layers.MultiHeadAttention,)
    cost_dimensions = ("heads",)
    gated_dimension = "heads"

    def assign_units(self, inputs: list[np.ndarray], registry: UnitRegistry) -> UnitsByDimension:
        registry.fix_units(*inputs)
        outputs = registry.create_units(self.layer.output_dense.kernel.shape[-1], is_fixed=True)
        return {"heads": registry.create_units(self.layer.num_heads), "outputs": outputs}

    def get_weight_axes(self, weight_name: str) -> dict[int, str]:
        if weight_name.startswith(self.layer.output_dense.name):
            return {0: "heads"} if weight_name.endswith("kernel") else {}
        return {-2: "heads"}

    def get_config_updates(self, sizes: dict[str, int]) -> Config:
        return {"num_heads": sizes["heads"]}

    def get_gated_input(self) -> tuple[keras.Layer, int]:
        return self.layer.output_dense, -2

    def find_connections(self) -> np.ndarray:
        kernel = keras.ops.convert_to_numpy(self.layer.output_dense.kernel)
        return _find_nonzero_pairs(np.moveaxis(kernel, 0, -2))


_PRUNABLE_TYPES = (
    PrunableLinear,
    PrunableTransposedConvolution,
    PrunableDepthwiseConvolution,
    PrunableBatchNormalization,
    PrunableAttention,
)


def describe_layer(layer: Any) -> PrunableLayer | None:
    """Return the description of `layer`, or None if its type is unsupported or it is quantized."""
    for prunable_type in _PRUNABLE_TYPES:
        if type(layer) in prunable_type.layer_types:
            is_quantized = any(sub.quantization_mode for sub in traversal.list_layers(layer))
            return None if is_quantized else prunable_type(layer)
    return None


def name_weights(layer: keras.Layer) -> dict[str, keras.Variable]:
    """Return the weights of `layer` by name, such as "kernel", or "query/kernel" in a sublayer."""
    return {
        weight.name if owner is layer else f"{owner.name}/{weight.name}": weight
        for owner in traversal.list_layers(layer)
        for weight in traversal.get_own_weights(owner)
    }


def _find_nonzero_pairs(kernel: Any) -> np.ndarray:
    """Reduce a kernel to its last two axes: whether any weight of each pair is non-zero."""
    return (keras.ops.convert_to_numpy(kernel) != 0).reshape(-1, *kernel.shape[-2:]).any(axis=0)
