import numpy as np
import pytest
from helpers import array, assert_close, blob, normal
from scipy import ndimage

from keras_bayesreg import layers as kl

pytestmark = pytest.mark.usefixtures("uncompiled_kernels")


def test_translation_tangent_of_pulse_is_central_difference():
    tangents = kl.Translation(0.1, rank=1).tangents([[0.0, 0, 1, 0, 0]])
    assert_close(tangents / 5, [[[0, -0.5, 0, 0.5, 0]]])


def test_transforms_follow_documented_signs_and_units():
    x = normal(1, 5, 5, 1)
    assert_close(kl.Rotation(0.1).transform(x, [[np.pi / 2]]), np.rot90(x, axes=(1, 2)))
    transformed = kl.Translation(0.1, fill_mode="wrap").transform(x, [[0.2, 0.4]])
    assert_close(transformed, np.roll(x, (1, 2), (1, 2)))
    assert_close(kl.Brightness(1).transform(x, [[0.3]]), x + 0.3)
    assert_close(kl.Contrast(1).transform(x, [[0.5]]), x.mean() + 1.5 * (x - x.mean()))

    r, c = np.mgrid[-30:31, -30:31]
    spot = np.exp(-(r**2 + c**2) / 50)[None].astype("float32")

    def compute_moments(kind, xi):
        y = array(kind(0.1, rank=2).transform(spot, [[xi]]))[0]
        return np.array([(y * m).sum() for m in (r * r, c * c, r * c)]) / y.sum() / 25

    np.testing.assert_allclose(
        compute_moments(kl.Scaling, 0.2), [np.exp(0.4), np.exp(0.4), 0], atol=0.02
    )
    np.testing.assert_allclose(
        compute_moments(kl.Stretch, 0.2), [np.exp(-0.4), np.exp(0.4), 0], atol=0.02
    )
    np.testing.assert_allclose(
        compute_moments(kl.Shear, 0.2), [np.cosh(0.4), np.cosh(0.4), np.sinh(0.4)], atol=0.02
    )
    radius = 5 * np.sqrt(
        2 * np.log(2)
    )  # Where the spot is half as bright, before it grows a pixel.
    thicker = array(kl.Thickness(0.1, rank=2).transform(spot, [[1 / 61]]))[0, 30, 30:]
    assert np.interp(-0.5, -thicker[3:], np.arange(3, 31)) == pytest.approx(radius + 1, abs=0.1)


@pytest.mark.parametrize("kind", [kl.Translation, kl.Rotation, kl.Scaling, kl.Elastic])
def test_drift_matches_second_difference_on_smooth_image(kind):
    x, transform = (
        blob(96, 96, batch=1),
        kind(0.1, rank=2, **({"modes": 2} if kind is kl.Elastic else {})),
    )
    # Moving a ramp of coordinates shows where each pixel comes from; a spline reads it smoothly.
    ramps = np.stack(np.mgrid[:96, :96], -1)[None].astype("float32")

    def warp_with_spline(xi):
        source = np.moveaxis(array(transform.transform(ramps, xi[None]))[0], -1, 0)
        return ndimage.map_coordinates(x[0, ..., 0].astype(float), source, order=5, mode="nearest")

    steps = 0.1 * np.diag(transform.stddevs)
    expected = (
        sum(warp_with_spline(h) - 2 * warp_with_spline(0 * h) + warp_with_spline(-h) for h in steps)
        / 0.1**2
    )
    assert_close(transform.drift(x)[0, 16:-16, 16:-16, 0], expected[16:-16, 16:-16], 0.03)


def test_translation_of_large_batch_uses_each_examples_xi():
    x, steps = normal(5, 2**17), np.arange(5)
    transformed = kl.Translation(1, rank=1, fill_mode="wrap").transform(x, steps[:, None] / 2**17)
    assert_close(transformed, [np.roll(row, step) for row, step in zip(x, steps, strict=True)])


def test_elastic_stddev_is_rms_displacement():
    ramp = np.tile(np.arange(200, dtype="float32"), (500, 1))
    transformed = array(kl.Elastic(0.01, rank=1, seed=0)(ramp, training=True))
    assert np.sqrt(np.mean((transformed - ramp) ** 2)) == pytest.approx(2, rel=0.06)
