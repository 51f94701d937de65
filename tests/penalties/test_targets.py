import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    array,
    assert_close,
    blob,
    derivative,
    flat,
    gradient,
    normal,
    sequential,
)
from keras import layers, ops

import keras_bayesreg as kbr
from keras_bayesreg import layers as kl
from keras_bayesreg import penalties
from keras_bayesreg.penalties.targets import STORED_AUTO_KIND

pytestmark = pytest.mark.usefixtures("uncompiled_kernels")

RNG = np.random.default_rng(0)
SHIFT = kl.Translation(0.1, seed=0)


def get_fit_logs(net, transform, x, y, loss="mse", sample_weight=None, trace=False, **options):
    model = kbr.TangentPropModel(net, transform, **options)
    model.compile(
        keras.optimizers.SGD(0.0), loss, run_eagerly=BACKEND == "tensorflow" and not trace
    )
    history = model.fit(x, y, 64, verbose=0, sample_weight=sample_weight).history
    return {name: values[0] for name, values in history.items()}


class Centroid(layers.Layer):
    def call(self, x):
        rows, columns = np.indices(x.shape[1:3], "float32")[..., None]
        mass = ops.sum(x, axis=(1, 2))
        return ops.concatenate(
            [ops.sum(x * ops.array(p), (1, 2)) / mass for p in (columns, rows)], 1
        )


@pytest.mark.parametrize("options", [{}, {"estimator": "exact"}, {"penalty": "taylor"}])
@pytest.mark.parametrize("targets", ["map", "points"])
def test_equivariant_model_has_zero_penalty_and_loss(targets, options):
    x = blob(32, 32) ** 3
    net = sequential((32, 32, 1), layers.Rescaling(2.0) if targets == "map" else Centroid())
    net.add(layers.Dense(net.output_shape[-1], use_bias=False, kernel_initializer="identity"))
    transform, y = kl.Compose([kl.Translation(0.04), kl.Rotation(0.2), kl.Flip()]), array(net(x))
    transformed, fixed = (
        get_fit_logs(net, transform, x, y, targets=t, augment=True, trace=t != "fixed", **options)
        for t in (targets, "fixed")
    )
    assert all(transformed[name] < 1e-3 * fixed[name] for name in fixed)


def test_map_point_and_class_outputs_train_together():
    x = keras.Input((16, 16, 1))
    outputs = {
        "mask": layers.Dense(1, use_bias=False, kernel_initializer="ones")(x),
        "points": layers.Reshape((2, 2))(layers.Concatenate()([Centroid()(x)] * 2)),
        "kind": layers.Dense(2, "softmax")(layers.GlobalMaxPooling2D()(x)),
    }
    net, images = keras.Model(x, outputs), blob(16, 16) ** 3
    y = {**net.predict_on_batch(images), "kind": np.arange(2)}
    losses = {"mask": "mse", "points": "mae", "kind": "sparse_categorical_crossentropy"}
    actual = get_fit_logs(
        net, kl.Flip(), images, y, losses, augment=True, targets={"points": "points"}
    )
    assert actual["loss"] == pytest.approx(
        -np.log(net.predict_on_batch(images)["kind"].diagonal()).mean(), 1e-4
    )


def test_penalties_vanish_for_equivariant_convolution():
    net, x = sequential((16, 16, 1), layers.Conv2D(2, 1)), blob(16, 16)
    net.compile(loss="mse")
    shift, y = kl.Translation(0.1), array(net(x))
    for measure in (
        lambda **k: array(kbr.tangent_penalty(net, x, shift, **k)).sum(),
        lambda **k: array(penalties.average_error(net, x, y, shift, "mse", 2, **k)).sum(),
        lambda **k: penalties.sensitivity(net, x, shift, **k)["Translation"],
        lambda **k: penalties.error_curve(net, x, y, shift, [0.2], **k).item(),
    ):
        assert measure() < 1e-5 * measure(targets="fixed")
    with pytest.raises(ValueError, match="only fixed targets"):
        penalties.taylor_penalty(net, x, y, shift, "mse")


