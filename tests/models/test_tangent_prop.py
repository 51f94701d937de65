import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from helpers import (
    array,
    assert_close,
    assert_same_weights,
    blob,
    flat,
    gradient,
    mlp,
    normal,
    sequential,
)
from keras import layers, ops

import keras_bayesreg as kbr
from keras_bayesreg import layers as kl

pytestmark = pytest.mark.usefixtures("uncompiled_kernels")
X, T, LABELS = normal(16, 3), normal(16, 2, seed=1), np.arange(16) % 2
ENTROPY = "sparse_categorical_crossentropy"


def make_model(net, transform=None, loss="mse", learning_rate=0.1, compile_options=(), **kwargs):
    model = kbr.TangentPropModel(net, transform or kl.Noise(0.3), **kwargs)
    model.compile(keras.optimizers.SGD(learning_rate), loss, **dict(compile_options))
    return model


def get_logged_penalty(model, x, y, **kwargs):
    return model.fit(
        x, y, batch_size=len(keras.tree.flatten(y)[0]), shuffle=False, verbose=0, **kwargs
    ).history["penalty"][0]


def test_train_step_descends_the_weighted_loss_and_penalty():
    net, noise, weights = (
        mlp(kernel_regularizer="l2"),
        kl.Noise(0.3),
        np.linspace(0, 2, 16, dtype="float32"),
    )

    def compute_objective():
        errors = keras.losses.mean_squared_error(T, net(X)) + 0.7 * kbr.tangent_penalty(
            net, X, noise
        )
        return ops.mean(errors * ops.array(weights)) + sum(net.losses)

    expected = flat(net.trainable_weights) - 0.1 * flat(
        gradient(compute_objective, net.trainable_weights)
    )
    make_model(net, strength=0.7, estimator="exact").fit(X, T, sample_weight=weights, verbose=0)
    assert_close(flat(net.trainable_weights), expected)


@pytest.mark.parametrize("penalty", ["tangent", "taylor"])
def test_sampled_estimator_is_unbiased(penalty):
    def estimate_penalty(estimator, repeats):
        model = make_model(mlp(), learning_rate=0.0, penalty=penalty, estimator=estimator, seed=0)
        # Unshuffled, so that a subset that was not random would miss most examples.
        x, t = np.repeat(np.tile(X[:4], (repeats, 1)), 16, 0), np.zeros((64 * repeats, 2))
        return model.fit(x, t, batch_size=64, shuffle=False, verbose=0).history["penalty"][0]

    assert estimate_penalty("sampled", 200) == pytest.approx(estimate_penalty("exact", 1), rel=0.06)


def test_fit_at_strength_zero_matches_keras():
    def make_network():
        keras.utils.set_random_seed(1)
        hidden = layers.Dense(4, kernel_regularizer="l2", activity_regularizer="l1")
        return sequential(
            (3,),
            hidden,
            layers.BatchNormalization(),
            layers.Dropout(0.3, seed=0),
            layers.Dense(2, "softmax"),
        )

    plain = make_network()
    plain.compile(keras.optimizers.SGD(0.1), ENTROPY, metrics=["accuracy"])
    model = make_model(
        make_network(), loss=ENTROPY, strength=0.0, compile_options={"metrics": ["accuracy"]}
    )
    options = {"class_weight": {0: 1.0, 1: 3.0}, "validation_data": (X, LABELS), "shuffle": False}
    expected, actual = (
        m.fit(X, LABELS, 8, epochs=2, verbose=0, **options).history for m in (plain, model)
    )
    assert actual.pop("penalty") == [0, 0]
    assert actual == {name: pytest.approx(values, 1e-5) for name, values in expected.items()}
    assert_close(flat(model.model.weights), flat(plain.weights))
    assert model.evaluate(X, LABELS, verbose=0) == pytest.approx(
        plain.evaluate(X, LABELS, verbose=0), 1e-5
    )


