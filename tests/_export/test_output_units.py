"""The loss and the last layers decide whether an output's entries share a unit."""

import pytest
from helpers import normal, sequential
from keras import layers

from keras_bayesreg._export.output_units import resolve_output_units
from keras_bayesreg._export.serving import ServingModel
from keras_bayesreg._export.signature import resolve_signature


@pytest.mark.parametrize(
    ("make_layers", "loss", "is_shared"),
    [
        (lambda: [layers.Dense(2, "relu")], None, False),
        (lambda: [layers.Dense(2), layers.ReLU()], None, False),
        (lambda: [layers.Dense(2, "sigmoid")], "mse", False),
        (lambda: [layers.BatchNormalization()], "mse", False),
        (lambda: [layers.Dense(2, "softmax")], None, True),
        (lambda: [layers.Dense(2)], "categorical_crossentropy", True),
        (lambda: [layers.BatchNormalization(), layers.ReLU()], None, True),
    ],
)
def test_output_units_are_shared_only_by_class_scores_and_features(make_layers, loss, is_shared):
    model = sequential((3,), *make_layers())
    if loss:
        model.compile(loss=loss)
    serving = ServingModel(model, resolve_signature(model, None))
    (units,) = resolve_output_units(serving, [normal(2, 3)], 1)
    assert units.is_shared == is_shared