@pytest.mark.parametrize("modes", [1, 9], ids=["by tangents", "by outputs"])
def test_map_penalty_and_gradient_match_float64_differences(modes):
    net, x = sequential((6,), layers.Dense(6, "tanh", False)), normal(3, 6)
    warp = kl.Elastic(0.1, modes=modes, rank=1)
    waves = np.sin(np.pi * np.outer(1 + np.arange(modes), np.arange(6) + 0.5) / 6)
    velocities = 0.1 * 6 * np.sqrt(2 / modes) * waves

    def differentiate_steps(a):
        padded = np.pad(a, [(0, 0), (1, 1)], "edge")
        return (padded[:, 2:] - padded[:, :-2]) / 2

    def compute_expected(w):
        y, total = np.tanh(x @ w), 0
        for v in velocities:
            change = derivative(
                lambda h, v=v: np.tanh((x - h * v * differentiate_steps(x.astype(float))) @ w)
            )
            total += np.square(change + v * differentiate_steps(y))[:, 1:-1].sum(1) / 2
        return total

    w, step = array(net.weights[0]), normal(6, 6, seed=1).astype(float)
    assert_close(kbr.tangent_penalty(net, x, warp), compute_expected(w), 1e-4)
    actual = flat(gradient(lambda: kbr.tangent_penalty(net, x, warp), net.weights)) @ step.ravel()
    assert actual == pytest.approx(
        derivative(lambda h: compute_expected(w + h * step).sum(), 1e-4), 1e-3
    )


@pytest.mark.parametrize(
    "loss", ["sparse_categorical_crossentropy", "categorical_crossentropy", "dice"]
)
def test_masks_keep_classes_and_exclude_outside_positions(loss):
    labels = 2 * np.kron(RNG.integers(2, size=(16, 2, 2)), np.ones((1, 8, 8), int))
    x = np.eye(3, dtype="float32")[labels]
    sparse = "sparse" in loss  # From probabilities, Keras cannot differentiate that on PyTorch.
    last = layers.Dense(3, None if sparse else "softmax", False, keras.initializers.Identity(9))
    net = sequential((16, 16, 3), last)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True) if sparse else loss
    # Outside the input the image is zero, so the model is wrong there.
    shift, y = kl.Translation(0.2, fill_mode="constant"), labels if sparse else x
    transformed, fixed = (
        get_fit_logs(net, shift, x, y, loss, augment=True, targets=t, trace=t != "fixed")["loss"]
        for t in ("auto", "fixed")
    )
    assert transformed < 0.05 * fixed


def test_custom_classification_loss_receives_whole_classes():
    def loss(t, y):
        fractions = ops.sum(ops.abs(t - ops.round(t)))
        return keras.losses.CategoricalCrossentropy()(t, ops.softmax(y)) + 1e6 * fractions

    x = np.eye(3, dtype="float32")[RNG.integers(3, size=(4, 8, 8))]
    net = sequential((8, 8, 3), layers.Dense(3))
    assert get_fit_logs(net, kl.Rotation(0.5), x, x, loss, augment=True, trace=True)["loss"] < 3
    assert np.isfinite(flat(net.weights)).all()


@pytest.mark.parametrize("permuted", [False, True])
def test_map_accepts_either_layout(permuted):
    last = layers.Permute((2, 3, 1)) if permuted else layers.Identity()
    net, x = (
        sequential((2, 8, 12), layers.PReLU("ones", shared_axes=[2, 3]), last),
        normal(4, 2, 8, 12),
    )
    rotation = kl.Rotation(0.3, data_format="channels_first")
    assert max(get_fit_logs(net, rotation, x, array(net(x)), augment=True).values()) < 1e-8


