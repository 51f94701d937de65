"""A prior has its stated strength for every likelihood, output rank and way of attaching it."""

import itertools
import os

import keras
import numpy as np
import pytest
from helpers import array, assert_close, normal, sequential
from keras import layers, losses
from scipy import optimize
from sklearn.linear_model import LogisticRegression, PoissonRegressor

import keras_bayesreg as kbr
from keras_bayesreg.regularizers import GaussianPrior

NUM_EXAMPLES, PRECISION, NOISE_PRECISION, NUM_STEPS = 12, 3.0, 2.0, 100
POSITION_SHAPES = {2: (), 3: (4,), 4: (2, 3)}


def solve_ridge(x, t, precision=PRECISION):
    hessian = NOISE_PRECISION * x.T @ x + precision * np.eye(x.shape[1])
    return np.linalg.solve(hessian, NOISE_PRECISION * x.T @ t)


def solve_softmax(x, labels):
    return LogisticRegression(alpha=PRECISION, fit_intercept=False, tol=1e-8).fit(x, labels).coef_.T


def solve_binary(x, t):
    return np.hstack([solve_softmax(x, column) for column in t.T])


def solve_poisson(x, t):
    regressor = PoissonRegressor(alpha=PRECISION / len(x), fit_intercept=False, tol=1e-8)
    return np.stack([regressor.fit(x, column).coef_ for column in t.T], axis=1)


def solve_heteroscedastic(x, t):
    def compute_objective(w):
        mean, log_sigma = (x @ w.reshape(-1, 2)).T
        residuals = (t[:, 0] - mean) / np.exp(log_sigma)
        return np.sum(residuals**2 / 2 + log_sigma) + PRECISION * w @ w / 2

    return optimize.minimize(compute_objective, np.zeros(2 * x.shape[1])).x.reshape(-1, 2)


# name: (units, activation, loss factory, targets for noisy scores, float64 solver)
LIKELIHOODS = {
    "gaussian": (
        3,
        None,
        lambda: kbr.losses.GaussianLikelihood(NOISE_PRECISION),
        lambda z: z,
        solve_ridge,
    ),
    "heteroscedastic": (
        2,
        None,
        kbr.losses.HeteroscedasticLikelihood,
        lambda z: z[..., :1],
        solve_heteroscedastic,
    ),
    "binary": (3, "sigmoid", lambda: "binary_crossentropy", lambda z: 1.0 * (z > 0), solve_binary),
    "one_hot": (
        3,
        "softmax",
        lambda: "categorical_crossentropy",
        lambda z: np.eye(3)[z.argmax(-1)],
        lambda x, t: solve_softmax(x, t.argmax(-1)),
    ),
    "sparse": (
        3,
        None,
        lambda: losses.SparseCategoricalCrossentropy(from_logits=True),
        lambda z: z.argmax(-1),
        lambda x, t: solve_softmax(x, t[:, 0]),
    ),
    "poisson": (3, "exponential", losses.Poisson, lambda z: np.floor(np.abs(z)), solve_poisson),
}


@keras.saving.register_keras_serializable("tests")
class LinearModel(keras.Model):
    def __init__(self, dense, **kwargs):
        super().__init__(**kwargs)
        self.dense = dense

    def call(self, x):
        return self.dense(x)


def make_dense(units=3, activation=None, prior=None):
    return layers.Dense(units, activation, False, "zeros", kernel_regularizer=prior)


def make_prior(precision=PRECISION, **kwargs):
    return GaussianPrior(precision, num_examples=NUM_EXAMPLES, **kwargs)


def attach_prior(method, shape, units, activation, directory):
    dense = make_dense(units, activation, make_prior())
    if method == "regularizer":
        return sequential(shape, dense)
    if method == "subclass":
        return LinearModel(dense)
    if method == "tangent_prop":
        return kbr.TangentPropModel(
            sequential(shape, dense), kbr.layers.Noise(0.1), targets="fixed", strength=0.0
        )
    network = sequential(shape, make_dense(units, activation))
    model = kbr.with_prior(network, make_prior(), centered=method == "centered")
    if method == "loaded":
        model.save(directory / "model.keras")
        return keras.saving.load_model(directory / "model.keras")
    if method == "outer":
        model.compile("sgd", "binary_crossentropy", loss_weights=7.0)
        return sequential(shape, model)
    return model


