"""A model as a pure function of its inputs and weights."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_bayesreg._backend import backend
from keras_bayesreg._model import hooks, keras_internals, traversal
from keras_bayesreg._model.batch_statistics import freeze_statistics
from keras_bayesreg._model.input_specs import get_input_specs
from keras_bayesreg._model.scopes import VariableOverrides, make_stateless_scope
from keras_bayesreg._model.wrapper import apply_preprocessor, unwrap_model
from keras_bayesreg._types import Nest, Tensor

_SATURATING_ACTIVATIONS = (keras.activations.sigmoid, keras.activations.softmax)


class ModelOutput(NamedTuple):
    """One output of a forward pass.

    Attributes:
        value: The output tensor.
        activation: The sigmoid or softmax that produced `value`, if any.
        logits: The input of `activation`, which a saturated probability cannot recover.
        axis: The axis of the softmax.
    """

    value: Tensor
    activation: Callable | None = None
    logits: Tensor = None
    axis: int = -1


class StatelessModel:
    """Runs a model as `predict` or `fit` would, without updating its variables.

    After `record_pass`, each call reuses the dropout masks and batch statistics of that pass. The
    statistics are constant in the input, since a penalty on one example must not be offset by the
    others, but they keep their dependence on the weights.

    Attributes:
        output_structure: The nest of the outputs, with flat indices as leaves. A pass sets it.
    """

    def __init__(self, model: keras.Model, training: bool = False) -> None:
        self.model, self.training = model, training
        self.output_structure: Nest = None
        self._recorded_state: list[tuple[keras.Variable, Tensor]] = []
        self._rewind_rng: Callable = contextlib.nullcontext
        self._frozen_calls: dict[keras.Layer, list[Callable]] = collections.defaultdict(list)

    @functools.cached_property
    def layers(self) -> list[keras.Layer]:
        return traversal.list_layers(self.model)

    def __call__(self, x: Nest, overrides: VariableOverrides = ()) -> list[ModelOutput]:
        """Return the flattened outputs, with `overrides` replacing some variables' values.

        After `record_pass`, `x` corresponds to a prefix of the recorded batch.
        """
        queues = {layer: iter(calls) for layer, calls in self._frozen_calls.items()}

        def replay_call(layer: keras.Layer, call: Callable, inputs: Tensor, **_: Any) -> Tensor:
            return next(queues[layer])(call, inputs)

        # cuDNN's kernels have no second derivative.
        rnns = [c for c in self.layers if "use_cudnn" in keras_internals.get_attributes(c)]
        with (
            self._rewind_rng(),
            make_stateless_scope(self.model, [*self._recorded_state, *overrides]),
            self._disable_rematerialization(),
            hooks.override_attributes((layer, "use_cudnn", False) for layer in rnns),
            self._disable_float8(),
            hooks.intercept_calls(queues, replay_call),
        ):
            return self.run_in_scope(x)

    def record_pass(self, x: Nest) -> list[ModelOutput]:
        """Run an ordinary forward pass, with its state updates, for later calls to replay."""
        self._recorded_state = [(v, ops.copy(v.value)) for v in self.model.non_trainable_variables]
        self._rewind_rng = backend.checkpoint_rng()
        batch_norms = [
            layer
            for layer in (self.layers if self.training else ())
            if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
        ]

        def record_call(layer: keras.Layer, call: Callable, inputs: Tensor, **kwargs: Any) -> Any:
            self._frozen_calls[layer].append(freeze_statistics(layer, call, inputs, kwargs))
            return call(inputs, **kwargs)

        with (
            self._disable_rematerialization() if batch_norms else contextlib.nullcontext(),
            hooks.intercept_calls(batch_norms, record_call),
        ):
            return self.run_in_scope(x)

    def run_in_scope(self, x: Nest) -> list[ModelOutput]:
        """Run a forward pass in the caller's variable scope, and capture each output's logits."""
        captured: list[ModelOutput] = []

        def capture_logits(
            activation: Callable, fn: Callable, axis: int, inputs: Tensor, *args: Any, **kwargs: Any
        ) -> Tensor:
            captured.append(ModelOutput(fn(inputs, *args, **kwargs), activation, inputs, axis))
            return captured[-1].value

        overrides = []
        for layer in self.layers:
            activation = keras_internals.get_attributes(layer).get("activation")
            if isinstance(layer, keras.layers.Softmax):
                call = hooks.resolve_attribute(layer, "call")
                hook = functools.partial(
                    capture_logits, keras.activations.softmax, call, layer.axis
                )
                overrides.append((layer, "call", hook))
            elif any(activation is fn for fn in _SATURATING_ACTIVATIONS):
                hook = functools.partial(capture_logits, layer.activation, layer.activation, -1)
                overrides.append((layer, "activation", hook))
        with hooks.override_attributes(overrides):
            outputs = self.model(apply_preprocessor(self.model, x), training=self.training)
        return [
            next((c for c in captured if c.value is y.value), y)
            for y in self.flatten_outputs(outputs)
        ]

    def run_symbolically(self) -> list[ModelOutput]:
        """Return the outputs as placeholders, or an empty list if their shapes are unknown."""
        model = unwrap_model(self.model)
        if not model.built or (inputs := get_input_specs(model)) is None:
            return []
        if isinstance(model, keras.Sequential) and hasattr(model, "outputs"):
            is_single = len(model.outputs) == 1
            return self.flatten_outputs(model.outputs[0] if is_single else model.layers[-1].output)
        if getattr(model, "outputs", None):
            return self.flatten_outputs(model.output)
        try:
            return self.flatten_outputs(model.compute_output_spec(inputs))
        except RuntimeError, TypeError, ValueError:  # A subclassed model records no input dtypes.
            return []

    def pack_outputs(self, values: Iterable[Any]) -> Nest:
        """Arrange one value for each output in the structure of the model's outputs."""
        return keras.tree.pack_sequence_as(self.output_structure, list(values))

    def match_outputs(self, values: Nest) -> list[Any]:
        """Match losses, targets or weights to the flattened outputs, as `compile` and `fit` do."""
        paths = [path for path, _ in keras.tree.flatten_with_path(self.output_structure)]
        if not keras.tree.is_nested(values):
            return [values] * len(paths)
        if isinstance(values, dict) and not isinstance(self.output_structure, dict):
            return [values.get(name) for name in self.model.output_names]
        if isinstance(values, dict):
            values_by_path = dict(keras.tree.flatten_with_path(values))
            return [values_by_path.get(path) for path in paths]
        return keras.tree.flatten(values)

    def flatten_outputs(self, outputs: Nest) -> list[ModelOutput]:
        values = keras.tree.flatten(outputs)
        self.output_structure = keras.tree.pack_sequence_as(outputs, list(range(len(values))))
        return [ModelOutput(value) for value in values]

    def _disable_float8(self) -> contextlib.AbstractContextManager:
        """Run float8 layers unquantized.

        Keras updates their scaling state through a custom gradient, so each further pass would add
        to that update.
        """
        return hooks.override_attributes(
            (layer, "quantized_call", lambda *args, c=layer, **kwargs: c.call(*args, **kwargs))
            for layer in self.layers
            if layer.quantization_mode == "float8"
        )

    def _disable_rematerialization(self) -> contextlib.AbstractContextManager:
        """Suspend `RematScope`, which would rerun a layer after its overrides have ended."""
        return hooks.override_attributes(
            (layer, "rematerialized_call", lambda call, *_, **__: call) for layer in self.layers
        )
