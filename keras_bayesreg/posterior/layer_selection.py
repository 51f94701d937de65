"""Choosing the weights that a posterior covers, and verifying their collectors."""

import collections
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_bayesreg._backend import backend
from keras_bayesreg._model import gradient_checks, hooks, traversal
from keras_bayesreg._model.wrapper import unwrap_model
from keras_bayesreg._types import Tensor
from keras_bayesreg._utils.tensor_ops import cast_like, upcast_to_float32
from keras_bayesreg.posterior.jacobians import (
    Linearization,
    copy_values,
    count_weights,
    get_trainable_weights,
)
from keras_bayesreg.posterior.layer_io import LayerIOCollector, LinearCollector, make_collector
from keras_bayesreg.posterior.outputs import ModelLikelihood

MAX_BACKWARD_PASSES = 1024
MAX_AUTO_WEIGHTS = 1_000_000  # Above either limit, `weights="auto"` covers the last layer.
_MAX_AUTO_OUTPUTS = 100

type CollectorFilter = Callable[[LayerIOCollector, bool], bool | None]
"""Given a collector and whether its weights are tied: True to accept it, False to reject it, or
None to verify it. A stored posterior uses this to reproduce the layout of its blocks."""


def make_linearization(
    likelihood: ModelLikelihood, weights: str, collector_filter: CollectorFilter | None = None
) -> tuple[Linearization, str]:
    """Linearize in the `weights` that `Posterior` names, and return what `"auto"` resolved to."""
    model = likelihood.network.model
    if not (trainable := get_trainable_weights(model)):
        raise ValueError(f"Model '{model.name}' has no trainable weights.")
    candidates, accepted = _find_candidates(likelihood, trainable, collector_filter)
    output_collector = _find_output_collector(candidates)
    if weights == "auto":
        declared_outputs = getattr(unwrap_model(model), "outputs", None) or ()
        has_open_shape = any(None in output.shape[1:] for output in declared_outputs)
        is_wide = output_collector and (likelihood.size > _MAX_AUTO_OUTPUTS or has_open_shape)
        weights = "last_layer" if is_wide or count_weights(trainable) > MAX_AUTO_WEIGHTS else "all"
    if weights == "all":
        linearization = _verify_collectors(candidates, accepted)
    else:
        linearization = _select_last_layers(candidates, accepted)

    is_direct = list(linearization.collectors) == [output_collector]
    linearization.is_direct = is_direct and not linearization.explicit_weights
    if not linearization.is_direct and likelihood.size > MAX_BACKWARD_PASSES:
        raise ValueError(
            f"The model has {likelihood.size} outputs for each example, each of which takes a "
            f"backward pass, and the limit is {MAX_BACKWARD_PASSES}. There is no limit with "
            '`weights="last_layer"` if the only output comes straight from a Dense or Conv layer.'
        )
    if explicit_weights := linearization.explicit_weights:
        gradient_checks.validate_weight_overrides(
            likelihood.network, likelihood.example, explicit_weights
        )
    return linearization, weights


def _find_candidates(
    likelihood: ModelLikelihood, weights: list, collector_filter: CollectorFilter | None
) -> tuple[Linearization, set[LayerIOCollector]]:
    """Collect the layers that run once on the batch. Return also those that need no check."""
    network, weight_ids = likelihood.network, set(map(id, weights))
    loop_layers = traversal.find_loop_layers(network.model)
    supported = (make_collector(layer) for layer in network.layers if layer not in loop_layers)
    trainable = (c for c in supported if c and c.weights and set(map(id, c.weights)) <= weight_ids)
    probe = Linearization(likelihood, copy_values(network.model), weights, dict.fromkeys(trainable))
    (z, *_), calls = probe.record_calls(likelihood.example)
    call_counts = collections.Counter(call.collector for call in calls)
    single = {c: s for c, _, s in calls if call_counts[c] == 1 and s.shape[0] == z.shape[0]}
    tied = _find_tied_collectors(replace(probe, collectors=single))
    verdicts = {c: collector_filter(c, c in tied) if collector_filter else None for c in single}
    kept = {
        c: s for c, s in single.items() if verdicts[c] or (verdicts[c] is None and c not in tied)
    }
    return replace(probe, collectors=kept), {c for c in kept if verdicts[c]}