def make_data(rank=3):
    x = normal(NUM_EXAMPLES, *POSITION_SHAPES[rank], 2)
    return x, x @ normal(2, 3, seed=1) + normal(*x.shape[:-1], 3, seed=2)


def fit_kernel(model, loss, x, t, sample_weight=None, **compile_arguments):
    """Minimize the compiled loss on the full batch, and return the first kernel."""
    schedule = keras.optimizers.schedules.CosineDecay(0.15, NUM_STEPS)
    optimizer = keras.optimizers.Adam(schedule, beta_1=0.6, beta_2=0.9)
    model.compile(optimizer, loss, steps_per_execution=NUM_STEPS, **compile_arguments)
    x, t, sample_weight = keras.tree.map_structure(
        lambda a: a if a is None else np.concatenate([a] * NUM_STEPS), (x, t, sample_weight)
    )
    model.fit(x, t, NUM_EXAMPLES, sample_weight=sample_weight, shuffle=False, verbose=0)
    return array(model.trainable_weights[0])


def compute_step(model, loss, kernel, x, t, sample_weight=None, **compile_arguments):
    """Return the norm of the gradient at `kernel`, relative to its norm at zero."""
    model.compile(keras.optimizers.SGD(1.0), loss, **compile_arguments)
    norms = []
    for start in (kernel, 0 * kernel):
        model.trainable_weights[0].assign(start)
        model.train_on_batch(x, t, sample_weight)
        norms.append(np.linalg.norm(array(model.trainable_weights[0]) - start))
    return norms[0] / norms[1]


def flatten_positions(*arrays):
    num_rows = arrays[0][..., 0].size
    return [a.reshape(num_rows, -1).astype("float64") for a in arrays]


METHODS = ("regularizer", "with_prior", "loaded", "outer", "subclass", "centered", "tangent_prop")
ALL_CASES = list(itertools.product(LIKELIHOODS, POSITION_SHAPES, METHODS))
# Each likelihood at each rank, and each method at least twice. KBR_ALL_CASES=1 runs the product.
CASES = [
    (*pair, method)
    for pair, method in zip(
        itertools.product(LIKELIHOODS, POSITION_SHAPES), itertools.cycle(METHODS)
    )
]


@pytest.mark.parametrize(
    ("likelihood", "rank", "method"), ALL_CASES if os.getenv("KBR_ALL_CASES") else CASES
)
def test_fit_reaches_the_posterior_mode(likelihood, rank, method, tmp_path):
    units, activation, make_loss, make_targets, solve = LIKELIHOODS[likelihood]
    x, scores = make_data(rank)
    t = make_targets(scores)
    model = attach_prior(method, x.shape[1:], units, activation, tmp_path)
    assert_close(fit_kernel(model, make_loss(), x, t), solve(*flatten_positions(x, t)), 2e-3)


@pytest.fixture(scope="module")
def binary_problem():
    x, scores = make_data()
    t = 1.0 * (scores > 0)
    return x, t, solve_binary(*flatten_positions(x, t))


@pytest.mark.parametrize(
    ("reduction", "loss_weight", "weight_shape"),
    [
        ("sum", None, None),
        ("sum_over_batch_size", 0.2, (4,)),
        ("mean_with_sample_weight", None, (4,)),
        ("mean_with_sample_weight", None, (1,)),
    ],
)
def test_mode_is_invariant_to_reduction_loss_weight_and_unit_weights(
    binary_problem, reduction, loss_weight, weight_shape
):
    x, t, mode = binary_problem
    model = sequential((4, 2), make_dense(3, "sigmoid", make_prior()))
    weights = weight_shape and np.ones((NUM_EXAMPLES, *weight_shape))
    loss = losses.BinaryCrossentropy(reduction=reduction)
    assert compute_step(model, loss, mode, x, t, weights, loss_weights=loss_weight) < 1e-4


@pytest.mark.parametrize("axis", [1, 2])
def test_mode_is_invariant_to_an_axis_of_length_1(binary_problem, axis):
    x, t, mode = binary_problem
    x, t = np.expand_dims(x, axis), np.expand_dims(t, axis)
    model = sequential(x.shape[1:], make_dense(3, "sigmoid", make_prior()))
    assert compute_step(model, "binary_crossentropy", mode, x, t) < 1e-4


