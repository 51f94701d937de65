"""One output of a forward pass, and conversions between its probabilities and logits."""

import dataclasses
import math

import keras
from keras import ops

from keras_bayesreg._model.stateless import ModelOutput
from keras_bayesreg._types import Tensor
from keras_bayesreg._utils.tensor_ops import cast_like, upcast_to_float32
from keras_bayesreg.losses.masking import apply_sequence_mask
from keras_bayesreg.losses.output_spec import OutputSpec


@dataclasses.dataclass(frozen=True)
class OutputHead:
    """The tensors of one output, with the `OutputSpec` that interprets them."""

    output: ModelOutput
    spec: OutputSpec

    @property
    def y(self) -> Tensor:
        return self.output.value

    @property
    def scores(self) -> Tensor:
        """The logits of an output that holds probabilities, and any other output as it is."""
        if self.output.activation:
            return self.output.logits
        return self.get_likelihood_input(use_logits=False) if self.spec.label_family else self.y

    def get_likelihood_input(self, use_logits: bool) -> Tensor:
        """Return z in p(t | z): the captured logits, or `y` through the inverse activation."""
        assert self.spec.likelihood is not None
        y = upcast_to_float32(self.output.logits if use_logits else self.y)
        if use_logits or self.spec.loss_options.get("from_logits"):
            return y
        return self.spec.likelihood.invert_activation(y)

    def activate_scores(self, scores: Tensor) -> Tensor:
        """Return the `y` that corresponds to these `scores`."""
        spec = self.spec
        if not spec.label_family or (spec.loss_options.get("from_logits") and not spec.activation):
            return scores
        if spec.is_categorical:
            return keras.activations.softmax(scores, spec.channel_axis)
        return spec.label_family.apply_activation(scores)

    def center_logits(self, delta: Tensor, assume_softmax: bool = False) -> Tensor:
        """Subtract from a change of logits its mean over the classes, which a softmax ignores.

        With `assume_softmax`, an output of several channels with no `label_family` is centered too.
        """
        if self.spec.is_categorical:
            return delta - ops.mean(delta, self.spec.channel_axis, keepdims=True)
        has_channels = self.spec.shape[1:][-1:] not in ((), (1,))
        if assume_softmax and has_channels and not self.spec.label_family:
            return delta - ops.mean(delta, -1, keepdims=True)
        return delta

    def count_positions(self) -> Tensor:
        """Return the mean number of unmasked steps or pixels in an example."""
        shape = ops.shape(self.y)
        other_axes = 0, self.spec.channel_axis % len(shape)
        num_positions = math.prod(n for axis, n in enumerate(shape) if axis not in other_axes)
        unmasked_fraction = ops.mean(apply_sequence_mask(ops.ones_like(self.y, "float32"), self.y))
        return unmasked_fraction * cast_like(num_positions, unmasked_fraction)