@pytest.mark.parametrize(("penalty", "strength"), [("tangent", 2.0), ("taylor", 1.0)])
def test_noise_penalty_on_a_linear_model_is_ridge_regression(penalty, strength):
    net = sequential((3,), layers.Dense(1, use_bias=False))
    model = make_model(
        net, kl.Noise(0.5), strength=strength, penalty=penalty, estimator="exact", learning_rate=0.2
    )
    model.fit(np.tile(X, (60, 1)), np.tile(T[:, 0], 60), batch_size=16, shuffle=False, verbose=0)
    assert_close(
        net.layers[0].kernel[:, 0],
        np.linalg.solve(X.T @ X + 16 * 0.25 * np.eye(3), X.T @ T[:, 0]),
        1e-4,
    )


@pytest.mark.parametrize("activation", ["softmax", None])
def test_taylor_penalty_uses_the_cross_entropy_hessian(activation):
    net = sequential((3,), layers.Dense(4, activation))
    w = array(net.layers[0].kernel)
    p = array(ops.softmax(X @ w.astype("float32")))
    expected = 0.3**2 * np.mean(p @ np.square(w).sum(0) - np.square(p @ w.T).sum(1)) / 2
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=activation is None)
    model = make_model(net, loss=loss, penalty="taylor", estimator="exact")
    assert get_logged_penalty(model, X, LABELS) == pytest.approx(expected, 1e-4)


def test_fit_is_the_same_for_softmax_and_from_logits():
    nets = mlp(activation="softmax"), mlp()
    for net, from_logits in zip(nets, (False, True), strict=True):
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=from_logits)
        make_model(net, loss=loss, strength=5.0, seed=0).fit(X, LABELS, 8, shuffle=False, verbose=0)
    assert_same_weights(*nets)


@pytest.mark.parametrize("estimator", ["exact", "sampled"])
def test_batch_statistics_update_once_and_are_constant_in_the_input(estimator):
    norm = layers.BatchNormalization(momentum=0.5)
    net = sequential((3,), norm, layers.Dense(2))
    w = array(net.layers[1].kernel)
    model = make_model(net, kl.Brightness(1.0), strength=1.0, estimator=estimator)
    expected = np.square((X.var(0) + norm.epsilon) ** -0.5 @ w).sum() / 2
    assert get_logged_penalty(model, X, T) == pytest.approx(expected, 1e-4)
    assert_close(norm.moving_mean, X.mean(0) / 2)


def test_batch_statistics_keep_their_dependence_on_the_weights():
    # The network ignores the scale of its first kernel, so the gradient has no part along it.
    first = layers.Dense(4, use_bias=False)
    net = sequential((3,), first, layers.BatchNormalization(epsilon=1e-9), layers.Dense(2))
    before = array(first.kernel)
    make_model(net, strength=10.0, estimator="exact").fit(X, T, verbose=0)
    step = array(first.kernel) - before
    assert abs((step * before).sum()) < 1e-4 * np.linalg.norm(step) * np.linalg.norm(before)


@pytest.mark.parametrize("options", [{"estimator": "exact"}, {"fraction": 1.0}])
def test_penalty_shares_the_dropout_mask_of_the_loss(options):
    # With x = 1 and t = 0, the loss is y², and a brightness shift moves y by y itself.
    net = sequential((50,), layers.Dropout(0.5), layers.Dense(1, use_bias=False))
    model = make_model(net, kl.Brightness(1.0), strength=2.0, learning_rate=0.0, **options)
    history = model.fit(np.ones((8, 50)), np.zeros(8), epochs=2, verbose=0).history
    assert history["penalty"] == pytest.approx(history["loss"], 1e-4)
    assert history["loss"][0] != history["loss"][1]


def test_sampled_subset_keeps_its_dropout_mask():
    class Gain(kl.Transform):
        def transform(self, x, xi):
            return x * (1 + xi)

    # A gain moves y by y itself, and only one example in four has any y.
    net = sequential((50,), layers.Dropout(0.5), layers.Dense(1, use_bias=False))
    model = make_model(net, Gain(1.0), strength=2.0, learning_rate=0.0, seed=0)
    history = model.fit(np.eye(4, 1) * np.ones(50), np.zeros(4), epochs=12, verbose=0).history
    assert set(np.divide(history["penalty"], history["loss"]).round(3)) == {0, 4}


