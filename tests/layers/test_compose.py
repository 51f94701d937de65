import numpy as np
import pytest
from helpers import array, assert_close, blob, normal
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from keras_bayesreg import layers as kl


@pytest.mark.parametrize(
    ("mode", "scipy_mode"),
    [
        ("reflect", "reflect"),
        ("nearest", "nearest"),
        ("wrap", "grid-wrap"),
        ("constant", "grid-constant"),
    ],
)
@pytest.mark.parametrize("spatial_shape", [(9, 12), (1, 5)])
def test_compose_resamples_once_like_scipy(mode, scipy_mode, spatial_shape):
    options = {"rank": 2, "fill_mode": mode, "fill_value": 0.7}
    transform = kl.Compose(
        [
            kl.Translation(1, **options),
            kl.Compose([kl.Rotation(1, **options), kl.Scaling(1, **options)]),
        ]
    )
    x = normal(1, *spatial_shape)

    @given(st.tuples(*[st.floats(-1.5, 1.5, width=32)] * 4))
    def assert_matches_scipy(xi):
        cos, sin = np.cos(xi[2]), np.sin(xi[2])
        inverse = np.array([[cos, sin], [-sin, cos]]) / np.exp(xi[3])
        center = np.subtract(spatial_shape, 1) / 2
        offset = center - inverse @ center - np.multiply(xi[:2], spatial_shape)
        expected = ndimage.affine_transform(
            x[0], inverse, offset, order=1, mode=scipy_mode, cval=0.7
        )
        assert_close(transform.transform(x, [xi])[0], expected, 1e-4)

    assert_matches_scipy()
    forward, backward = (array(transform.transform(x, [[0, h, 0, 0]])) for h in (0.01, -0.01))
    assert_close(transform.tangent(x, [[0, 1, 0, 0]]), (forward - backward) / 0.02, 1e-4)


@pytest.mark.usefixtures("uncompiled_kernels")
def test_compose_keeps_order_around_elastic():
    transforms = [kl.Scaling(1, rank=1), kl.Elastic(1, modes=1, rank=1), kl.Translation(1, rank=1)]
    p = np.arange(41.0) - 20  # A ramp, which shows where each sample was read from.
    transformed = kl.Compose(transforms).transform(p[None].astype("float32"), [[0.4, 0.05, 0.1]])
    shifted = p - 0.1 * 41
    warped = shifted - 0.05 * 41 * 2**0.5 * np.cos(np.pi * shifted / 41)
    assert_close(transformed[0], warped / np.exp(0.4))


@pytest.mark.usefixtures("uncompiled_kernels")
def test_compose_seed_repeats_samples():
    x = blob(8, 8)
    first, second, other = (array(kl.handwriting(seed=s)(x, training=True)) for s in (1, 1, 2))
    assert (first == second).all()
    assert (first != other).any()


def test_compose_with_noise_follows_each_batch_shape():
    both = kl.Compose([kl.Brightness(0.0), kl.Noise(0.5)], seed=0)
    both(np.zeros((2, 5, 1)), training=True)
    assert array(both(np.zeros((2, 2000, 1)), training=True)).std() == pytest.approx(0.5, 0.05)


@pytest.mark.parametrize(
    ("make_preset", "x", "unit"),
    [
        (kl.photos, blob(8, 8), 1e-3),
        (kl.handwriting, blob(8, 8), 255),
        (kl.time_series, blob(16), 1e4),
    ],
)
@pytest.mark.usefixtures("uncompiled_kernels")
def test_presets_commute_with_input_scaling(make_preset, x, unit):
    preset = make_preset()
    xi = preset.sample(x)
    assert_close(preset.transform(unit * x, xi), unit * array(preset.transform(x, xi)), 1e-4)
