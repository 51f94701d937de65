import keras
import numpy as np
import pytest
from helpers import assert_close, normal, sequential
from keras import layers

from keras_bayesreg import layers as kl
from keras_bayesreg import penalties

pytestmark = pytest.mark.usefixtures("uncompiled_kernels")

X, T = normal(4, 3), normal(4, 2, seed=1)


def test_diagnostics_match_closed_form_of_linear_classifier():
    net = sequential(
        (2,),
        layers.Dense(1, "sigmoid", kernel_initializer=keras.initializers.Constant([[3], [-1]])),
    )
    x = np.array([[1.0, 0], [2, 0], [-1, 0], [-2, 0]])
    both = kl.Compose([kl.Brightness(0.5), kl.Noise(0.1)])
    assert penalties.sensitivity(net, x, both, batch_size=3) == pytest.approx(
        {"Brightness": 1, "Noise": 0.1**0.5}
    )
    errors = penalties.error_curve(net, x, np.array([1, 1, 0, 0]), kl.Brightness(1), [0, 2, 4])
    assert errors.tolist() == [0, 0.25, 0.5]


def compute_error_at_zero(net, x, y):
    return penalties.error_curve(net, x, y, kl.Brightness(1.0), [0.0]).item()


@pytest.mark.parametrize("excluded_by", ["mask", "ignore_class"])
def test_error_curve_excludes_masked_and_ignored_targets(excluded_by):
    masked = excluded_by == "mask"
    classifier = layers.Dense(2, "softmax", kernel_initializer="identity")
    net = sequential((4, 2), layers.Masking() if masked else layers.Identity(), classifier)
    loss = keras.losses.SparseCategoricalCrossentropy(ignore_class=None if masked else 9)
    net.compile(loss=loss)
    x = np.array([[[1.0, 0], [0, 1], [0, 1], [0, 0]]])
    y = np.array([[0, 1, 0, 1 if masked else 9]])
    assert compute_error_at_zero(net, x, y) == pytest.approx(1 / 3)
    actual = penalties.average_error(net, x, y, kl.Brightness(0.0), loss, samples=1)
    assert_close(actual, [np.log(1 + np.e) - 2 / 3])


@pytest.mark.parametrize("t", [np.linspace(0.1, 0.9, 4), np.arange(4.0) % 2])
def test_error_curve_of_regressor_is_compiled_loss(t):
    x = keras.Input((3,))
    one, two = layers.Dense(1, "sigmoid")(x), layers.Dense(1)(x)
    for outputs, y, weights in ((one, t, 3.0), ([one, two], [t, 9 * t], [1.0, 0.01])):
        net = keras.Model(x, outputs)
        net.compile(loss=keras.tree.map_structure(lambda _: "mse", y), loss_weights=weights)
        expected = net.evaluate(X, y, verbose=0, return_dict=True)["loss"]
        assert compute_error_at_zero(net, X, y) == pytest.approx(expected, 1e-5)