def test_class_weight_scales_the_penalty():
    net, noise = mlp(activation="softmax"), kl.Noise(0.3)
    expected = np.mean(array(kbr.tangent_penalty(net, X, noise)) * np.where(LABELS, 5, 1))
    model = make_model(net, noise, ENTROPY, strength=1.0, estimator="exact")
    actual = get_logged_penalty(model, X, LABELS, class_weight={0: 1.0, 1: 5.0})
    assert actual == pytest.approx(expected, 1e-5)


class PairDataset(keras.utils.PyDataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return X[5 * index : 5 * index + 5], T[5 * index : 5 * index + 5, :1]


FORMS = {
    "tf.data": lambda: ({"x": tf.data.Dataset.from_tensor_slices((X, T[:, :1])).batch(5)}, {}),
    "PyDataset": lambda: ({"x": PairDataset()}, {}),
    "frame and flat float64 labels": lambda: (
        {"x": pd.DataFrame(X), "y": T[:, 0].astype(float), "batch_size": 5},
        {},
    ),
    "run_eagerly": lambda: (None, {"run_eagerly": True}),
    "steps_per_execution": lambda: (None, {"steps_per_execution": 3}),
    "jit_compile": lambda: (None, {"jit_compile": keras.config.backend() != "torch"}),
}


@pytest.mark.parametrize("form", FORMS)
def test_fit_is_the_same_for_every_data_form_and_execution_mode(form):
    arrays = {"x": X, "y": T[:, :1], "batch_size": 5}
    data, options = FORMS[form]()
    nets = mlp(outputs=1), mlp(outputs=1)
    for net, arguments, extra in zip(nets, (arrays, data or arrays), ({}, options), strict=True):
        model = make_model(
            net, kl.Brightness(1.0), strength=1.0, fraction=1.0, compile_options=extra
        )
        model.fit(**arguments, shuffle=False, verbose=0)
    assert_same_weights(*nets)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_takes_the_same_step(policy):
    def compute_step():
        net = mlp()
        before = flat(net.weights)
        make_model(net, kl.Noise(0.5), strength=1.0, estimator="exact").fit(X / 4, T / 4, verbose=0)
        return flat(net.weights) - before

    expected = compute_step()
    keras.config.set_dtype_policy(policy)
    assert_close(compute_step(), expected, 0.03)


def test_strength_assignment_takes_effect_without_retracing():
    traces = []
    net = sequential((3,), layers.Lambda(lambda x: traces.append(1) or x), mlp())
    model = make_model(net, learning_rate=0.0, strength=1.0, estimator="exact")
    first, count = get_logged_penalty(model, X, T), len(traces)
    model.strength = 3.0
    assert get_logged_penalty(model, X, T) == pytest.approx(3 * first)
    assert len(traces) == count or keras.config.backend() == "torch"


@pytest.mark.backends("tensorflow", "jax")
@pytest.mark.parametrize(
    ("body", "xla"),
    [
        (lambda x: layers.LSTM(2)(x), True),
        (lambda x: layers.GRU(2)(x), True),
        (lambda x: layers.Flatten()(x + resize_twice(layers.Dense(1, "tanh")(x))), False),
    ],
    ids=["LSTM under XLA", "GRU under XLA", "resizing beside a skip"],
)
def test_train_step_descends_the_penalty_without_second_derivatives(body, xla):
    x, inputs, shift = X[..., None], keras.Input((3, 1)), kl.Brightness(1.0)
    net = keras.Model(inputs, body(inputs))
    before, weights = net.get_weights(), net.trainable_weights

    def compute_omega():  # By a wide difference, which needs only first derivatives.
        return ops.mean(ops.sum(ops.square((net(x + 0.02) - net(x - 0.02)) / 0.04), 1)) / 2

    expected, expected_step = array(compute_omega()), flat(gradient(compute_omega, weights))
    options = {"jit_compile": xla}
    model = make_model(net, shift, "mse", 1.0, options, strength=1.0, estimator="exact")
    assert get_logged_penalty(model, x, array(net(x))) == pytest.approx(expected, 2e-3)
    assert_close(flat(before) - flat(weights), expected_step, 0.01)


def resize_twice(x):
    image = layers.Resizing(3, 1)(layers.Resizing(2, 1)(layers.Reshape((3, 1, 1))(x)))
    return layers.Reshape((3, 1))(image)


def test_fit_matches_inputs_and_outputs_by_name(tmp_path):
    a, b = keras.Input((3,), name="a"), keras.Input((3,), name="b")
    net = keras.Model(
        {"a": a, "b": b},
        [layers.Dense(2, name="u")(a + b), layers.Dense(2, "softmax", name="v")(b)],
    )
    x, y, transform = {"a": X, "b": X}, {"u": T, "v": LABELS}, {"b": kl.Noise(0.3)}
    expected = array(kbr.tangent_penalty(net, x, transform)).mean()
    model = make_model(net, transform, {"u": "mse", "v": ENTROPY}, strength=1.0, estimator="exact")
    assert get_logged_penalty(model, x, y) == pytest.approx(expected, 1e-5)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert get_logged_penalty(loaded, x, y) == pytest.approx(get_logged_penalty(model, x, y), 1e-5)


def test_fit_builds_a_network_with_a_frozen_base_from_integer_inputs():
    base = layers.Dense(4, trainable=False, kernel_initializer="ones")
    net = keras.Sequential([base, layers.Dense(2)])
    assert get_logged_penalty(make_model(net), (3 * X).astype("int32"), T) > 0
    assert (array(base.kernel) == 1).all()


def test_augment_trains_on_transformed_inputs():
    net = sequential((1,), layers.Dense(1, kernel_initializer="ones"))
    model = make_model(net, kl.Noise(2.0), learning_rate=0.0, augment=True)
    zeros = np.zeros((4000, 1))
    assert model.fit(zeros, zeros, 2000, verbose=0).history["loss"][0] == pytest.approx(4, rel=0.1)
    assert model.evaluate(zeros, zeros, 2000, verbose=0) == 0


def test_loaded_model_resumes_training(tmp_path):
    x = blob(8, 8, batch=16)
    net = sequential(
        (8, 8, 1),
        layers.Flatten(),
        mlp(
            64,
            activation="softmax",
            kernel_regularizer=kbr.regularizers.MixtureOfGaussiansPrior(num_examples=16),
        ),
    )
    model = kbr.TangentPropModel(net, kl.Rotation(0.2), augment=True)
    model.compile("adam", ENTROPY)
    model.fit(x, LABELS, verbose=0)
    model.strength = 0.5
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for m in (model, loaded):
        m.fit(x, LABELS, shuffle=False, verbose=0)
    assert_same_weights(loaded, model, 1e-6)


def test_constructor_rejects_a_custom_train_step():
    custom = type("Custom", (keras.Model,), {"train_step": lambda self, data: {}})
    with pytest.raises(ValueError, match="its own `train_step`"):
        kbr.TangentPropModel(custom(), kl.Noise(0.1))


def test_augment_keeps_padding_masked():
    pooled = layers.GlobalAveragePooling1D()
    net = sequential((4, 1), layers.Masking(), pooled, layers.Dense(1, kernel_initializer="ones"))
    x = np.tile([[1.0], [1.0], [0.0], [0.0]], (8, 1, 1))
    model = make_model(net, kl.Noise(1e-3), learning_rate=0.0, augment=True)
    assert model.fit(x, np.ones(8), verbose=0).history["loss"][0] < 1e-5


@pytest.mark.parametrize("padding", [0.0, -999.0])
@pytest.mark.parametrize("layout", ["channels_last", "channels_first", "no channels"])
def test_translation_does_not_mix_padding_into_a_signal(padding, layout):
    x = np.tile([padding, 1, 2, 4, padding, padding], (8, 1))
    x, first, options = {
        "channels_last": (np.stack([x, x], 2), layers.Identity(), {}),
        "channels_first": (np.stack([x, x], 1), layers.Permute((2, 1)), {"data_format": layout}),
        "no channels": (x, layers.Reshape((6, 1)), {}),
    }[layout]
    mean = [layers.GlobalAveragePooling1D(), layers.Lambda(lambda h: h[:, :1])]
    net = sequential(x.shape[1:], first, layers.Masking(padding), *mean, layers.Dense(1))
    net.layers[-1].kernel.assign([[1.0]])
    shift = kl.Translation(1 / 6, rank=1, **options)
    model = make_model(net, shift, learning_rate=0.0, strength=1.0, targets="fixed")
    # The central differences of 1, 2, 4, between copies of its ends, are ½, 1½ and 1.
    assert get_logged_penalty(model, x, np.ones(8)) == pytest.approx(1 / 2, 1e-3)


@pytest.mark.parametrize("options", [{}, {"strength": 1.0}, {"penalty": "taylor"}])
def test_penalty_is_independent_of_padding_length(options):
    x = keras.Input((None, 2))
    h = layers.Masking()(x)
    h = layers.Activation(lambda h: ops.cumsum(h, axis=1))(h)  # Masked steps then move too.
    net = keras.Model(x, layers.Dense(2, "softmax")(h))

    def compute_penalty(padding):
        model = make_model(net, kl.Brightness(0.5), ENTROPY, 0.0, estimator="exact", **options)
        x = np.pad(normal(4, 3, 2), [(0, 0), (0, padding), (0, 0)])
        return get_logged_penalty(model, x, np.zeros(x.shape[:2]))

    assert compute_penalty(9) == pytest.approx(compute_penalty(0), 1e-4)


@pytest.mark.parametrize(
    ("first", "value"),
    [(lambda: layers.Dense(2, use_bias=False), 0), (lambda: layers.Rescaling(2, -1), -1)],
)
def test_padding_is_detected_through_preceding_layers(first, value):
    net = sequential((4, 1), first(), layers.Masking(value), layers.GlobalAveragePooling1D())
    x = np.array([[[1.0], [1.0], [0.0], [0.0]]])
    error = kbr.penalties.average_error(net, x, net(x), kl.Noise(1e-4), "mse", samples=2)
    assert array(error).item() < 1e-6


def test_padding_is_detected_only_for_the_masked_input():
    def average_steps(x):
        pooled = layers.GlobalAveragePooling1D()(x)
        return layers.Dense(1, kernel_initializer="ones")(pooled)

    plain, padded = keras.Input((4, 1)), keras.Input((4, 1))
    masked = sequential((4, 1), layers.Rescaling(2.0), layers.Masking())(padded)
    net = keras.Model([plain, padded], average_steps(plain) + average_steps(masked))
    x = np.tile([[1.0], [1.0], [0.0], [0.0]], (8, 1, 1))
    options = {"learning_rate": 0.0, "strength": 1.0, "estimator": "exact"}
    model = make_model(net, [kl.Brightness(1.0), None], **options)
    assert get_logged_penalty(model, [x, x], np.ones(8)) == pytest.approx(1 / 2)
    model = make_model(net, [None, kl.Noise(1e-3)], augment=True, **options)
    assert model.fit([x, x], np.full(8, 2.5), verbose=0).history["loss"][0] < 1e-4


def test_fit_rejects_a_transformed_integer_input():
    inputs = [keras.Input((3,), name="z"), keras.Input((3,), dtype="uint8", name="pixels")]
    net = keras.Model(inputs, layers.Dense(1)(inputs[0] + layers.Rescaling(0.1)(inputs[1])))
    x = {"z": X, "pixels": np.ones((16, 3), "uint8")}
    assert get_logged_penalty(make_model(net, {"z": kl.Noise(1.0)}), x, T[:, 0]) > 0
    with pytest.raises(ValueError, match=r"'pixels'.* uint8.* float32"):
        make_model(net, {"pixels": kl.Noise(1.0)}).fit(x, T[:, 0], verbose=0)


def test_default_strength_is_per_pixel_for_either_class_axis():
    last = sequential((5, 6, 1), layers.Dense(2))
    first = sequential((5, 6, 1), last, layers.Permute((3, 1, 2)))
    x, t = normal(4, 5, 6, 1), np.full((4, 5, 6, 2), 0.5)
    expected = 0.01 * np.var(array(last.layers[0].kernel))  # ½ Σ over 2 centered logits.
    for net, axis in ((last, -1), (first, 1)):
        loss = keras.losses.CategoricalCrossentropy(from_logits=True, axis=axis)
        model = make_model(net, kl.Brightness(1.0), loss, learning_rate=0.0)
        assert get_logged_penalty(model, x, np.moveaxis(t, -1, axis)) == pytest.approx(
            expected, 1e-4
        )


@pytest.mark.parametrize("steps", [1, 20, None])
def test_default_strength_is_per_position_for_any_declared_length(steps):
    net = sequential((steps, 1), layers.Dense(1, kernel_initializer="ones"))
    model, x = make_model(net, kl.Brightness(2.0)), normal(4, steps or 7, 1)
    assert get_logged_penalty(model, x, x) == pytest.approx(model.strength * 2**2 / 2, 1e-4)


def test_penalty_follows_loss_weights():
    x = keras.Input((3,))
    u, v = layers.Dense(2, name="u")(x), layers.Dense(2, name="v")(x)
    net, noise = keras.Model(x, [u, v]), kl.Noise(0.3)
    norms = [np.square(array(net.get_layer(name).kernel)).sum() for name in "uv"]
    options = {"loss_weights": {"u": 0.1, "v": 2.0}}
    model = make_model(net, noise, ["mse", "mse"], 0.0, options, strength=1.0, estimator="exact")
    actual = get_logged_penalty(model, X, [T, T], sample_weight=[np.full(16, 3.0)] * 2)
    assert actual == pytest.approx(3 * 0.3**2 / 2 * (0.1 * norms[0] + 2 * norms[1]), 1e-5)


@pytest.mark.parametrize(
    ("name", "value"), [("augment", True), ("fraction", 1.0), ("on", "outputs"), ("targets", "map")]
)
def test_setting_assigned_after_fit_takes_effect(name, value):
    def get_second_logs(**options):
        keras.utils.set_random_seed(0)
        net, shift = sequential((8, 1), layers.Dense(1, "sigmoid")), kl.Translation(0.1, rank=1)
        shift.sample = lambda x: 0.1 * ops.ones_like(x[:, 0])
        options = {"targets": "fixed", "strength": 1.0, "seed": 0, **options}
        model = make_model(net, shift, "binary_crossentropy", 0.0, **options)
        data = {"x": normal(4, 8, 1), "y": normal(4, 8, 1, seed=1) > 0, "shuffle": False}
        model.fit(**data, verbose=0)
        setattr(model, name, value)
        return model.fit(**data, verbose=0).history

    expected = get_second_logs(**{name: value})
    assert get_second_logs() == {key: pytest.approx(v, 1e-5) for key, v in expected.items()}


def test_fit_rejects_an_invalid_assigned_setting():
    model = make_model(mlp())
    model.fraction = 2
    with pytest.raises(ValueError, match="`fraction` must be at most 1"):
        model.fit(X, T, verbose=0)
    with pytest.raises(AttributeError, match="seed"):
        model.seed = 1


def test_default_strength_follows_whether_fit_augments():
    augmented, default = (make_model(mlp(), augment=augment) for augment in (True, None))
    default.run_eagerly = True
    default.fit(X, T, steps_per_epoch=1, verbose=0, unlabeled=X)
    assert default.strength == augmented.strength
    default.fit(X, T, verbose=0)
    assert default.strength == make_model(mlp()).strength > augmented.strength
    default.strength = 0.5
    default.fit(X, T, steps_per_epoch=1, verbose=0, unlabeled=X)
    assert default.strength == 0.5
