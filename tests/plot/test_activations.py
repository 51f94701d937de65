import keras
import numpy as np
import pytest
from helpers import array, assert_close, blob, sequential

import keras_bayesreg as kbr


def test_feature_maps():
    net, x = kbr.models.lenet5((12, 12, 1)), blob(12, 12)
    axes = kbr.plot.feature_maps(net, "c1", x[0])
    assert_close(np.asarray(axes[0, 5].images[0].get_array()), array(net.layers[0](x))[0, ..., 5])
    with pytest.raises(ValueError, match="`layer`"):
        kbr.plot.feature_maps(net, "f6", x[0])


def test_feature_maps_of_an_activation_with_channels_first():
    keras.config.set_image_data_format("channels_first")
    x = blob(5, 7, batch=2)[..., 0]
    net = sequential(x.shape, keras.layers.ReLU(name="relu"))
    axes = kbr.plot.feature_maps(net, "relu", x)
    assert_close(np.asarray(axes.flat[1].images[0].get_array()), x[1])
