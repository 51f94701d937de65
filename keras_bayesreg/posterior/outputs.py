"""The likelihood of each output of a compiled model, and its targets."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_bayesreg._data import arrays
from keras_bayesreg._model import traversal
from keras_bayesreg._model.input_specs import get_fixed_batch_size
from keras_bayesreg._model.stateless import ModelOutput, StatelessModel
from keras_bayesreg._types import Batch, Nest, Tensor
from keras_bayesreg._utils.tensor_ops import append_axes, cast_like, map_non_none, to_numpy
from keras_bayesreg.losses.compile_config import CompiledLossConfig
from keras_bayesreg.losses.gaussian import GaussianLikelihood, broadcast_precision
from keras_bayesreg.losses.likelihood import Likelihood
from keras_bayesreg.losses.loss_checks import detect_logits_input
from keras_bayesreg.losses.masking import apply_mask
from keras_bayesreg.losses.output_head import OutputHead
from keras_bayesreg.losses.output_spec import OutputSpec
from keras_bayesreg.regularizers.loss_scaling import compute_loss_scale


class LabeledOutput(NamedTuple):
    """One output of a batch: the likelihood's input z, the targets t, and weights shaped like t."""

    z: Tensor
    t: Tensor
    weights: Tensor


@dataclasses.dataclass
class OutputLikelihood:
    """One output.

    Attributes:
        spec: Its loss and its shape on the first example.
        compiled: The likelihood that the loss is or implies. It is only read.
        family: The same likelihood at a noise precision of 1.
        use_logits: Whether z is the input of the last activation, as opposed to the output.
    """

    spec: OutputSpec
    compiled: Likelihood
    family: Likelihood
    use_logits: bool

    @classmethod
    def from_head(cls, head: OutputHead) -> OutputLikelihood:
        spec = head.spec
        if spec.likelihood is None:
            raise ValueError(
                f"The loss {spec.loss!r} is no known likelihood. Compile each output with "
                "`kbr.losses.GaussianLikelihood` or another `kbr.losses.Likelihood`, with binary "
                "or categorical cross-entropy, or with the Poisson loss."
            )
        if (axis := spec.loss_options.get("axis", -1)) not in (-1, len(spec.shape) - 1):
            raise ValueError(f"The classes must lie on the last axis. Received: axis={axis}")
        family = spec.likelihood if spec.likelihood.precision is None else GaussianLikelihood(1.0)
        return cls(spec, spec.likelihood, family, detect_logits_input(head))

    @property
    def shape(self) -> tuple:
        """The shape of z for the first example."""
        return self.spec.shape[1:]

    @property
    def num_channels(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def has_noise_precision(self) -> bool:
        return self.family.precision is not None

    def get_compiled_precision(self) -> np.ndarray:
        """Return the loss's present β for each channel, or a single 1 for a family without one."""
        if not self.has_noise_precision:
            return np.ones(1)
        return broadcast_precision(np.atleast_1d(self.compiled.precision), self.num_channels)

    def attach_targets(self, z: Tensor, t: np.ndarray, weights: np.ndarray | None) -> LabeledOutput:
        """Validate and convert targets and sample weights. `ignore_class` gets a weight of 0."""
        is_ignored = None
        if (ignore_class := self.spec.loss_options.get("ignore_class")) is not None:
            is_ignored = t == ignore_class
            t = np.where(is_ignored, 0, t)
        targets = self.family.convert_targets(t, z)
        self.family.validate_targets(t, tuple(z.shape))
        shape, w = tuple(targets.shape), np.ones(len(t)) if weights is None else weights
        w = w.reshape(len(w)) if w.size == len(w) else w
        if w.shape != shape[: w.ndim] or w.min() < 0:
            raise ValueError(
                "`sample_weight` must hold one non-negative number for each example, step or "
                f"target. Received shape {w.shape} and minimum {w.min()}, for targets {shape}."
            )
        w = append_axes(w.astype("float64"), len(shape))
        if is_ignored is not None:
            w = w * ~is_ignored.reshape(*shape[:-1], 1)
        return LabeledOutput(z, targets, ops.broadcast_to(cast_like(w, z), shape))

    def compute_statistics(self, labeled: LabeledOutput) -> np.ndarray:
        """Return a batch's sufficient statistics, which add up over batches.

        For Gaussian noise, each channel has Σ w (z − t)², the number of targets, Σ ln w, Σ t and
        Σ t². Any other family has its negative log likelihood.
        """
        t, w = to_numpy(labeled.t), to_numpy(labeled.weights)
        if not self.has_noise_precision:
            terms = to_numpy(self.family.negative_log_prob(labeled.t, labeled.z))
            terms = terms + self.family.compute_log_normalizer(t)
            return np.sum(append_axes(terms, w.ndim) * w)
        is_counted = w > 0
        squared_errors, log_w = w * np.square(to_numpy(labeled.z) - t), np.log(w + ~is_counted)
        terms = np.stack([squared_errors, is_counted, log_w, is_counted * t, is_counted * t**2])
        return terms.reshape(5, -1, self.num_channels).sum(axis=1)

    def compute_log_likelihood(self, statistics: np.ndarray, beta: np.ndarray) -> float:
        """Return ln p(t | z) at the noise precision `beta`."""
        if not self.has_noise_precision:
            return -float(statistics)
        squared_error, count, log_w = statistics[:3]
        return float(np.sum(count * np.log(beta / math.tau) + log_w - beta * squared_error) / 2)


class ModelLikelihood:
    """A compiled model, as a sequence of `OutputLikelihood`s.

    Attributes:
        network: The model in inference mode.
        example: A few copies of the first example, as tensors.
        size: C, the number of entries of z over all outputs of that example.
        loss_scale: The factor on −ln p(t | z) in the compiled loss. Squared error counts as β = 1.
        prior_scale: The factor on a prior's `penalty` in the compiled loss.
    """

    def __init__(self, model: keras.Model, x: Nest) -> None:
        self.loss_config = CompiledLossConfig.from_model(model, "that is its likelihood")
        self.network = StatelessModel(model)
        x = arrays.slice_examples(x, np.zeros(get_fixed_batch_size(model) or 3, int))
        self.example = arrays.convert_to_tensors(x)
        heads = self.loss_config.make_heads(self.network, self.network(self.example))
        validate_finite_outputs([head.y for head in heads], x)
        self.outputs = list(map(OutputLikelihood.from_head, heads))
        self.size = sum(math.prod(output.shape) for output in self)
        scale = float(to_numpy(scale)) if (scale := compute_loss_scale(heads)) is not None else 0.0
        self.loss_scale = scale or heads[0].spec.likelihood_scale or 1.0
        self.prior_scale = scale or 1.0
        self._has_masks = bool(traversal.find_masking_layers(model))

    def __iter__(self) -> Iterator[OutputLikelihood]:
        return iter(self.outputs)

    def extract_latents(self, model_outputs: list[ModelOutput]) -> list[Tensor]:
        """Return the z of each output of a forward pass."""
        return [
            OutputHead(model_output, output.spec).get_likelihood_input(output.use_logits)
            for output, model_output in zip(self, model_outputs, strict=True)
        ]

    def flatten_latents(self, latents: list[Tensor]) -> Tensor:
        """Concatenate each output's z into shape (batch, C)."""
        for output, z in zip(self, latents, strict=True):
            if tuple(z.shape[1:]) != output.shape:
                raise ValueError(
                    f"Each example's output must have the shape of the first, {output.shape}. "
                    f"Received a batch of shape {tuple(z.shape)}. For outputs of any size, end the "
                    'model in a dense or convolutional layer and pass `weights="last_layer"`.'
                )
        parts = [ops.reshape(z, (-1, math.prod(z.shape[1:]))) for z in latents]
        return ops.concatenate(parts, axis=1) if len(parts) > 1 else parts[0]

    def get_columns(self) -> list[slice]:
        """Return the range of each output in the result of `flatten_latents`."""
        ends = itertools.accumulate((math.prod(output.shape) for output in self), initial=0)
        return list(itertools.starmap(slice, itertools.pairwise(ends)))

    def attach_targets(self, latents: list[Tensor], batch: Batch) -> list[LabeledOutput]:
        """Pair each output's z with its targets and weights. Masked steps get a weight of 0."""
        validate_finite_outputs(latents, batch[0])
        arguments = zip(latents, *map(self.network.match_outputs, batch[1:]), strict=True)
        labeled = [o.attach_targets(*args) for o, args in zip(self, arguments, strict=True)]
        masked_outputs = (
            self.network(arrays.convert_to_tensors(batch[0])) if self._has_masks else []
        )
        for index, (y, *_) in enumerate(masked_outputs):
            if len(y.shape) > 2:
                mask = cast_like(apply_mask(ops.ones(y.shape[:-1]), y), latents[index])
                z, t, weights = labeled[index]
                labeled[index] = LabeledOutput(z, t, weights * mask[..., None])
        return labeled

    def compute_log_likelihood(
        self, latents: list[Tensor], batch: Batch, noise_precisions: list[np.ndarray]
    ) -> float:
        """Return a batch's ln p(t | z)."""
        triples = zip(self, self.attach_targets(latents, batch), noise_precisions, strict=True)
        return sum(o.compute_log_likelihood(o.compute_statistics(d), b) for o, d, b in triples)


def validate_finite_outputs(outputs: list[Tensor], x: Nest) -> None:
    """Raise if an output is NaN or infinite, and name `x` if such values in it are the cause."""
    if not all(np.isfinite(to_numpy(ops.sum(0 * output))) for output in outputs):
        arrays.validate_finite_batch((map_non_none(ops.convert_to_numpy, x),))
        raise FloatingPointError("The model's outputs are NaN or infinite: training diverged.")
