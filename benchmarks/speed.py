"""Time each feature beside its best alternative, on TensorFlow with default `compile` settings."""

import argparse
import math
import tempfile
from pathlib import Path

import common
import keras
import numpy as np
import tensorflow as tf
from invariance_accuracy import make_keras_augmentation
from keras import layers

import keras_bayesreg as kbr
from keras_bayesreg import layers as kl

RNG = np.random.default_rng(0)


def make_batch(*shape):
    return RNG.random(shape, "float32"), RNG.integers(10, size=shape[0])


class ForwardModeModel(keras.Model):
    """Tangent propagation with one `ForwardAccumulator` pass for each tangent."""

    def __init__(self, net, transform):
        super().__init__()
        self.net, self.transform = net, transform

    def build(self, shape):
        self.transform.build(shape)

    def call(self, x):
        return self.net(x)

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        loss = super().compute_loss(x, y, y_pred, sample_weight)
        for tangent, stddev in zip(
            tf.unstack(self.transform.tangents(x), axis=1), self.transform.stddevs, strict=True
        ):
            with tf.autodiff.ForwardAccumulator(x, tangent) as accumulator:
                y = self.net(x)
            loss += tf.reduce_mean(tf.square(float(stddev) * accumulator.jvp(y)))
        return loss


def time_tangent_step():
    def make_tangent_model(transform, **kwargs):
        return kbr.TangentPropModel(kbr.models.convnet(), transform, **kwargs)

    thirty = kl.Compose([kl.handwriting(), kl.Elastic(0.02), *(kl.Contrast(0.1) for _ in range(5))])
    models = {
        "plain": kbr.models.convnet(),
        "handwriting()": make_tangent_model(kl.handwriting()),
        "handwriting(), augment=True": make_tangent_model(kl.handwriting(), augment=True),
        "1 tangent": make_tangent_model(kl.Rotation(0.1)),
        "30 tangents": make_tangent_model(thirty),
    }
    report_step_times(models)


def time_forward_mode():
    report_step_times(
        {
            "ours": kbr.TangentPropModel(kbr.models.convnet(), kl.handwriting()),
            "ForwardAccumulator": ForwardModeModel(kbr.models.convnet(), kl.handwriting()),
        }
    )


def report_step_times(models):
    x, y = make_batch(30 * 128, 28, 28, 1)
    fits = {name: common.make_fit_fn(model, x, y, 128) for name, model in models.items()}
    common.print_times(
        "A step of 128 through fit, convnet", common.measure_best_times(fits, rounds=4), per=30
    )


def measure_tangent_memory():
    for shape in ((128, 28, 28, 1), (32, 224, 224, 3)):
        x, y = make_batch(*shape)
        peaks = []
        for wrap in (lambda net: net, lambda net: kbr.TangentPropModel(net, kl.handwriting())):
            fit = common.make_fit_fn(wrap(kbr.models.convnet(shape[1:])), x, y, len(x))
            fit()
            tf.config.experimental.reset_memory_stats("CPU:0")
            held = tf.config.experimental.get_memory_info("CPU:0")["current"]
            fit()
            peaks.append((tf.config.experimental.get_memory_info("CPU:0")["peak"] - held) / 2**20)
        print(
            f"Peak memory of a step, {shape}: plain {peaks[0]:.0f} MiB, tangent {peaks[1] / peaks[0]:.2f}×"
        )


def time_warps():
    def make_repeated_call(layer, x, repeats, wrap):
        f = wrap(lambda x: layer(x, training=True))
        return lambda: [f(x) for _ in range(repeats)]

    for shape, repeats in (((128, 28, 28, 1), 20), ((32, 224, 224, 3), 1)):
        x = tf.constant(make_batch(*shape)[0])
        four = kl.Compose([kl.Rotation(0.17), kl.Translation(0.05), kl.Scaling(0.1), kl.Shear(0.1)])
        pairs = {
            "four warps": (four, keras.Sequential(make_keras_augmentation())),
            "one warp": (kl.Rotation(0.17), layers.RandomRotation(0.05)),
            "elastic": (kl.Elastic(0.02), layers.RandomElasticTransform()),
        }
        for name, (ours, theirs) in pairs.items():
            contenders = {
                f"{who}, {how}": make_repeated_call(layer, x, repeats, wrap)
                for how, wrap in (("in tf.function", tf.function), ("eager", lambda f: f))
                for who, layer in (("ours", ours), ("Keras", theirs))
            }
            contenders["ours, under XLA"] = make_repeated_call(
                ours, x, repeats, tf.function(jit_compile=True)
            )
            common.print_times(
                f"{name}, {shape}", common.measure_best_times(contenders, rounds=3), per=repeats
            )


