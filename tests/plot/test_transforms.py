import matplotlib.pyplot as plt
import numpy as np
import pytest
from helpers import array, assert_close, blob, mlp

import keras_bayesreg as kbr

pytestmark = pytest.mark.usefixtures("uncompiled_kernels")

LINE = np.array([1.0, -1.0, 0.0], "float32")


def test_tangents_plots_images_and_signals():
    x, transform = blob(12, 12)[:1], kbr.layers.Translation(0.1)
    axes = kbr.plot.tangents(transform, x[0])
    assert [ax.get_title() for ax in axes[0]] == ["Translation 0", "Translation 1"]
    assert_close(
        np.asarray(axes[1, 1].images[0].get_array()),
        0.2 * array(transform.tangents(x))[0, 1, ..., 0],
    )
    axes = kbr.plot.tangents(kbr.layers.Brightness(0.5), LINE)
    assert_close(axes[2, 0].lines[-1].get_ydata(), LINE + 1)


@pytest.mark.parametrize(
    ("shape", "options", "image_shape"),
    [
        ((2, 7, 9), {"data_format": "channels_first"}, (7, 9)),
        ((5, 7, 9, 3), {}, (7, 9, 3)),
        ((50, 6), {"rank": 1}, None),
    ],
)
def test_tangents_uses_layout_of_transform(shape, options, image_shape):
    ax = kbr.plot.tangents(kbr.layers.Scaling(0.1, **options), np.ones(shape))[0, 0]
    assert [image.get_array().shape for image in ax.images] == (
        [image_shape] if image_shape else []
    )
    assert len(ax.lines) == (0 if image_shape else 12)


def test_error_curve_uses_given_axes_and_literal_label():
    net, ax = mlp(1, 1), plt.subplots()[1]
    net.compile(loss="mse")
    x = LINE[:, None]
    assert kbr.plot.error_curve(net, x, LINE, kbr.layers.Noise(1), [0, 1], r"$\bad$", ax) is ax
    assert_close(ax.lines[0].get_ydata(), [np.mean((array(net(x + xi)) - x) ** 2) for xi in (0, 1)])
