import keras
import numpy as np
import pytest
from helpers import array, assert_close, normal, sequential
from keras import layers, ops
from scipy import stats

import keras_bayesreg as kbr
from keras_bayesreg import layers as kl


class Power(kl.Transform):
    def transform(self, x, xi):
        return x ** ops.exp(xi[:, :1]) + xi[:, 1:]


class Shift(kl.Transform):
    """Linear interpolation by hand, which has a kink at zero."""

    def transform(self, x, xi):
        share = xi - ops.floor(xi)
        index = ops.cast(ops.arange(5, dtype="float32") - ops.floor(xi), "int32")
        here, there = (ops.take_along_axis(x, i % 5, axis=1) for i in (index, index - 1))
        return (1 - share) * here + share * there


@keras.saving.register_keras_serializable("tests")
class Offsets(kl.Transform):
    def __init__(self, stddev=0.1, **kwargs):
        super().__init__(**kwargs)
        self.stddev = stddev

    def build(self, shape):
        self.stddevs = [self.stddev] * shape[-1]

    def transform(self, x, xi):
        return x + keras.ops.reshape(xi, (-1, *[1] * (len(x.shape) - 2), xi.shape[1]))


@pytest.mark.parametrize(
    ("distribution", "reference"),
    [("normal", stats.norm(0, 2)), ("uniform", stats.uniform(-(12**0.5), 2 * 12**0.5))],
)
def test_call_samples_distribution_only_in_training(distribution, reference):
    layer, x = (
        kl.Noise([2.0, 0.0], distribution=distribution, seed=3),
        np.zeros((3000, 2), "float32"),
    )
    first, second = array(layer(x, training=True)), array(layer(x, training=True))
    assert stats.kstest(first[:, 0], reference.cdf).pvalue > 0.01
    assert not first[:, 1].any()
    assert (first[:, 0] != second[:, 0]).all()
    assert not array(layer(x, training=False)).any()


def test_custom_transform_gets_derivatives_by_autodiff():
    x = np.random.default_rng(0).uniform(0.2, 2, (3, 4)).astype("float32")
    transform = Power([0.5, 2.0])
    assert_close(transform.tangents(x), np.stack([x * np.log(x), np.ones_like(x)], 1))
    assert_close(transform.drift(x), 0.25 * x * np.log(x) * (1 + np.log(x)), 1e-4)
    assert_close(Shift([1.0]).tangents([[0.0, 0, 1, 0, 0]]), [[[0, -0.5, 0, 0.5, 0]]])


@pytest.mark.parametrize(
    ("s", "message"),
    [
        (lambda x, xi: x + ops.round(xi), "lost or zero"),
        (lambda x, xi: x + ops.stop_gradient(xi), "lost or zero"),
        (lambda x, xi: x + xi + x * ops.stop_gradient(xi), "lost or zero"),
        (lambda x, xi: x * xi, "unchanged at xi = 0"),
    ],
)
def test_custom_transform_with_wrong_derivative_raises(s, message):
    faulty = type("Faulty", (kl.Transform,), {"transform": lambda self, x, xi: s(x, xi)})
    with pytest.raises(ValueError, match=message):
        faulty([0.1]).tangents(normal(2, 3))


def test_get_config_stores_custom_arguments():
    class Gain(kl.Transform):
        def __init__(self, stddev=0.1, shape=None, **kwargs):
            super().__init__([stddev], **kwargs)

    class Power(kl.Transform):
        def __init__(self, base=2.0, **kwargs):
            super().__init__(**kwargs)
            self.base = base

        def get_config(self):
            return {**super().get_config(), "base": self.base}

    for transform in (Gain(0.5, distribution="uniform"), Power(3.0, stddevs=np.array([0.5]))):
        clone = type(transform).from_config(transform.get_config())
        assert (clone.stddevs.tolist(), clone.distribution) == ([0.5], transform.distribution)
    with pytest.raises(NotImplementedError, match="Gain needs a `get_config`"):
        Gain(shape=np.tanh).get_config()


@pytest.mark.parametrize(
    "make", [lambda: kl.Translation(0.1), lambda: kl.Noise(0.1), kl.photos, Offsets]
)
def test_assigned_stddevs_are_saved(make, tmp_path):
    net = sequential((4, 4, 2), transform := make())
    transform.stddevs = expected = np.linspace(0.2, 0.3, len(transform.stddevs))
    net.save(tmp_path / "net.keras")
    assert_close(keras.saving.load_model(tmp_path / "net.keras").layers[0].stddevs, expected)


@pytest.mark.usefixtures("uncompiled_kernels")
def test_assigned_stddevs_apply_to_next_fit():
    model = kbr.TangentPropModel(
        sequential((3,), layers.Dense(1)), kl.Compose([kl.Brightness(1.0)])
    )
    model.compile(keras.optimizers.SGD(0.0), "mse")
    before = model.fit(normal(4, 3), normal(4), verbose=0).history["penalty"][0]
    model.transform.stddevs *= 3
    assert model.fit(normal(4, 3), normal(4), verbose=0).history["penalty"] == pytest.approx(
        [9 * before], 1e-4
    )


class Augmented(keras.Model):
    def __init__(self):
        super().__init__()
        self.noise = kl.Noise(1.0)

    def call(self, x):
        return self.noise(x)


@pytest.mark.parametrize("make_model", [Augmented, lambda: sequential((3,), kl.Noise(1.0))])
def test_call_inside_model_augments_only_in_training(make_model):
    model, x = make_model(), np.zeros((2, 3), "float32")
    assert not array(model(x)).any()
    assert not array(model.call(ops.array(x))).any()
    assert array(model(x, training=True)).all()