def test_position_weights_are_transformed_with_targets():
    x = np.zeros((64, 16, 1), "float32")
    x[:, 8] = 1  # The network is wrong only here, where the weight is zero.
    net = sequential((16, 1), layers.Dense(1, use_bias=False, kernel_initializer="ones"))
    actual = get_fit_logs(net, kl.Flip(rank=1), x, 0 * x, sample_weight=1 - x[..., 0], augment=True)
    assert actual["loss"] == 0


def test_inputs_sharing_a_warp_share_xi():
    image, depth = keras.Input((8, 8, 1)), keras.Input((8, 8, 1))
    net, x = (
        keras.Model([image, depth], layers.Dense(1)(layers.Flatten()(image - depth))),
        blob(8, 8),
    )
    rotation = kl.Rotation(0.3)
    shared = [kl.Compose([rotation, kl.Brightness(0.0)]), rotation]
    assert max(get_fit_logs(net, shared, [x, x], np.zeros(2), augment=True).values()) < 1e-10
    assert array(kbr.tangent_penalty(net, [x, x], shared)).max() < 1e-10
    assert array(kbr.tangent_penalty(net, [x, x], [rotation, kl.Rotation(0.3)])).min() > 1e-5
    with pytest.raises(ValueError, match="different geometric transforms"):
        kbr.tangent_penalty(
            keras.Model([image, depth], image - depth), [x, x], [rotation, kl.Rotation(0.3)]
        )


class Shift(kl.Transform):
    def transform(self, x, xi):
        return kl.Translation(0.1, rank=1, fill_mode="wrap")._compute_transform(x, xi)


class MapShift(Shift):
    def transform_map(self, y, xi):
        return self.transform(y, xi)


def test_custom_transform_declares_target_transform():
    net, x = sequential((16, 1), layers.Dense(1)), blob(16)
    with pytest.raises(ValueError, match="Shift does not declare"):
        kbr.tangent_penalty(net, x, Shift([0.1]))
    fixed = array(kbr.tangent_penalty(net, x, Shift([0.1]), targets="fixed")).sum()
    assert array(kbr.tangent_penalty(net, x, MapShift([0.1]))).sum() < 1e-3 * fixed
    labels = np.arange(16, dtype="float32")[None, :, None] % 3
    shifted = MapShift([0.1]).transform_target(
        "labels", *map(ops.array, (labels, [[2 / 16]], x[:1]))
    )
    assert_close(shifted, np.roll(labels, 2, 1))


@pytest.mark.parametrize("last", [lambda: layers.Cropping2D(1), lambda: layers.Reshape((32, 2))])
def test_auto_targets_reject_ambiguous_map(last):
    with pytest.raises(ValueError, match="may or may not move"):
        kbr.tangent_penalty(sequential((8, 8, 1), last()), blob(8, 8), kl.Rotation(0.1))


def test_targets_reject_mismatched_outputs():
    net = sequential((8, 1), layers.Dense(3))
    with pytest.raises(ValueError, match="structure of the outputs"):
        kbr.tangent_penalty(
            keras.Model(net.inputs, net.outputs),
            blob(8),
            kl.Translation(0.1, rank=1),
            targets={"typo": "points"},
        )
    with pytest.raises(ValueError, match="not a map like the output"):
        get_fit_logs(
            net, kl.Translation(0.1, rank=1), blob(8), np.ones((2, 3)), "ctc", augment=True
        )


def test_point_targets_reject_normalized_coordinates():
    net = sequential((8, 8, 1), layers.Flatten(), layers.Dense(2))
    with pytest.raises(ValueError, match="in pixels"):
        get_fit_logs(net, kl.Rotation(0.1), blob(8, 8), np.full((2, 2), 0.5), targets="points")


