import keras
import numpy as np
import pytest
from helpers import mlp, normal

from keras_bayesreg.compression.ratio_search import compute_drop


@pytest.mark.parametrize(
    ("metrics", "name", "expected"),
    [
        (["accuracy", "mae"], "accuracy", [0.1, 0]),
        (["mae", "accuracy"], "mae", [0, 0.1]),
        (None, "loss", [0, 0.1]),
        ([lambda t, y: keras.ops.max(y, -1)], "lambda", [0.1, 0.1]),
    ],
)
def test_compute_drop_follows_direction_of_first_metric(metrics, name, expected):
    net = mlp(3, 1, "sigmoid")
    net.compile("adam", "mse", metrics=metrics, run_eagerly=True)
    before = net.test_on_batch(normal(8, 3), np.ones(8), return_dict=True)
    drops = [compute_drop(net, before, {name: before[name] + change}) for change in (-0.1, 0.1)]
    assert drops == pytest.approx(expected)
