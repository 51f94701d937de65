import os

import pytest
from helpers import run_python

POOLING_SCRIPT = """
import numpy as np, tensorflow as tf
from keras import ops
from keras_bayesreg._utils.autodiff import jvp

for rank in (1, 2, 3):
    x, v = np.random.default_rng(0).normal(size=(2, 3, *[5] * rank, 2)).astype("float32")
    pool = lambda x: ops.max_pool(ops.tanh(x), 3, 1, "same")
    traced = tf.function(lambda x, v: jvp(lambda xs: [pool(xs[0])], [x], [v])[0], autograph=False)
    expected = (pool(x + 1e-3 * v) - pool(x - 1e-3 * v)) / 2e-3
    print(np.mean(np.abs(traced(x, v) - expected) < 1e-2))
"""


@pytest.mark.backends("tensorflow")
def test_jvp_of_stride_1_max_pooling_matches_differences_without_onednn():
    output = run_python("-c", POOLING_SCRIPT, env={**os.environ, "TF_ENABLE_ONEDNN_OPTS": "0"})
    assert [float(fraction) > 0.95 for fraction in output.split()] == [
        True
    ] * 3  # Some cross a tie.
