import gc
import tracemalloc

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_same_weights, flat, mlp, normal, sequential
from keras import layers, ops

import keras_bayesreg as kbr

pytestmark = pytest.mark.usefixtures("uncompiled_kernels")
X, T = normal(16, 3), normal(16, 2, seed=1)


def make_model(net, loss="mse", **kwargs):
    model = kbr.TangentPropModel(net, kbr.layers.Noise(0.3), **kwargs)
    model.compile(keras.optimizers.SGD(0.1), loss)
    return model


def insert_non_finite(values, value=np.nan):
    values = values.copy()
    values[-1, :2] = value
    return values


@pytest.mark.parametrize(
    "data",
    [
        {"x": insert_non_finite(X), "y": T},
        {"x": X, "y": insert_non_finite(T, np.inf), "validation_data": (X, T)},
        {"x": tf.data.Dataset.from_tensor_slices((insert_non_finite(X), T)).batch(8)},
    ],
    ids=["inputs", "targets", "data set"],
)
def test_fit_reports_non_finite_data_and_skips_its_batch(data):
    nets, options = (mlp(), mlp()), {"shuffle": False, "verbose": 0}
    size = {"batch_size": 8} if "y" in data else {}
    with pytest.raises(ValueError, match="NaN or infinite values: 2 in this epoch"):
        make_model(nets[0], estimator="exact").fit(**data, **size, **options, epochs=3)
    make_model(nets[1], estimator="exact").fit(X[:8], T[:8], **options)
    np.testing.assert_allclose(flat(nets[0].weights), flat(nets[1].weights), atol=1e-6)


def test_train_on_batch_returns_a_nan_loss_for_non_finite_data():
    logs = make_model(mlp()).train_on_batch(insert_non_finite(X), T, return_dict=True)
    assert np.isnan(logs["loss"])


def test_custom_loss_receives_nan_targets():
    def compute_masked_loss(t, y):
        return ops.mean(ops.square(ops.where(ops.isnan(t), y, t) - y), axis=-1)

    net, t = mlp(), insert_non_finite(T)
    expected = np.nansum((net.predict(X, verbose=0) - t) ** 2) / t.size
    assert make_model(net, compute_masked_loss).fit(X, t, verbose=0).history["loss"] == [
        pytest.approx(expected)
    ]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((X[:0], T[:0]), "no examples"),
        ((tf.data.Dataset.from_tensors((X, T)).take(0),), "no examples"),
        ((tf.data.Dataset.from_tensors((X, T)).repeat(),), "endless"),
    ],
)
def test_fit_rejects_empty_and_infinite_data(data, message):
    with pytest.raises(ValueError, match=message):
        make_model(mlp()).fit(*data, verbose=0)


@pytest.mark.backends("tensorflow")
@pytest.mark.filterwarnings("ignore:Your input ran out of data")
def test_fit_rejects_a_dataset_that_a_filter_empties():
    dataset = tf.data.Dataset.from_tensors((X, T)).filter(lambda x, t: False)
    with pytest.raises(ValueError, match="no examples"):
        make_model(mlp()).fit(dataset, shuffle=False, verbose=0)


@pytest.mark.backends("tensorflow")
def test_fit_accepts_distributed_and_sparse_datasets():
    dataset = tf.data.Dataset.from_tensors((X, T))
    forms = (
        dataset,
        tf.distribute.OneDeviceStrategy("CPU:0").experimental_distribute_dataset(dataset),
        dataset.map(lambda x, t: (tf.sparse.from_dense(x), t)),
    )
    nets = [mlp() for _ in forms]
    for net, form in zip(nets, forms, strict=True):
        make_model(net, estimator="exact").fit(form, steps_per_epoch=1, shuffle=False, verbose=0)
        assert_same_weights(net, nets[0])


def test_check_finite_false_passes_nan_to_the_network():
    net = sequential((3,), layers.Lambda(ops.nan_to_num), mlp())
    expected = np.mean((net.predict(np.nan_to_num(insert_non_finite(X)), verbose=0) - T) ** 2)
    history = make_model(net, check_finite=False).fit(insert_non_finite(X), T, verbose=0).history
    assert history["loss"] == [pytest.approx(expected, 1e-5)]
    assert np.isfinite(flat(net.weights)).all()


def test_fit_accepts_an_infinite_dataset_with_steps_per_epoch():
    model = make_model(mlp())
    infinite = tf.data.Dataset.from_tensors((X, T)).repeat()
    model.fit(infinite, steps_per_epoch=3, epochs=2, shuffle=False, verbose=0)
    assert int(model.optimizer.iterations.numpy()) == 6


def test_fit_is_determined_by_the_seed():
    def train_model(seed):
        keras.utils.set_random_seed(seed)
        prior = kbr.regularizers.MixtureOfGaussiansPrior(3, num_examples=16)
        hidden = layers.Dense(4, kernel_initializer="ones", kernel_regularizer=prior)
        net = sequential((3,), hidden, layers.Dropout(0.2), layers.Dense(2, None, True, "ones"))
        make_model(net, augment=True).fit(X, T, batch_size=8, epochs=2, verbose=0)
        return flat(net.weights).tolist()

    assert train_model(1) == train_model(1) != train_model(2)


def test_long_fit_neither_leaks_nor_retraces():
    traces, usage = [], []
    prior = kbr.regularizers.GaussianPrior(num_examples=16)
    net = mlp(kernel_regularizer=prior)
    model = make_model(net, kbr.losses.GaussianLikelihood(), augment=True)

    objective = model._compute_objective
    vars(model)["_compute_objective"] = lambda data: traces.append(1) or objective(data)

    def record_usage(epoch, logs):
        if epoch == 10:
            tracemalloc.start()
        if epoch in (20, 59):
            gc.collect()
            usage.append((tracemalloc.get_traced_memory()[0], len(gc.get_objects()), len(traces)))

    callbacks = [
        kbr.callbacks.EvidenceTuning(X, T, every=5),
        keras.callbacks.LambdaCallback(on_epoch_end=record_usage),
    ]
    try:
        model.fit(X, T, batch_size=8, epochs=60, callbacks=callbacks, verbose=0)
    finally:
        tracemalloc.stop()
    grown_bytes, grown_objects, retraced = np.subtract(usage[1], usage[0])
    assert grown_bytes < 300_000  # Python's caches of types are still filling.
    assert grown_objects < 400
    assert retraced == 0 or keras.config.backend() == "torch"  # Which traces nothing.
