import keras
import numpy as np
import pytest
from helpers import array, assert_close, blob, normal

from keras_bayesreg import layers as kl

SPATIAL_SHAPES = {1: (40,), 2: (24, 32), 3: (10, 12, 14)}


NUM_PARAMETERS = {
    kl.Translation: (1, 2, 3),
    kl.Rotation: (None, 1, 3),
    kl.Scaling: (1, 1, 1),
    kl.Stretch: (None, 1, 2),
    kl.Shear: (None, 1, 3),
    kl.Elastic: (2, 8, 24),
    kl.Thickness: (1, 1, 1),
    kl.Brightness: (1, 1, 1),
    kl.Contrast: (1, 1, 1),
}


def make_transform(kind, **kwargs):
    kwargs = {} if kind is kl.Brightness else kwargs
    return kind(0.1, **kwargs, **({"modes": 2} if kind is kl.Elastic else {}))


@pytest.mark.parametrize(
    ("kind", "rank"),
    [
        (kind, rank)
        for kind in NUM_PARAMETERS
        for rank in SPATIAL_SHAPES
        if NUM_PARAMETERS[kind][rank - 1]
    ],
)
@pytest.mark.usefixtures("uncompiled_kernels")
def test_builtin_tangents_match_central_differences(kind, rank):
    x, transform = normal(2, *SPATIAL_SHAPES[rank], 2), make_transform(kind, rank=rank)
    size = NUM_PARAMETERS[kind][rank - 1]
    assert transform.stddevs.tolist() == [0.1] * size
    assert_close(transform.transform(x, np.zeros((2, size))), x, 0)
    tangents = array(transform.tangents(x))
    for j, axis in enumerate(np.eye(size)):
        forward, backward = (
            array(transform.transform(x, np.tile(h * axis, (2, 1)))) for h in (5e-4, -5e-4)
        )
        assert_close(tangents[:, j], (forward - backward) / 1e-3, 0.02)
    direction = normal(2, size)
    assert_close(transform.tangent(x, direction), np.einsum("nk,nk...->n...", direction, tangents))


@pytest.mark.usefixtures("uncompiled_kernels")
def test_builtin_result_is_independent_of_layout():
    x, xi = normal(2, 8, 10, 3), 0.1 * normal(2, 7)
    expected = array(kl.handwriting().transform(x, xi))
    first = kl.handwriting(data_format="channels_first").transform(x.transpose(0, 3, 1, 2), xi)
    assert_close(first, expected.transpose(0, 3, 1, 2))
    assert_close(kl.handwriting().transform(x[..., 1], xi), expected[..., 1])


@pytest.mark.parametrize(
    ("dtype", "result", "tolerance"),
    [
        ("float32", "float32", 1e-6),
        ("mixed_float16", "float16", 1e-3),
        ("bfloat16", "bfloat16", 1e-2),
    ],
)
@pytest.mark.usefixtures("uncompiled_kernels")
def test_builtin_converts_uint8_to_compute_dtype(dtype, result, tolerance):
    x = np.random.default_rng(0).integers(256, size=(2, 300, 8, 1)).astype("uint8")
    y = kl.Rotation(0.2, seed=1, dtype=dtype)(x, training=True)
    assert keras.backend.standardize_dtype(y.dtype) == result
    assert_close(y, array(kl.Rotation(0.2, seed=1)(x.astype("float32"), training=True)), tolerance)


@pytest.mark.backends("tensorflow")
def test_builtin_keeps_float64_precision():
    x = np.random.default_rng(0).normal(size=(1, 5, 5, 1))
    assert_close(kl.Rotation(0.1).transform(x, [[np.pi / 2]]), np.rot90(x, axes=(1, 2)), 1e-10)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kl.Rotation(0.1)(normal(2, 8, 8)), "signals.*images"),
        (lambda: kl.Rotation(0.1)(normal(2, 64)), "flat input"),
        (lambda: kl.handwriting()(normal(2, 64)), "flat input"),
        (lambda: kl.handwriting()(normal(8, 8, 3)), "Batch the data first"),
        (lambda: kl.Rotation(0.1, rank=1), "`rank`"),
        (lambda: kl.Translation([0.1, 0.2, 0.3], rank=2), "`stddev`"),
        (lambda: kl.Translation(0.1).transform(blob(8, 8), np.zeros((2, 3))), r"`xi`.*\(2, 2\)"),
        (lambda: kl.Translation(0.1).tangent(blob(8, 8), np.zeros(2)), "`direction`"),
        (lambda: kl.Transform().tangents(normal(2, 3)), "`stddevs`"),
    ],
)
def test_builtin_rejects_invalid_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("kind", "stddev", "units"),
    [(kl.Rotation, 15, "radians"), (kl.Translation, 4, "fraction"), (kl.Scaling, 10, "logarithm")],
)
def test_stddev_in_wrong_units_raises_unless_stored(kind, stddev, units):
    with pytest.raises(ValueError, match=units):
        kind(stddev)
    assert kind.from_config({**kind(0.1).get_config(), "stddev": stddev}).stddev == stddev


@pytest.mark.parametrize("kind", [kl.Brightness, kl.Contrast])
def test_unused_fill_mode_raises_unless_stored(kind):
    with pytest.raises(ValueError, match="fill_mode"):
        kind(0.1, fill_mode="wrap")
    stored = {
        "stddev": 0.1,
        "rank": 1,
        "data_format": "channels_last",
        "fill_mode": "wrap",
        "fill_value": 0.0,
    }
    assert kind.from_config(stored).stddevs.tolist() == [0.1]


@pytest.mark.backends("tensorflow")
def test_kernels_log_no_retracing_warning(caplog):
    for _ in range(7):
        kl.Brightness(0.1)(np.zeros((2, 3)), training=True)
    assert not caplog.text
