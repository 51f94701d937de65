"""A Functional or Sequential model as a flat list of calls, which can be replayed."""

import dataclasses
import inspect
from collections.abc import Callable, Container
from typing import Any

import keras

from keras_bayesreg._backend import backend
from keras_bayesreg._model import traversal
from keras_bayesreg._types import Nest, Shape, Tensor

# What eager or symbolic code raises for a shape, or for a placeholder, that it does not support.
CALL_ERRORS: tuple[type[Exception], ...] = (
    ValueError,
    TypeError,
    RuntimeError,
    IndexError,
    AttributeError,
    AssertionError,
    *backend.SHAPE_ERRORS,
)


@dataclasses.dataclass(eq=False)
class Node:
    """One call of a layer or an operation, on placeholders."""

    operation: Any
    args: tuple
    kwargs: dict
    result: Nest

    @property
    def inputs(self) -> list[Tensor]:
        return _find_placeholders((self.args, self.kwargs))

    @property
    def outputs(self) -> list[Tensor]:
        return _find_placeholders(self.result)

    def __call__(self, inputs: list[Tensor], operation: Any = None) -> Nest:
        """Repeat the call on `inputs`, with `operation` in place of its own if one is passed."""
        args, kwargs = _replace_placeholders((self.args, self.kwargs), inputs)
        return (operation or self.operation)(*args, **kwargs)


class Graph:
    """The calls of a model in topological order, with nested models and composite layers inlined.

    The constructor calls the model's layers on new placeholders and renames those whose names
    collide, so `model` must be a clone of the user's.

    Args:
        model: A model for which `is_functional` holds.
        opaque_layers: Layers that are not inlined. With None, none are inlined.
    """

    def __init__(
        self, model: keras.Model, opaque_layers: Container[keras.Layer] | None = ()
    ) -> None:
        self.nodes: list[Node] = []
        self._opaque_layers = opaque_layers
        self._has_masks = bool(traversal.find_masking_layers(model))
        self._operations_by_name: dict[str, Any] = {x.name: x for x in model.inputs}
        if isinstance(model, keras.Sequential):
            model = keras.Model(model.inputs[0], model.outputs[0])
        clone = keras.models.clone_model(
            keras.Model(model.input, model.output),
            clone_function=lambda operation: operation,
            call_function=self._record_call,
        )
        self.inputs, self.outputs, self.output_names = clone.input, clone.output, model.output_names

    def run(self, x: Nest, call_node: Callable = Node.__call__) -> tuple[Nest, dict[int, Tensor]]:
        """Return the outputs for `x`, and every tensor by the id of its placeholder.

        `call_node(node, inputs)` performs each call.
        """
        input_ids = map(id, _find_placeholders(self.inputs))
        values = dict(zip(input_ids, keras.tree.flatten(x), strict=True))
        for node in self.nodes:
            result = call_node(node, [values[id(tensor)] for tensor in node.inputs])
            pairs = zip(*map(keras.tree.flatten, (node.result, result)), strict=True)
            values.update((id(placeholder), value) for placeholder, value in pairs)
        return keras.tree.map_structure(lambda y: values[id(y)], self.outputs), values

    def _record_call(self, operation: Any, *args: Any, **kwargs: Any) -> Nest:
        if self._opaque_layers is not None and operation not in self._opaque_layers:
            if is_functional(operation) and len(args) == 1 and not _find_placeholders(kwargs):
                return self._inline_model(operation, args[0], kwargs.get("training"))
            if body := _trace_composite_layer(operation, args, kwargs):
                return self._inline_layer(operation, body, args, kwargs)
        while self._operations_by_name.setdefault(operation.name, operation) is not operation:
            operation.name += "_"
        self.nodes.append(Node(operation, args, kwargs, operation(*args, **kwargs)))
        return self.nodes[-1].result

    def _inline_model(self, model: keras.Model, x: Nest, training: bool | None) -> Nest:
        def record_node(node: Node, inputs: list[Tensor]) -> Nest:
            args, kwargs = _replace_placeholders((node.args, node.kwargs), inputs)
            parameters = inspect.signature(node.operation.call).parameters
            if training is not None and "training" in parameters and kwargs.get("training") is None:
                kwargs["training"] = training
            return self._record_call(node.operation, *args, **kwargs)

        return Graph(model, None).run(x, record_node)[0]

    def _inline_layer(
        self, layer: keras.Layer, body: keras.Model, args: tuple, kwargs: dict
    ) -> Nest:
        for child in traversal.get_children(layer):
            child.name = f"{layer.name}_{child.name.removeprefix(f'{layer.name}_')}"
        inputs = _find_placeholders((args, kwargs))
        if not (self._has_masks and layer.supports_masking and len(body.outputs) == 1):
            return self._inline_model(body, inputs, kwargs.get("training"))
        # Operators such as `+` drop a mask, and `MultiHeadAttention` deletes that of its input.
        x, options = inputs[0], {"dtype": layer.dtype_policy.name}
        inputs[0] = self._record_call(CopyMask(name=f"{layer.name}_input", **options), [x, x])
        y = self._inline_model(body, inputs, kwargs.get("training"))
        return self._record_call(CopyMask(name=f"{layer.name}_output", **options), [y, x])


@keras.saving.register_keras_serializable("keras_bayesreg")
class CopyMask(keras.Layer):
    """Returns a copy of its first input, with the Keras mask of its second."""

    def call(self, inputs: list[Tensor]) -> Tensor:
        return 1 * inputs[0]

    def compute_mask(self, inputs: list[Tensor], mask: list[Tensor] | None = None) -> Tensor:
        return mask and mask[1]

    def compute_output_shape(self, input_shapes: list[Shape]) -> Shape:
        return input_shapes[0]


def is_functional(model: Any) -> bool:
    """Return whether `model` is a graph of layers, as opposed to having its own `call`."""
    is_model = isinstance(model, keras.Model) and bool(getattr(model, "inputs", None))
    return is_model and type(model).call.__module__.startswith("keras.")


def _trace_composite_layer(layer: Any, args: tuple, kwargs: dict) -> keras.Model | None:
    """Return the `call` of a layer whose weights are all in sublayers as a model, if it has one.

    KerasHub's `TransformerEncoder` is such a layer. Code that needs concrete shapes is not.
    """
    if not isinstance(layer, keras.Layer) or type(layer).call.__module__.startswith("keras."):
        return None
    if traversal.get_own_weights(layer) or not any(w.name == "kernel" for w in layer.weights):
        return None
    has_own_mask = type(layer).compute_mask is not keras.Layer.compute_mask
    if has_own_mask or traversal.find_masking_layers(layer):
        return None
    inputs = [
        keras.Input(batch_shape=x.shape, dtype=x.dtype) for x in _find_placeholders((args, kwargs))
    ]
    args, kwargs = _replace_placeholders((args, kwargs), inputs)
    try:
        return keras.Model(inputs, layer.call(*args, **kwargs))
    except CALL_ERRORS:
        return None


def _find_placeholders(nest: Nest) -> list[Tensor]:
    return [leaf for leaf in keras.tree.flatten(nest) if isinstance(leaf, keras.KerasTensor)]


def _replace_placeholders(nest: Nest, tensors: list[Tensor]) -> Nest:
    remaining = iter(tensors)
    leaves = keras.tree.flatten(nest)
    leaves = [next(remaining) if isinstance(x, keras.KerasTensor) else x for x in leaves]
    return keras.tree.pack_sequence_as(nest, leaves)
