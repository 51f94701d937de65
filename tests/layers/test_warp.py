import numpy as np
import pytest
from helpers import array, assert_close, derivative, normal
from keras import ops
from scipy import ndimage

from keras_bayesreg import layers as kl

pytestmark = pytest.mark.usefixtures("uncompiled_kernels")

RNG = np.random.default_rng(0)


def transform_target(transform, kind, y, xi, x):
    return array(transform.transform_target(kind, *(ops.array(a, "float32") for a in (y, xi, x))))


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("values", {"order": 1, "mode": "reflect"}),
        ("labels", {"order": 0, "mode": "reflect"}),
        ("weights", {"order": 0, "mode": "grid-constant"}),
    ],
)
def test_transform_target_resamples_maps_like_scipy(kind, options, step):
    transform = kl.Compose([kl.Translation(0.1), kl.Brightness(1.0), kl.Rotation(0.1)])
    y, xi = RNG.integers(9, size=(12 // step, 18 // step)).astype(float), [0.11, -0.23, 5.0, 0.4]
    inverse = np.array([[np.cos(0.4), np.sin(0.4)], [-np.sin(0.4), np.cos(0.4)]])
    center = np.subtract(y.shape, 1) / 2
    offset = center - inverse @ center - np.multiply(xi[:2], y.shape)
    actual = transform_target(
        transform, kind, y[None, ..., None].astype("float32"), [xi], normal(1, 12, 18, 3)
    )
    assert_close(actual[0, ..., 0], ndimage.affine_transform(y, inverse, offset, **options), 1e-5)


@pytest.mark.parametrize("spatial_shape", [(40,), (24, 32), (14, 16, 18)])
def test_transform_target_moves_points_with_their_pixels(spatial_shape):
    rank = len(spatial_shape)
    transforms = [kl.Scaling(0.1), kl.Flip(0), kl.Elastic(0.02, modes=2), kl.Translation(0.03)]
    transform = kl.Compose(
        [type(p).from_config({**p.get_config(), "rank": rank}) for p in transforms]
    )
    ramps = np.stack(np.indices(spatial_shape), -1)[None].astype(
        "float32"
    )  # Each holds its position.
    xi = transform.stddevs * RNG.normal(size=(1, len(transform.stddevs)))
    xi[0, 1] = 1
    points = RNG.uniform(0.35, 0.65, (5, rank)) * spatial_shape
    destinations = transform_target(
        transform, "points", points[None, :, ::-1].astype("float32"), xi, ramps
    )[0, :, ::-1]
    sources = np.moveaxis(array(transform.transform(ramps, xi))[0], -1, 0)
    assert_close(
        [ndimage.map_coordinates(s, destinations.T, order=1) for s in sources], points.T, 2e-3
    )
    d = ops.array(xi * (np.arange(xi.size) != 1), "float32")
    p = ops.array(points[None], "float32")
    first_derivative = derivative(
        lambda h: transform_target(transform, "points", p, h * array(d), ramps), 1e-2
    )
    assert_close(
        transform.compute_target_tangent("points", p, d, ops.array(ramps)), first_derivative, 2e-3
    )
