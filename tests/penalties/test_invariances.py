"""Units, axes of length 1, saving and unit weights change only what the mathematics says."""

import keras
import numpy as np
import pytest
from helpers import array, assert_close, flat, normal, sequential
from hypothesis import given
from hypothesis import strategies as st
from keras import layers

import keras_bayesreg as kbr
from keras_bayesreg import layers as kl
from keras_bayesreg import penalties

X, XI = normal(4, 6, 6, 1), 0.1 * normal(4, 12, seed=1)
SIGNALS, TARGETS = normal(4, 8), normal(4, seed=1)


@pytest.fixture(scope="module")
def transform():
    """Every built-in transform that has no units."""
    warps = kl.handwriting(), kl.Flip(rank=2), kl.Elastic(0.02, modes=1, rank=2)
    return kl.Compose([*warps, kl.Contrast(0.1, rank=2), kl.Brightness(0.1, relative=True)])


@given(st.floats(-3, 3), st.floats(-30, 30), st.integers(0, 99))
def test_transforms_commute_with_scaling_and_shifting(transform, log_scale, shift, seed):
    x, scale = normal(*X.shape, seed=seed), 10**log_scale
    rescaled = scale * (x + shift)
    assert_close(
        array(transform.transform(rescaled, XI)) / scale - shift,
        array(transform.transform(x, XI)),
        1e-4,
    )
    assert_close(transform.tangent(rescaled, XI), scale * array(transform.tangent(x, XI)), 1e-4)


@given(st.floats(-3, 3), st.integers(0, 3))
def test_transforms_treat_examples_independently(transform, log_scale, index):
    x = X.copy()
    x[np.arange(4) != index] *= 10**log_scale
    assert_close(transform.transform(x, XI)[index], array(transform.transform(X, XI))[index])


@pytest.mark.usefixtures("uncompiled_kernels")
def test_transforms_ignore_channel_axis_of_length_1(transform):
    for method in (transform.transform, transform.tangent):
        assert_close(method(X[..., 0], XI), array(method(X, XI))[..., 0])


def make_model(shape, *last_layers, input_scale=1.0, input_shift=0.0):
    """Return one function of `input_scale * (x + input_shift)`, whatever the arguments are."""
    keras.utils.set_random_seed(0)
    rescaling = layers.Rescaling(1 / input_scale, -input_shift)
    return sequential(shape, rescaling, layers.Flatten(), layers.Dense(8, "tanh"), *last_layers)


def compute_measures(model, x, y, transform, targets):
    """Return each function of `penalties`, in squared units of the targets."""
    model.compile(loss="mse")
    transform.seed_generator.state.assign([0, 0])
    measures = [
        penalties.tangent_penalty(model, x, transform, targets=targets),
        penalties.average_error(model, x, y, transform, "mse", 2, targets),
        penalties.error_curve(model, x, y, transform, [0.1], targets=targets),
        np.square([*penalties.sensitivity(model, x, transform, targets=targets).values()]),
    ]
    if targets == "fixed":
        measures.append(penalties.taylor_penalty(model, x, y, transform, "mse", targets))
    return list(map(array, measures))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("targets", "y"), [("fixed", TARGETS[:, None]), ("map", normal(4, 8, seed=2))]
)
@pytest.mark.usefixtures("uncompiled_kernels")
def test_penalties_follow_units_and_ignore_axes_of_length_1(targets, y, seed):
    rng, shift = np.random.default_rng(seed), kl.Translation(0.1, rank=1)
    (x_scale, y_scale), (x_shift, y_shift) = (
        (10 ** rng.uniform(-3, 3, 2)).tolist(),
        rng.normal(0, 5, 2).tolist(),
    )
    expected = compute_measures(
        make_model((8,), layers.Dense(y.shape[1])), SIGNALS, y, shift, targets
    )

    last = [layers.Rescaling(y_scale, y_scale * y_shift)]
    last += [layers.Reshape((8, 1))] if targets == "map" else []
    model = make_model(
        (8, 1), layers.Dense(y.shape[1]), *last, input_scale=x_scale, input_shift=x_shift
    )
    model.set_weights(make_model((8,), layers.Dense(y.shape[1])).get_weights())
    x, y = x_scale * (SIGNALS[..., None] + x_shift), y_scale * (y.squeeze() + y_shift)
    for actual, value in zip(compute_measures(model, x, y, shift, targets), expected, strict=True):
        assert_close(actual / y_scale**2, value, 2e-3)


@pytest.mark.parametrize(("targets", "y"), [("map", normal(4, 8, 1)), ("points", 4 + normal(4, 8))])
@pytest.mark.usefixtures("uncompiled_kernels")
def test_training_step_ignores_unit_weights_and_saving(targets, y, tmp_path):
    net = make_model((8,), layers.Reshape(y.shape[1:]))
    options = {"targets": targets, "augment": True, "strength": 1.0, "seed": 0}
    model = kbr.TangentPropModel(net, kl.Translation(0.1, rank=1, seed=0), **options)
    model.compile(keras.optimizers.SGD(0.1), "mse", run_eagerly=True)
    model.optimizer.build(model.trainable_variables)
    model.save(tmp_path / "model.keras")
    expected = model.train_on_batch(SIGNALS, y)
    for weights in (None, np.ones(y.shape[:-1]), np.ones([4, 1][: y.ndim - 1])):
        loaded = keras.saving.load_model(tmp_path / "model.keras")
        assert_close(flat(loaded.train_on_batch(SIGNALS, y, weights)), flat(expected))
        assert_close(flat(loaded.trainable_weights), flat(model.trainable_weights))


@pytest.mark.usefixtures("uncompiled_kernels")
def test_default_strength_ignores_channel_axis_of_length_1():
    def compute_penalty(y):
        net = make_model((8,), layers.Reshape(y.shape[1:]))
        model = kbr.TangentPropModel(net, kl.Translation(0.1, rank=1), estimator="exact")
        model.compile("sgd", "mse", run_eagerly=True)
        return model.train_on_batch(SIGNALS, y, return_dict=True)["penalty"]

    assert compute_penalty(SIGNALS[..., None]) == pytest.approx(compute_penalty(SIGNALS), 1e-4)
