import keras
import numpy as np
import pytest
from helpers import array, assert_close, normal, sequential
from keras import layers, ops

from keras_bayesreg.compression.pruning.costs import count_macs
from keras_bayesreg.compression.pruning.selection import select_units
from keras_bayesreg.compression.pruning.slicing import (
    SlicedModel,
    merge_lora_weights,
    zero_removed_units,
)
from keras_bayesreg.compression.pruning.units import UnitGraph


def make_grouped():
    return sequential(
        (6, 2), layers.Conv1D(8, 1), layers.Conv1D(12, 3, groups=2), layers.Conv1D(1, 1)
    )


def make_transposed():
    return sequential((5, 2), layers.Conv1D(8, 1), layers.Conv1DTranspose(6, 3, 2), layers.Dense(1))


def make_siamese():
    tower = sequential((4,), layers.Dense(16, "relu"), layers.Dense(4))
    inputs = [keras.Input((4,)), keras.Input((4,))]
    return keras.Model(inputs, layers.Dense(1)(tower(inputs[0]) - tower(inputs[1])))


def make_lora():
    hidden = layers.Dense(16, "relu"), layers.Dense(16, "relu", lora_rank=2)
    return sequential((4,), *hidden, layers.Dense(1))


def make_lambda():
    halve = layers.Lambda(lambda h: h / 2, output_shape=(16,))
    return sequential((4,), layers.Dense(16, lambda h: ops.sin(h)), halve, layers.Dense(1))


def make_unit_feature_map():
    pooling = layers.GlobalAveragePooling2D()
    return sequential((None, None, 3), layers.Conv2D(16, 4, 4), pooling, layers.Dense(3))


def make_flattened():
    return sequential(
        (4, 2), layers.Conv1D(6, 2), layers.Flatten(), layers.Dense(9), layers.Dense(2)
    )


def make_cross_attention():
    # Dropout selects the unfused attention. The fused one on JAX needs value_dim == key_dim.
    query, value = keras.Input((3, 4)), keras.Input((5, 6))
    attention = layers.MultiHeadAttention(4, 2, value_dim=3, dropout=0.1, use_gate=True)
    return keras.Model([query, value], attention(query, value))


def make_transformer():
    from keras_hub.layers import TransformerEncoder

    return sequential((5, 8), TransformerEncoder(32, 4), layers.Dense(2))


def make_batch(model):
    batch = [
        normal(2, *(size or 4 for size in x.shape[1:]), seed=i) for i, x in enumerate(model.inputs)
    ]
    return batch if len(batch) > 1 else batch[0]


@pytest.mark.parametrize(
    "make_model",
    [
        make_grouped,
        make_transposed,
        make_siamese,
        make_lora,
        make_lambda,
        make_unit_feature_map,
        make_flattened,
        make_cross_attention,
        make_transformer,
    ],
)
def test_sliced_model_equals_full_model_with_removed_units_zeroed(make_model):
    model, rng = make_model(), np.random.default_rng(0)
    x = make_batch(model)
    model.set_weights([0.5 * rng.normal(size=weight.shape) for weight in model.weights])
    original = array(model(x))
    merge_lora_weights(model)
    assert_close(model(x), original)

    units = UnitGraph(model, x)
    num_units, full_macs = len(units.is_fixed), sum(units.macs.values())
    keep_mask = select_units(units, np.ones(num_units, bool), rng.random(num_units), full_macs / 2)
    sliced, weights = SlicedModel(units, keep_mask), model.get_weights()
    sliced.model.set_weights(sliced.gather_weights(weights))
    actual = array(sliced.model(x))
    assert (
        sum(UnitGraph(sliced.model, x).macs.values())
        == count_macs(units, keep_mask)
        <= full_macs / 2
    )

    zeroed = zero_removed_units(units, keep_mask, weights)
    scattered = sliced.scatter_weights(sliced.model.get_weights(), weights)
    assert all(map(np.array_equal, zeroed, scattered))
    model.set_weights(zeroed)
    assert_close(model(x), actual, 1e-4)


@pytest.mark.parametrize(
    ("make_model", "expected"),
    [
        (make_grouped, 6 * 2 * 8 + 4 * 3 * 4 * 12 + 4 * 12),
        (make_siamese, 2 * (4 * 16 + 16 * 4) + 4),
        (make_lora, 4 * 16 + 16 * 16 + 16),
        (make_transformer, 5 * (4 * 8 * 8 + 2 * 8 * 32 + 8 * 2) + 2 * 5 * 5 * 8),
        (make_cross_attention, 3 * 4 * (8 + 12 + 12) + 5 * 6 * (8 + 12) + 3 * 5 * (8 + 12)),
        (lambda: sequential((5, 3), layers.GRU(4)), 5 * 3 * (3 * 4 + 4 * 4)),
    ],
)
def test_unit_graph_counts_multiply_adds(make_model, expected):
    model = make_model()
    assert sum(UnitGraph(model, make_batch(model)).macs.values()) == expected
