"""Assigning a network's weights to curvature blocks."""

import numpy as np

from keras_bayesreg.posterior.curvature import (
    CurvatureBlock,
    DiagonalBlock,
    EmbeddingDiagonalBlock,
    FullBlock,
    KernelDiagonalBlock,
)
from keras_bayesreg.posterior.jacobians import Linearization, count_weights
from keras_bayesreg.posterior.kronecker import KroneckerBlock
from keras_bayesreg.posterior.layer_io import EmbeddingCollector, LinearCollector

CURVATURES = ("auto", "full", "kron", "diagonal")
_MAX_AUTO_FULL_WEIGHTS = 1_500  # Up to this size, a full matrix is factorized in under a second.
_MAX_FULL_WEIGHTS = 16_384  # Factorizing then holds three matrices of 2 GiB.
_MAX_FACTOR_SIZE = 8_192  # A layer with more inputs or units gets a diagonal.


def resolve_curvature(linearization: Linearization, curvature: str) -> str:
    """Return what `"auto"` means for these weights, or raise if `curvature` is too large."""
    num_weights = count_weights(linearization.weights)
    if curvature == "full" and num_weights > _MAX_FULL_WEIGHTS:
        raise ValueError(
            f"The full curvature of {num_weights:,} weights would take "
            f"{8 * num_weights**2 / 2**30:,.1f} GiB, and the limit is {_MAX_FULL_WEIGHTS:,} "
            'weights. Pass `curvature="kron"` or `weights="last_layer"`.'
        )
    if curvature != "auto":
        return curvature
    is_per_position = linearization.is_direct and len(linearization.likelihood.outputs[0].shape) > 1
    return "kron" if is_per_position or num_weights > _MAX_AUTO_FULL_WEIGHTS else "full"


def make_blocks(linearization: Linearization, curvature: str) -> list[CurvatureBlock]:
    """Return the blocks for a resolved `curvature`, in the order that stored files rely on.

    `"sampled"` is a cheaper `"diagonal"` that serves the evidence only.
    """
    collectors, num_outputs = linearization.collectors, linearization.likelihood.size
    linear = [c for c in collectors if type(c) is LinearCollector]
    embeddings = [c for c in collectors if type(c) is EmbeddingCollector and curvature != "full"]
    covered_ids = {id(weight) for c in (*linear, *embeddings) for weight in c.weights}
    vector_weights = [weight for weight in linearization.weights if id(weight) not in covered_ids]
    blocks: list[CurvatureBlock] = []
    for collector in linear:
        (inputs, units), bias = collector.matrix_shape, collector.weights[1:]
        has_one_position = linearization.count_positions(collector) == 1
        has_one_alpha = all(np.size(getattr(b.regularizer, "precision", 1.0)) == 1 for b in bias)
        if curvature == "kron" and max(inputs, units) <= _MAX_FACTOR_SIZE and has_one_alpha:
            is_outer_product = has_one_position or linearization.is_direct
            num_floats = 0 if is_outer_product else 2 * num_outputs * inputs * units
            blocks.append(KroneckerBlock(collector, num_floats))
        elif curvature == "sampled" or (curvature != "full" and has_one_position):
            blocks.append(KernelDiagonalBlock(collector))
            vector_weights += bias
        else:
            vector_weights += collector.weights
    if vector_weights:
        block_class = FullBlock if curvature == "full" else DiagonalBlock
        blocks.append(block_class(vector_weights, num_outputs))
    return blocks + [
        EmbeddingDiagonalBlock(c, linearization.count_positions(c)) for c in embeddings
    ]
