"""Choosing the most quantized form of a LiteRT model that stays within the tolerance."""

from collections.abc import Callable

import tensorflow as tf

from keras_bayesreg._export import flatbuffer
from keras_bayesreg._export.config import QUANTIZATION
from keras_bayesreg._export.selective import (
    Candidate,
    Evaluator,
    Feeds,
    select_float_operations,
    select_float_weights,
)


def quantize_model(
    make_converter: Callable[..., tf.lite.TFLiteConverter],
    float_content: bytes,
    feeds: Feeds,
    evaluator: Evaluator,
    allow_float: bool,
) -> Candidate:
    """Return the first of these forms that is within the tolerance, or else the most accurate.

    1. Static ranges, from `feeds`, for every operation.
    2. Static ranges, with a few operations in float.
    3. Dynamic range: int8 weights, and activations that are quantized at run time.
    4. Dynamic range, with a few weights in float.

    A model with a loop starts at 3, since a static range rounds its state again at every step.

    Args:
        make_converter: Returns a converter with the attributes that it receives.
        float_content: The model, converted without quantization.
        feeds: The calibration data.
        evaluator: Compares converted models with the original.
        allow_float: Whether the user's converter options permit any form but the first.
    """
    dynamic_options = {"optimizations": [tf.lite.Optimize.DEFAULT]}
    static_options = {**dynamic_options, "representative_dataset": lambda: iter(feeds)}
    has_loops = len(flatbuffer.parse_model(float_content).subgraphs) > 1
    candidates = []
    if not (has_loops and allow_float):
        static = evaluator.evaluate_model(make_converter(**static_options).convert(), "int8")
        if static.is_accurate or not allow_float:
            return static
        candidates.append(static)

    content = make_converter(**dynamic_options).convert()
    dynamic = evaluator.evaluate_model(content, "dynamic-range int8")
    if not dynamic.is_accurate:  # The weights are at fault, so no activation in float would help.
        candidates.append(select_float_weights(dynamic, float_content, evaluator))
    elif has_loops:
        return dynamic
    else:
        if _compute_float_fraction(static) < 1:
            selective = select_float_operations(make_converter(**static_options), feeds, evaluator)
            is_compact = _compute_float_fraction(selective) <= QUANTIZATION.preferred_float_fraction
            if selective.is_accurate and is_compact:
                return selective
            candidates.append(selective)
        # The converter leaves small kernels in float, so a small model may be unchanged.
        if _compute_float_fraction(dynamic) < 1:
            candidates.append(dynamic)
    if accurate := [candidate for candidate in candidates if candidate.is_accurate]:
        return min(accurate, key=_compute_float_fraction)
    return min(candidates, key=lambda candidate: candidate.difference)


def describe_float_weights(content: bytes) -> str | None:
    """Return a warning if most weights belong to operations that have no int8 kernel."""
    float_count, total = flatbuffer.count_weights(flatbuffer.parse_model(content))
    if float_count <= max(QUANTIZATION.max_float_fraction * total, QUANTIZATION.small_weight_count):
        return None
    return f"{float_count / total:.0%} of its weights stay in float, as LiteRT cannot quantize them"


def _compute_float_fraction(candidate: Candidate) -> float:
    float_count, total = flatbuffer.count_weights(flatbuffer.parse_model(candidate.content))
    return float_count / total if total else 1.0
