import keras
import numpy as np
import pytest
from helpers import array, assert_close, gradient, normal
from keras import layers, ops

import keras_bayesreg as kbr
from keras_bayesreg.layers import LocallyConnected2D, Subsampling2D


def test_subsampling_applies_tanh_to_affine_function_of_mean():
    x, layer = normal(2, 4, 6, 3), Subsampling2D()
    layer.build(x.shape)
    layer.set_weights([coefficient := normal(3, seed=1), bias := normal(3, seed=2)])
    assert_close(layer(x), np.tanh(coefficient * x.reshape(2, 2, 2, 3, 2, 3).mean((2, 4)) + bias))


@pytest.mark.parametrize("padding", ["valid", "same"])
@pytest.mark.parametrize(("size", "strides"), [(3, 1), ((2, 4), (2, 3))])
@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_locally_connected_with_tied_weights_equals_convolution(
    padding, size, strides, data_format
):
    x = normal(2, 7, 8, 3)
    conv = layers.Conv2D(
        4, size, strides, padding, activation="tanh", bias_initializer="random_normal"
    )
    local = LocallyConnected2D(4, size, strides, padding, data_format, "tanh")
    expected, axes = (
        array(conv(x)),
        (0, 1, 2, 3) if data_format == "channels_last" else (0, 3, 1, 2),
    )
    local.build(x.transpose(axes).shape)
    local.set_weights(
        [
            np.broadcast_to(c, w.shape)
            for c, w in zip(conv.get_weights(), local.weights, strict=True)
        ]
    )
    assert_close(local(x.transpose(axes)), expected.transpose(axes))
    assert local.compute_output_shape(x.transpose(axes).shape) == expected.transpose(axes).shape
    (tied,) = gradient(lambda: ops.square(conv(x)), [conv.kernel])
    (free,) = gradient(lambda: ops.square(local(x.transpose(axes))), [local.kernel])
    assert_close(free.sum((0, 1)), tied)


def test_locally_connected_initializes_each_position_like_convolution():
    x, layer = normal(1, 12, 12, 4), LocallyConnected2D(8, 3)
    y, kernel = array(layer(x)), array(layer.kernel)
    assert_close(y[0, 2, 5], np.tensordot(x[0, 2:5, 5:8], kernel[2, 5], 3))
    assert kernel.std() == pytest.approx((2 / (9 * 4 + 9 * 8)) ** 0.5, rel=0.03)
    with pytest.raises(ValueError, match="full size"):
        LocallyConnected2D(8, 3)(keras.Input((None, None, 1)))


def test_lenet5_has_sizes_of_paper():
    net = kbr.models.lenet5()
    shapes = [net.get_layer(name).output.shape[1:] for name in ("c1", "s2", "c3", "s4", "c5", "f6")]
    assert shapes == [(28, 28, 6), (14, 14, 6), (10, 10, 16), (5, 5, 16), (120,), (84,)]
    counts = [net.get_layer(name).count_params() for name in ("c1", "s2", "s4", "c5", "f6")]
    assert counts == [156, 12, 32, 48120, 10164]


@pytest.mark.parametrize("shape", [(12, 20), (32, 32, 3)])
def test_lenet5_accepts_other_shapes_and_prior(shape):
    net = kbr.models.lenet5(shape, 4, prior=kbr.regularizers.GaussianPrior(num_examples=1))
    assert_close(array(net(normal(2, *shape))).sum(1), [1, 1])
    assert len(net.losses) == 5
