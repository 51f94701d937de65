"""Attaching priors to a built model."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras.layers import Conv1DTranspose, Conv2DTranspose, Conv3DTranspose
from keras.regularizers import Regularizer

from keras_bayesreg._model import cloning, traversal
from keras_bayesreg._model.input_specs import build_from_network
from keras_bayesreg._model.wrapper import ModelWrapper
from keras_bayesreg._types import Config, Nest
from keras_bayesreg._utils.tensor_ops import deduplicate_by_id
from keras_bayesreg._utils.validation import validate_built_model
from keras_bayesreg.regularizers.mixture import MixtureOfGaussiansPrior
from keras_bayesreg.regularizers.prior import CenteredPrior, GaussianPrior, Prior

_KERNEL_TYPES = ("kernel", "depthwise", "pointwise", "recurrent", "embeddings")


def with_prior(
    model: keras.Model, prior: Prior | Callable | None, *, centered: bool = False
) -> keras.Model:
    """Return a clone of a built model, with the same weights, whose kernels have this prior.

    Kernels are the weights of dense, convolutional, recurrent, attention and embedding layers, at
    any depth, and any weight with "kernel" in its name. The prior replaces their regularizers.
    A mixture without initial values is initialized from the kernels that it regularizes.

    Args:
        model: The model, which is not modified.
        prior: A prior for all kernels to share; or a function that maps each layer with a kernel
            to its prior; or None, which removes the priors and keeps other regularizers.
        centered: Whether to center the prior on the kernels' current values instead of zero, for
            fine-tuning a pretrained model.

    Returns:
        The clone, not compiled. It is wrapped in a `kbr.models.WithPriors` if its config cannot
        hold the priors: with `centered`, or when a subclassed layer creates its own sublayers.

    Example:
        >>> net = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
        >>> prior = kbr.regularizers.GaussianPrior(num_examples=50)
        >>> kbr.with_prior(net, prior).layers[0].kernel_regularizer is prior
        True
    """
    validate_built_model(model)
    if not (prior is None or callable(prior)) or isinstance(prior, type):
        raise ValueError(
            f"`prior` must be a prior, a function of a layer, or None. Received: prior={prior!r}"
        )
    clones: dict[int, Any] = {}  # The replacement of each existing prior, inner priors first.
    for old in sorted(traversal.find_priors(model), key=lambda p: isinstance(p, CenteredPrior)):
        clones[id(old)] = None if prior is None else _clone_prior(old, clones)
    by_weight = {id(w): clones.get(id(w.regularizer), w.regularizer) for w in model.weights}
    network = model.model if isinstance(model, WithPriors) else model

    overrides = {}
    for layer, config_keys, kernels in _find_kernel_layers(network) if prior is not None else ():
        selected = _select_prior(prior, layer, kernels)
        if selected is not None or any(isinstance(w.regularizer, Prior) for w in kernels):
            overrides[layer] = dict.fromkeys(config_keys, None if centered else selected)
            for w in kernels:
                by_weight[id(w)] = _center_prior(selected, w) if centered else selected
    if isinstance(prior, Prior) and not overrides:
        raise ValueError(f"`model` must have a kernel for the prior. '{model.name}' has no kernel.")

    weights = traversal.get_network_weights(model)
    regularizers = [by_weight[id(w)] for w in weights]
    for mixture in deduplicate_by_id(regularizers):
        if isinstance(mixture, MixtureOfGaussiansPrior) and mixture.has_default_start():
            mixture.start_from([w for w in weights if by_weight[id(w)] is mixture])
    return _clone_with_regularizers(network, regularizers, lambda old: clones[id(old)], overrides)


def _find_kernel_layers(root: keras.Layer) -> Iterator[tuple[keras.Layer, list[str], list]]:
    """Yield each outermost layer with kernels, its regularizer config keys, and the kernels."""
    visited_ids: set[int] = set()
    for layer in traversal.list_layers(root):
        config = {}
        if not isinstance(layer, keras.Model | Prior):
            with contextlib.suppress(NotImplementedError), cloning.ignore_lambda_warning():
                config = layer.get_config()
        keys = [key for name in _KERNEL_TYPES if (key := f"{name}_regularizer") in config]
        weights = layer.weights if keys else traversal.get_own_weights(layer)
        if kernels := [w for w in weights if traversal.is_kernel(w) and id(w) not in visited_ids]:
            visited_ids.update(map(id, kernels))
            yield layer, keys, kernels


def _select_prior(prior: Any, layer: keras.Layer, kernels: list[keras.Variable]) -> Any:
    """Resolve the `prior` argument for one layer, and validate it against the layer's kernels."""
    selected = prior if isinstance(prior, Regularizer) else prior(layer)
    if not (selected is None or isinstance(selected, Regularizer)):
        raise ValueError(
            f"`prior` must return a prior or None. Received {selected!r} for layer '{layer.name}'."
        )
    precision = np.asarray(selected.precision if isinstance(selected, GaussianPrior) else 1.0)
    is_transposed = isinstance(layer, Conv1DTranspose | Conv2DTranspose | Conv3DTranspose)
    if precision.ndim and (is_transposed or any(w.name == "recurrent_kernel" for w in kernels)):
        raise ValueError(
            f"`precision` must be a scalar for layer '{layer.name}', which has a kernel whose rows "
            "are not its inputs. A recurrent layer accepts a vector in its `kernel_regularizer` "
            f"alone. Received: precision={precision.tolist()}"
        )
    return selected