def _find_tied_collectors(linearization: Linearization) -> set[LayerIOCollector]:
    """Return the collectors whose weights are also read outside their own layer's call."""
    values, likelihood = linearization.values, linearization.likelihood
    scope = _ReadTrackingScope([(v, values[id(v)]) for v in linearization.model.variables])

    def call_untracked(layer: keras.Layer, call: Callable, *args: Any, **kwargs: Any) -> Tensor:
        read_ids = set(scope.read_ids)
        outputs = call(*args, **kwargs)
        scope.read_ids = read_ids
        return outputs

    with scope, hooks.intercept_calls((c.layer for c in linearization.collectors), call_untracked):
        likelihood.network.run_in_scope(likelihood.example)
    return {c for c in linearization.collectors if scope.read_ids & set(map(id, c.weights))}


def _find_output_collector(linearization: Linearization) -> LayerIOCollector | None:
    """Return the last collector if the model's only z equals its s for any value of s."""
    likelihood = linearization.likelihood
    if not linearization.collectors or len(likelihood.outputs) > 1:
        return None
    collector, s = list(linearization.collectors.items())[-1]
    is_linear = type(collector) is LinearCollector and collector.channel_axis == -1
    if not is_linear or tuple(s.shape[1:]) != likelihood.outputs[0].shape:
        return None
    # Large enough to pass the kink of any activation, on both sides.
    shift = cast_like(1e3 * np.sign(np.random.default_rng(0).normal(size=s.shape)), s)
    probe = replace(linearization, collectors={collector: s})
    for perturbation in (shift, -shift):
        (z,), [call] = probe.record_calls(likelihood.example, iter([perturbation]))
        if not ops.all(z == upcast_to_float32(call.s + perturbation)):
            return None
    return collector


def _verify_collectors(linearization: Linearization, accepted: set) -> Linearization:
    """Drop each collector that is not `accepted` and whose gradient differs from autodiff's."""
    likelihood, collectors = linearization.likelihood, linearization.collectors
    if accepted.issuperset(collectors):
        return linearization
    network, x = likelihood.network, likelihood.example
    latents, backpropagate = linearization.make_backpropagation(x)
    u = gradient_checks.make_normal_like(likelihood.flatten_latents(latents))
    actual = [g for c, io in backpropagate([u]).items() for g in c.compute_gradients(*io)]
    expected = backend.compute_gradients(
        lambda: ops.sum(u * likelihood.flatten_latents(likelihood.extract_latents(network(x)))),
        [weight for collector in collectors for weight in collector.weights],
    )
    expected = [ops.reshape(gradient, (-1,)) for gradient in expected]
    matches = iter(gradient_checks.compare_gradients(network, actual, expected))
    is_correct = {collector: [next(matches) for _ in collector.weights] for collector in collectors}
    kept = {c: s for c, s in collectors.items() if c in accepted or all(is_correct[c])}
    return replace(linearization, collectors=kept)


def _select_last_layers(candidates: Linearization, accepted: set) -> Linearization:
    """Restrict `candidates` to the last dense or convolutional layer before each output."""
    likelihood = candidates.likelihood
    linear: dict = {c: s for c, s in candidates.collectors.items() if type(c) is LinearCollector}
    selected: dict = {}
    if len(likelihood.outputs) == 1:
        while linear and not selected:
            last = replace(candidates, collectors=dict([linear.popitem()]))
            selected = _verify_collectors(last, accepted).collectors
    elif linear:
        verified = _verify_collectors(replace(candidates, collectors=linear), accepted)
        latents, backpropagate = verified.make_backpropagation(likelihood.example)
        u = gradient_checks.make_normal_like(likelihood.flatten_latents(latents))
        last_collectors = []
        for columns in likelihood.get_columns():
            is_output = np.isin(np.arange(likelihood.size), np.r_[columns])
            layer_io = backpropagate([u * cast_like(is_output, u)])
            last_collectors += [c for c, (_, g) in layer_io.items() if ops.any(g != 0)][-1:]
        selected = {c: s for c, s in linear.items() if c in last_collectors}
    if not selected:
        raise ValueError(
            f"Model '{candidates.model.name}' has no trainable dense or convolutional layer for "
            '`weights="last_layer"`. Pass `weights="all"`.'
        )
    return replace(
        candidates, weights=[w for c in selected for w in c.weights], collectors=selected
    )


class _ReadTrackingScope(keras.StatelessScope):
    def __init__(self, state: list[tuple[keras.Variable, Tensor]]) -> None:
        super().__init__(state)
        self.read_ids: set[int] = set()

    def get_current_value(self, variable: keras.Variable) -> Tensor:
        self.read_ids.add(id(variable))
        return super().get_current_value(variable)