def test_mode_is_equivariant_to_scaling_and_shifting_the_data():
    x, t = make_data()
    kernel = solve_ridge(*flatten_positions(x - x.mean((0, 1)), t - t.mean((0, 1))))
    bias = t.mean((0, 1)) - x.mean((0, 1)) @ kernel
    x_scale, x_shift, t_scale, t_shift = 20.0, 30.0, 0.1, -0.5
    kernel = kernel * t_scale / x_scale
    bias = t_scale * bias + t_shift - x_shift * kernel.sum(0)
    prior = make_prior(PRECISION * (x_scale / t_scale) ** 2)
    dense = layers.Dense(3, kernel_regularizer=prior)
    model = sequential((4, 2), dense)
    dense.bias.assign(bias)
    dense.bias.trainable = False
    loss = kbr.losses.GaussianLikelihood(NOISE_PRECISION / t_scale**2)
    assert compute_step(model, loss, kernel, x_scale * x + x_shift, t_scale * t + t_shift) < 1e-4


@pytest.mark.parametrize("padding", ["mask", "ignore_class", "sample_weight"])
def test_mode_is_invariant_to_padding(padding):
    x, scores = make_data()
    labels = scores.argmax(-1)
    is_real = np.arange(4) < 1 + np.arange(NUM_EXAMPLES)[:, None] % 4
    mode = solve_softmax(x[is_real].astype("float64"), labels[is_real])
    masking = [layers.Masking()] if padding == "mask" else []
    model = sequential((None, 2), *masking, make_dense(3, "softmax", make_prior()))
    loss = losses.SparseCategoricalCrossentropy(
        ignore_class=-1 if padding == "ignore_class" else None
    )
    labels = np.where(is_real, labels, -1 if padding == "ignore_class" else 0)
    weights = 1.0 * is_real if padding == "sample_weight" else None
    assert compute_step(model, loss, mode, x * is_real[..., None], labels, weights) < 1e-4


def test_loss_scale_follows_an_output_size_that_varies_between_batches():
    model = sequential((None, 2), make_dense(3, "sigmoid", make_prior()))
    model.trainable_weights[0].assign(np.ones((2, 3)))
    model.compile(keras.optimizers.SGD(1.0), "binary_crossentropy")
    batches = ((np.zeros((2, n, 2), "float32"), np.zeros((2, n, 3), "float32")) for n in (1, 5))
    model.fit(batches, steps_per_epoch=2, shuffle=False, verbose=0)
    expected = np.prod([1 - PRECISION / NUM_EXAMPLES / (3 * n) for n in (1, 5)])
    assert_close(model.trainable_weights[0], np.full((2, 3), expected))


def test_loss_scale_is_that_of_the_likelihood_among_several_outputs(binary_problem):
    x, t, mode = binary_problem
    inputs = keras.Input((4, 2))
    outputs = {"labels": make_dense(3, "sigmoid", make_prior())(inputs), "copy": 2 * inputs}
    loss, loss_weights = (
        {"labels": "binary_crossentropy", "copy": "mse"},
        {"labels": 0.3, "copy": 9},
    )
    model, targets = keras.Model(inputs, outputs), {"labels": t, "copy": x}
    assert compute_step(model, loss, mode, x, targets, loss_weights=loss_weights) < 1e-4


def test_loss_scale_argument_applies_to_a_custom_loss(binary_problem):
    x, t, mode = binary_problem
    model = sequential((4, 2), make_dense(3, "sigmoid", make_prior(loss_scale=1 / 12)))
    assert compute_step(model, lambda t, y: losses.binary_crossentropy(t, y), mode, x, t) < 1e-4


def test_loss_scale_reaches_a_prior_in_add_loss(binary_problem):
    class Regularized(layers.Dense):
        def __init__(self):
            super().__init__(3, "sigmoid", use_bias=False)
            self.prior = make_prior()

        def call(self, x):
            self.add_loss(self.prior(self.kernel))
            return super().call(x)

    x, t, mode = binary_problem
    assert compute_step(sequential((4, 2), Regularized()), "binary_crossentropy", mode, x, t) < 1e-4


@pytest.mark.backends("torch")
@pytest.mark.filterwarnings("ignore::UserWarning")  # TorchDynamo warns about Keras's own code.
def test_loss_scale_survives_torch_compile(binary_problem):
    import torch

    x, t, mode = binary_problem
    model = sequential((4, 2), make_dense(3, "sigmoid", make_prior()))
    model.train_step = torch.compile(model.train_step, backend="eager")
    assert compute_step(model, "binary_crossentropy", mode, x, t) < 1e-4
