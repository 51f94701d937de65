"""What accelerators do differently, emulated on a CPU."""

import types

import keras
import numpy as np
import pytest
from helpers import array, assert_close, normal, sequential
from keras import layers

import keras_bayesreg as kbr
from keras_bayesreg._backend import backend
from keras_bayesreg._model import gradient_checks
from keras_bayesreg._model.stateless import StatelessModel
from keras_bayesreg.compression.distillation.student import Student


@pytest.mark.backends("torch")
@pytest.mark.parametrize("seed", range(3))
def test_gradient_checks_tolerate_tf32(seed, monkeypatch):
    import torch

    def round_to_tf32(t):  # To 10 bits.
        bits = (t.detach().contiguous().view(torch.int32) + 0x1000) & ~0x1FFF
        return t + (bits.view(torch.float32) - t.detach())

    keras.utils.set_random_seed(seed)
    net, x, rotation = (
        kbr.models.convnet((16, 16, 1), 3),
        normal(4, 16, 16, 1),
        kbr.layers.Rotation(0.1),
    )
    clone, conv2d = kbr.with_prior(net, None), torch.nn.functional.conv2d
    expected = array(kbr.tangent_penalty(clone, x, rotation))
    monkeypatch.setattr(
        torch.nn.functional,
        "conv2d",
        lambda a, w, *r, **k: conv2d(round_to_tf32(a), round_to_tf32(w), *r, **k),
    )
    assert (
        gradient_checks.choose_difference_step(StatelessModel(net), keras.ops.array(x), [0]) is None
    )
    assert_close(kbr.tangent_penalty(net, x, rotation), expected, 0.05)
    net.compile(loss="sparse_categorical_crossentropy")
    assert not kbr.Posterior(net, x, np.arange(4) % 3)._state.laplace.linearization.explicit_weights


@pytest.mark.backends("torch")
@pytest.mark.parametrize("is_accessible", [True, False])
def test_checkpoint_rng_rewinds_device_generator(is_accessible, monkeypatch):
    import torch

    generator = torch.Generator()

    def dropout(a, p, **_):
        return a if a.is_meta else a * (torch.rand(a.shape, generator=generator) > p) / (1 - p)

    class Device:
        get_rng_state, set_rng_state = generator.get_state, generator.set_state

    monkeypatch.setattr(torch.nn.functional, "dropout", dropout)
    if is_accessible:
        monkeypatch.setattr(torch, "get_device_module", lambda device: Device)
    # With x = 1 and t = 0, the loss is y², and a brightness shift moves y by y itself.
    net = sequential((50,), layers.Dropout(0.5), layers.Dense(1, use_bias=False))
    model = kbr.TangentPropModel(net, kbr.layers.Brightness(1.0), strength=2.0, fraction=1.0)
    model.compile(keras.optimizers.SGD(0.0), "mse")
    history = model.fit(np.ones((2000, 50)), np.zeros(2000), 2000, verbose=0).history
    assert history["penalty"] == pytest.approx(history["loss"], 1e-4 if is_accessible else 0.15)


@pytest.mark.backends("tensorflow")
def test_compress_creates_no_int32_variable(monkeypatch):
    dtypes, fit = set(), Student.fit

    def record_dtypes(student, *args, **options):
        dtypes.update(variable.dtype for variable in student.variables)
        return fit(student, *args, **options)

    monkeypatch.setattr(Student, "fit", record_dtypes)
    net, x = sequential((16,), layers.Dense(32), layers.Dense(1)), normal(64, 16)
    net.compile("adam", "mse", jit_compile=True)
    kbr.compress(net, x, x[:, 0], ratio=3, epochs=2, verbose=0)
    assert "float32" in dtypes
    assert "int32" not in dtypes


@pytest.mark.backends("tensorflow")
@pytest.mark.parametrize("is_plugin", [True, False])
def test_jit_kernel_avoids_xla_on_plugin_gpu(is_plugin, monkeypatch):
    import tensorflow as tf

    options, function = {}, tf.function
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: ["GPU:0"])
    monkeypatch.setattr(tf.test, "is_built_with_gpu_support", lambda: not is_plugin)
    monkeypatch.setattr(
        tf, "function", lambda f, **arguments: options.update(arguments) or function(f)
    )
    assert backend.jit_kernel(lambda x: 2 * x)(tf.ones(())) == 2
    assert options["jit_compile"] is not is_plugin


@pytest.mark.backends("jax")
def test_tangent_penalty_avoids_cudnn_lstm(monkeypatch):
    import jax
    from jax.experimental import rnn

    sizes = types.SimpleNamespace(compute_rnn_workspace_reserve_space_sizes=lambda *a, **k: (8, 8))
    net, x = sequential((5, 2), layers.LSTM(3), layers.Dense(1)), normal(4, 5, 2)
    shift = kbr.layers.Translation(0.1, rank=1)
    monkeypatch.setattr("keras.src.backend.jax.rnn._is_gpu_available", lambda: True, raising=False)
    monkeypatch.setattr(rnn, "gpu_rnn", sizes)
    if "rnn_fwd" not in str(jax.make_jaxpr(net)(x)):
        pytest.skip("This Keras does not use cuDNN on JAX.")
    gradient_fn = jax.grad(lambda x: kbr.tangent_penalty(net, x, shift, targets="fixed").sum())
    assert "rnn_fwd" not in str(jax.make_jaxpr(gradient_fn)(x))
