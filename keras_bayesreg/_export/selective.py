"""Selective quantization: finding the few operations or weights that must stay in float."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

from keras_bayesreg._export import flatbuffer
from keras_bayesreg._export.comparison import Difference, Reference, Runner
from keras_bayesreg._export.config import QUANTIZATION

type Feeds = list[dict[str, np.ndarray]]  # Batches of inputs, by name.


class Candidate(NamedTuple):
    """A converted model, how it was quantized, and whether its difference is within tolerance."""

    content: bytes
    description: str
    difference: Difference
    is_accurate: bool


@dataclasses.dataclass(frozen=True)
class Evaluator:
    """Runs converted models with `make_runner`, and compares them with `reference`."""

    reference: Reference
    make_runner: Callable[[bytes], Runner]

    def evaluate_model(self, content: bytes, description: str = "") -> Candidate:
        try:
            difference = self.reference.measure_difference(self.make_runner(content))
        except RuntimeError as error:
            difference = Difference(math.inf, f"a kernel that LiteRT cannot run ({error})")
        return Candidate(
            content, description, difference, difference.value <= self.reference.tolerance
        )


def select_float_operations(
    converter: tf.lite.TFLiteConverter, feeds: Feeds, evaluator: Evaluator
) -> Candidate:
    """Quantize with static ranges, except for the operations around the most distorted tensors."""
    debugger = tf.lite.experimental.QuantizationDebugger(converter=converter)
    model = flatbuffer.parse_model(debugger.calibrated_model)
    (graph,) = model.subgraphs
    weight_counts = [
        flatbuffer.count_entries(flatbuffer.find_weights(model, graph, op.inputs))
        for op in graph.operators
    ]

    def count_weights(groups: list[set[int]]) -> int:
        return sum(weight_counts[index] for index in set().union(*groups))

    def quantize_except(groups: list[set[int]]) -> Candidate:
        operators = [graph.operators[index] for index in set().union(*groups)]
        names = [graph.tensors[index].name.decode() for op in operators for index in op.outputs]
        debugger.options.denylisted_nodes = names
        description = f"int8, with {len(operators)} of {len(graph.operators)} operations in float"
        return evaluator.evaluate_model(debugger.get_nondebug_quantized_model(), description)

    # A tensor stays in float only if the operations that write and read it all do.
    groups: list[set[int]] = []
    budget = _compute_float_budget(sum(weight_counts))
    for tensor in _rank_activations(debugger.calibrated_model, graph, feeds):
        group = {i for i, op in enumerate(graph.operators) if tensor in (*op.inputs, *op.outputs)}
        if not group <= set().union(*groups) and count_weights([*groups, group]) <= budget:
            groups.append(group)

    groups, best = _find_shortest_prefix(groups, quantize_except)
    # The last group is necessary, or the prefix would be shorter.
    by_cost = sorted(groups[:-1], key=lambda group: -count_weights([group]))
    for group in by_cost[: QUANTIZATION.max_elimination_trials] if best.is_accurate else ():
        remaining = [other for other in groups if other is not group]
        if (trial := quantize_except(remaining)).is_accurate:
            groups, best = remaining, trial
    return best


def select_float_weights(
    dynamic: Candidate, float_content: bytes, evaluator: Evaluator
) -> Candidate:
    """Restore to float the kernels of a dynamic-range model that add the most error per weight.

    LiteRT's own denylist applies only to static ranges.
    """
    model = flatbuffer.parse_model(dynamic.content)
    buffers = flatbuffer.match_float_buffers(model, flatbuffer.parse_model(float_content))
    sizes = {index: model.buffers[index].data.size for index in buffers}
    float_count, total = flatbuffer.count_weights(model)
    num_batches = math.ceil(
        QUANTIZATION.num_ranking_examples / len(evaluator.reference.inputs[0][0])
    )
    ranker = Evaluator(evaluator.reference.slice_batches(slice(num_batches)), evaluator.make_runner)

    def restore_buffers(indices: list[int]) -> bytes:
        return flatbuffer.restore_float_buffers(model, {index: buffers[index] for index in indices})

    def measure_error_per_weight(index: int) -> float:
        content = restore_buffers([other for other in buffers if other != index])
        return ranker.evaluate_model(content).difference.value ** 2 / sizes[index]

    def quantize_except(indices: list[int]) -> Candidate:
        fraction = (float_count + sum(sizes[index] for index in indices)) / total
        description = f"{dynamic.description}, with {fraction:.0%} of the weights in float"
        return evaluator.evaluate_model(restore_buffers(indices), description)

    indices, budget = [], _compute_float_budget(total) - float_count
    for index in sorted(buffers, key=measure_error_per_weight, reverse=True):
        if sizes[index] <= budget:
            indices.append(index)
            budget -= sizes[index]
    return _find_shortest_prefix(indices, quantize_except)[1] if indices else dynamic


def _compute_float_budget(weight_count: int) -> float:
    """Return the number of weights that may stay in float, which is never all of them."""
    small_count = min(QUANTIZATION.small_weight_count, weight_count - 1)
    return max(QUANTIZATION.max_float_fraction * weight_count, small_count)


def _find_shortest_prefix[T](
    items: list[T], quantize_except: Callable[[list[T]], Candidate]
) -> tuple[list[T], Candidate]:
    """Bisect for the fewest `items` that give an accurate model, or else return all of them."""
    length, best = len(items), quantize_except(items)
    max_failing_length = 0
    while best.is_accurate and length - max_failing_length > 1:
        middle = (max_failing_length + length) // 2
        if (trial := quantize_except(items[:middle])).is_accurate:
            length, best = middle, trial
        else:
            max_failing_length = middle
    return items[:length], best


def _rank_activations(content: bytes, graph: Any, feeds: Feeds) -> list[int]:
    """Sort tensors by the fraction of a channel's variance that int8 adds, on average."""
    interpreter = Interpreter(model_content=content, experimental_preserve_all_tensors=True)
    runner = interpreter.get_signature_runner()
    noise_variances = {}
    for index in {*graph.inputs, *(i for op in graph.operators for i in op.outputs)}:
        if (ranges := graph.tensors[index].quantization) and ranges.min is not None:
            step = (max(float(ranges.max[0]), 0) - min(float(ranges.min[0]), 0)) / 255
            noise_variances[int(index)] = step**2 / 12

    moments: dict[int, list[np.ndarray]] = {index: [] for index in noise_variances}
    num_batches = math.ceil(QUANTIZATION.num_ranking_examples / len(next(iter(feeds[0].values()))))
    same_shapes = (f for f in feeds if all(f[name].shape == feeds[0][name].shape for name in f))
    for feed in itertools.islice(same_shapes, num_batches):
        runner(**feed)
        for index, batch_moments in moments.items():
            values = np.atleast_2d(interpreter.get_tensor(index))
            rows = values.reshape(-1, values.shape[-1]).astype("float64")
            batch_moments.append(np.stack([rows.mean(axis=0), rows.var(axis=0)]))

    def compute_distortion(index: int) -> float:
        means, variances = np.stack(moments[index], axis=1)
        variances = variances.mean(axis=0) + means.var(axis=0)
        ratios = np.minimum(noise_variances[index] / variances[variances > 0], 1)
        return float(ratios.mean()) if ratios.size else 0.0

    return sorted(moments, key=compute_distortion, reverse=True)
