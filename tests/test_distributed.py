"""Run the recipes of docs/distributed.md, in processes of their own on loopback."""

import json
import os
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_close, flat, run_python

PAGE = (Path(__file__).parents[1] / "docs" / "distributed.md").read_text(encoding="utf-8")
MODEL, MIRRORED, WORKERS_START, WORKERS, JAX_START, JAX = re.findall(
    r"```python\n(.*?)```", PAGE, re.S
)
TWO_CPUS = """
import tensorflow as tf
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
"""
PRINT = (
    "print('\\n', np.concatenate([w.numpy().ravel() for w in model.trainable_weights]).tolist())"
)
DRAWS = """
with strategy.scope():
    noise = kbr.layers.Noise(1.0, seed=0)
draws = strategy.run(lambda: noise(tf.zeros((1, 4)), training=True)).values
assert (draws[0] != draws[1]).numpy().all()
"""


def find_free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def assert_matches_single_process(script, *environments, model=MODEL):
    def run_worker(environment):
        output = run_python("-c", script + PRINT, env={**os.environ, **environment}, timeout=300)
        return np.array(json.loads(output.splitlines()[-1]))

    with ThreadPoolExecutor(len(environments)) as executor:
        results = list(executor.map(run_worker, environments))
    namespace = {}
    exec(model + JAX, namespace)
    for actual in results:
        assert_close(actual, flat(namespace["model"].trainable_weights), 1e-5)


@pytest.mark.backends("tensorflow")
def test_mirrored_strategy_matches_single_process():
    assert_matches_single_process(TWO_CPUS + MODEL + MIRRORED + DRAWS, {})


@pytest.mark.backends("tensorflow")
@pytest.mark.parametrize("penalty", ["tangent", "taylor"])
def test_mirrored_strategy_applies_sample_weights(penalty):
    model = MODEL.replace("estimator=", f"penalty={penalty!r}, estimator=")
    model += "dataset = dataset.map(lambda x, y: (x, y, tf.exp(x[:, 3])))\n"
    assert_matches_single_process(TWO_CPUS + model + MIRRORED, {}, model=model)


@pytest.mark.backends("tensorflow")
def test_multi_worker_strategy_matches_single_process():
    cluster = {"worker": [find_free_address(), find_free_address()]}
    configs = ({"cluster": cluster, "task": {"type": "worker", "index": i}} for i in range(2))
    assert_matches_single_process(
        WORKERS_START + MODEL + WORKERS, *({"TF_CONFIG": json.dumps(c)} for c in configs)
    )


@pytest.mark.backends("jax")
def test_jax_data_parallel_matches_single_process():
    shared = {"COORDINATOR": find_free_address(), "PROCESSES": "2"}
    assert_matches_single_process(
        JAX_START + MODEL + JAX, *({**shared, "PROCESS_ID": str(i)} for i in range(2))
    )


@pytest.mark.backends("tensorflow")
def test_mirrored_strategy_shards_unlabeled_data():
    script = """
import keras, numpy as np, keras_bayesreg as kbr

def train_model():
    keras.utils.set_random_seed(0)
    net = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    noise = kbr.layers.Noise(1.0)
    noise.sample = keras.ops.ones_like
    model = kbr.TangentPropModel(net, noise, estimator="exact", unlabeled_strength=100.0)
    model.compile(keras.optimizers.SGD(0.05), "mse")
    x = np.random.normal(size=(40, 3))
    model.fit(x[:8], x[:8, 0], 4, steps_per_epoch=5, verbose=0, unlabeled=x)
    return net.get_weights()[0]

with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
    replicated = train_model()
np.testing.assert_allclose(replicated, train_model(), 1e-4)
"""
    run_python("-c", TWO_CPUS + script, timeout=300)