@pytest.mark.parametrize("loss", ["mae", "huber", "mse"])
def test_default_strength_is_independent_of_target_units(loss):
    def compute_penalty_ratio(unit):
        keras.utils.set_random_seed(0)
        net = sequential((3,), layers.Dense(1), layers.Rescaling(unit))
        actual = get_fit_logs(
            net, kl.Noise(0.1), normal(32, 3), unit * normal(32, seed=1), loss, estimator="exact"
        )
        return actual["penalty"] / actual["loss"]

    assert compute_penalty_ratio(1e5) == pytest.approx(compute_penalty_ratio(1.0), 1e-3)


def make_vector_model(input_shape, output_shape, activation=None, loss=None):
    dense = layers.Dense(int(np.prod(output_shape)))
    stack = layers.Flatten(), dense, layers.Reshape(output_shape), layers.Activation(activation)
    model = sequential(input_shape, *stack)
    model.compile(loss=loss)
    return model


@pytest.mark.parametrize(
    ("input_shape", "output_shape", "activation", "loss"),
    [
        ((4, 4, 1), (2,), None, "mse"),
        ((4, 4, 1), (4,), "sigmoid", "mae"),
        ((4, 4, 1), (1, 2), None, None),
        ((4, 4, 4, 1), (3,), None, "huber"),
        ((8, 1), (1,), None, "mse"),
    ],
)
def test_auto_targets_reject_possible_points(input_shape, output_shape, activation, loss):
    model = make_vector_model(input_shape, output_shape, activation, loss)
    shift, x = kl.Translation(0.1, rank=len(input_shape) - 1), normal(2, *input_shape)
    with pytest.raises(ValueError, match='`targets="points"`'):
        penalties.average_error(model, x, normal(2, *output_shape), shift, loss, 1)


def test_fit_rejects_possible_points_before_any_update():
    model = make_vector_model((4, 4, 1), (2,))
    wrapper, weights = kbr.TangentPropModel(model, kl.Translation(0.1)), flat(model.weights)
    wrapper.compile("sgd", "mse")
    with pytest.raises(ValueError, match='`targets="points"`'):
        wrapper.fit(normal(2, 4, 4, 1), 2 + normal(2, 2), verbose=0)
    assert_close(flat(model.weights), weights, 0)


@pytest.mark.parametrize(
    ("size", "activation", "loss", "options"),
    [
        (3, None, "mse", {}),
        (2, "softmax", None, {}),
        (2, None, keras.losses.BinaryCrossentropy(from_logits=True), {}),
        (2, "exponential", "poisson", {}),
        (2, None, kbr.losses.HeteroscedasticLikelihood(), {}),
        (2, None, None, {"on": "logits"}),
        (2, None, "mse", {"targets": STORED_AUTO_KIND}),
    ],
)
def test_auto_targets_fix_vectors_that_are_not_points(size, activation, loss, options):
    model, x = make_vector_model((4, 4, 1), (size,), activation, loss), normal(2, 4, 4, 1)
    expected = array(kbr.tangent_penalty(model, x, SHIFT, **{**options, "targets": "fixed"}))
    assert_close(kbr.tangent_penalty(model, x, SHIFT, **options), expected)


def compute_berhu_loss(t, y):
    return ops.mean(ops.maximum(ops.abs(t - y), ops.square(t - y)), axis=-1)


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("loss", ["mse", "mae", compute_berhu_loss])
def test_regression_map_of_integers_is_interpolated(loss, dtype):
    depth = RNG.integers(256, size=(2, 4, 4, 1)).astype(dtype)
    identity = sequential((4, 4, 1), layers.Identity())
    assert array(penalties.average_error(identity, depth, depth, SHIFT, loss, 2)).max() < 1e-3


def test_class_indices_of_custom_loss_are_not_interpolated():
    def compute_fraction(t, y):
        return ops.abs(t - ops.round(t))

    model, labels = sequential((4, 4, 1), layers.Dense(3)), RNG.integers(3, size=(2, 4, 4))
    errors = penalties.average_error(
        model, normal(2, 4, 4, 1), 1.0 * labels, SHIFT, compute_fraction, 2
    )
    assert not array(errors).any()