def _center_prior(prior: Any, kernel: keras.Variable) -> Prior | None:
    if prior is None:
        return None
    if not isinstance(prior, Prior):
        raise ValueError(f"`centered` needs a `kbr.regularizers` prior. Received: prior={prior!r}")
    centered_prior = CenteredPrior(prior, tuple(kernel.shape))
    centered_prior.center.assign(kernel.numpy())
    return centered_prior


def _clone_prior(prior: Prior, clones: dict[int, Any]) -> Prior:
    """Clone `prior`. A `CenteredPrior` takes its shared inner prior from `clones`."""
    inner = {"prior": clones[id(prior.prior)]} if isinstance(prior, CenteredPrior) else {}
    clone = type(prior).from_config({**prior.get_config(), **inner})
    clone.set_weights(prior.get_weights())
    return clone


def _clone_with_regularizers(
    network: keras.Model, regularizers: list, replace_prior: Callable, overrides: dict[Any, Config]
) -> keras.Model:
    """Clone `network` with one regularizer for each weight, through its config or a wrapper."""
    originals = traversal.get_network_weights(network)
    clone = cloning.clone_model(network, replace_prior, overrides)
    weights, layers = traversal.get_network_weights(clone), set(traversal.list_layers(clone))
    missing = {
        index: prior
        for index, (prior, weight) in enumerate(zip(regularizers, weights, strict=True))
        if prior not in (None, originals[index].regularizer)
        and (weight.regularizer is not prior or (isinstance(prior, Prior) and prior not in layers))
    }
    # A layer such as `Bidirectional` copies the prior in its config. Those copies would be unused.
    missing_ids = {id(originals[index]) for index in missing}
    if cleared := {
        layer: dict.fromkeys(config)
        for layer, config in overrides.items()
        if config and not missing_ids.isdisjoint(map(id, layer.weights))
    }:
        clone = cloning.clone_model(network, replace_prior, overrides | cleared)
    for prior, weight in zip(regularizers, traversal.get_network_weights(clone), strict=True):
        if prior is None:
            weight.regularizer = None
    return WithPriors(clone, list(missing), list(missing.values())) if missing else clone


@keras.saving.register_keras_serializable("keras_bayesreg")
class WithPriors(ModelWrapper):
    """A network with priors that its own config cannot hold. `with_prior` creates it.

    Args:
        model: The network, available as `.model`.
        indices: Indices into the list of the network's weights.
        priors: The prior for each index.
    """

    def __init__(
        self, model: keras.Model, indices: Sequence[int], priors: Sequence[Prior], **kwargs: Any
    ) -> None:
        super().__init__(model, **kwargs)
        self.indices = list(indices)
        self.priors = list(priors)
        build_from_network(self)

    def build(self, input_shape: Nest) -> None:
        super().build(input_shape)
        weights = traversal.get_network_weights(self.model)
        for index, prior in zip(self.indices, self.priors, strict=True):
            weights[index].regularizer = prior

    def get_config(self) -> Config:
        priors = keras.saving.serialize_keras_object(list(self.priors))
        return {**super().get_config(), "indices": list(self.indices), "priors": priors}