def time_mixture():
    def make_gradient_fn(penalty, size, components, **options):
        prior = kbr.regularizers.MixtureOfGaussiansPrior(components, num_examples=1)
        w = tf.Variable(0.1 * RNG.standard_normal(size, "float32"))

        @tf.function(**options)
        def f():
            with tf.GradientTape() as tape:
                value = penalty(prior, w)
            return value, tape.gradient(value, [w, *prior.trainable_weights])

        return f

    def compute_broadcast_penalty(prior, w):
        mu, sigma, log_pi = prior.mixture()
        z = (w[:, None] - mu) / sigma
        return -tf.reduce_sum(
            tf.reduce_logsumexp(log_pi - tf.math.log(sigma * math.sqrt(2 * math.pi)) - z * z / 2, 1)
        )

    def compute_our_penalty(prior, w):
        return prior.penalty(w)

    contenders = {
        "ours": make_gradient_fn(compute_our_penalty, 266_200, 17),
        "broadcast logsumexp": make_gradient_fn(compute_broadcast_penalty, 266_200, 17),
        "broadcast logsumexp under XLA": make_gradient_fn(
            compute_broadcast_penalty, 266_200, 17, jit_compile=True
        ),
    }
    repeated = {name: lambda f=f: [f() for _ in range(10)] for name, f in contenders.items()}
    common.print_times(
        "Mixture value and gradients, 266,200 weights, 17 components",
        common.measure_best_times(repeated, 15),
        10,
    )
    sizes = [(2_500_000, 17), (2_500_000, 4), (2_500_000, 64), (25_000_000, 17)]
    scaling = {
        f"{n:,} weights, {j} components": make_gradient_fn(compute_our_penalty, n, j)
        for n, j in sizes
    }
    common.print_times("Its growth", common.measure_best_times(scaling, rounds=3))


def time_prior_step():
    priors = {
        "plain": None,
        "Gaussian prior": kbr.regularizers.GaussianPrior(num_examples=60_000),
        "mixture prior": kbr.regularizers.MixtureOfGaussiansPrior(17, num_examples=60_000),
    }
    models = {name: kbr.with_prior(common.make_lenet300(), prior) for name, prior in priors.items()}
    x, y = make_batch(200 * 128, 28, 28, 1)
    fits = {name: common.make_fit_fn(model, x, y, 128) for name, model in models.items()}
    common.print_times(
        "A step of 128 through fit, LeNet-300-100", common.measure_best_times(fits, 5), per=200
    )


def time_weights_file():
    net = keras.Sequential([keras.Input((5000,)), layers.Dense(5000)])
    net.layers[0].kernel.assign(
        RNG.choice(np.float32([0, 0, 0, 0, 0, -2, -1, 1, 2, 3]), (5000, 5000))
    )
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "net.kbr")
        contenders = {
            "save_weights": lambda: kbr.compression.save_weights(net, path),
            "load_weights": lambda: kbr.compression.load_weights(net, path),
        }
        common.print_times(
            "25 million weights, half of them zero", common.measure_best_times(contenders, rounds=1)
        )


def time_locally_connected():
    import tf_keras

    def make_network(k, layer):
        stack = [
            layer(8, 5, 2, activation="relu"),
            layer(16, 3, activation="relu"),
            k.layers.Flatten(),
        ]
        return k.Sequential([k.Input((28, 28, 1)), *stack, k.layers.Dense(10, "softmax")])

    x, y = make_batch(50 * 128, 28, 28, 1)
    contenders = {"ours": (keras, kl), "tf_keras": (tf_keras, tf_keras.layers)}
    fits = {
        name: common.make_fit_fn(make_network(k, source.LocallyConnected2D), x, y, 128, library=k)
        for name, (k, source) in contenders.items()
    }
    common.print_times(
        "A step of 128 through fit, two locally connected layers",
        common.measure_best_times(fits, 3),
        50,
    )


SECTIONS = {
    "prior_step": time_prior_step,
    "tangent_step": time_tangent_step,
    "forward_mode": time_forward_mode,
    "tangent_memory": measure_tangent_memory,
    "warps": time_warps,
    "mixture": time_mixture,
    "weights_file": time_weights_file,
    "locally_connected": time_locally_connected,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    for section in parser.parse_args().only:
        SECTIONS[section]()
