"""Write the `.keras` fixtures of one release, and the values that the release computes from them.

    PYTHONPATH=<checkout of the release> python write_models.py <prefix> <output_directory>

The prefix `v0.3` is commit 9ea8345, and `v0.5` is a7fbf06. Both ran on TensorFlow. Never write a
committed fixture again: add a prefix for the new release.
"""

import sys
from pathlib import Path

import keras
import numpy as np
from keras import layers

import keras_bayesreg as kbr


def make_transforms(is_version_0_3):
    kl = kbr.layers
    transforms = [
        kl.Translation([0.1, 0.05], fill_mode="constant", fill_value=0.5, name="translation"),
        kl.Rotation(0.2, fill_mode="nearest", distribution="uniform", seed=3, name="rotation"),
        kl.Scaling(0.1, fill_mode="wrap", name="scaling"),
        kl.Stretch(0.1, name="stretch"),
        kl.Shear(0.1, data_format="channels_first", name="shear"),
        kl.Elastic(0.03, modes=2, name="elastic"),
        kl.Thickness(0.02, name="thickness"),
        kl.Contrast(0.2, name="contrast"),
        kl.Noise(0.1, name="noise"),
        kl.Compose([kl.Rotation(0.2), kl.Translation(0.1), kl.Contrast(0.1)], name="compose"),
        kl.Brightness(0.1, name="brightness_default"),
        kl.Brightness(20.0, name="brightness_large_stddev"),
    ]
    if is_version_0_3:
        return transforms
    return [
        *transforms,
        kl.Brightness(0.1, relative=True, name="brightness_relative"),
        kl.Brightness(0.1, relative=False, name="brightness_absolute"),
        kl.Flip(axis=0, name="flip"),
    ]


def write_transforms(path, is_version_0_3):
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(2, 6, 5, 2)).astype("float32")
    transforms = make_transforms(is_version_0_3)
    inputs = keras.Input(x.shape[1:])
    keras.Model(inputs, [transform(inputs) for transform in transforms]).save(path)
    references = {"x": x, "names": [transform.name for transform in transforms]}
    for transform in transforms:
        stddevs = np.asarray(transform.stddevs)
        xi = (np.abs(rng.normal(size=len(stddevs))) * stddevs * [[1], [-1]]).astype("float32")
        references[f"{transform.name}.stddevs"] = stddevs
        references[f"{transform.name}.xi"] = xi
        references[f"{transform.name}.transformed"] = transform.transform(x, xi)
        references[f"{transform.name}.tangent"] = transform.tangent(x, xi)
        if transform.name.startswith("brightness"):
            references[f"{transform.name}.transformed_bytes"] = transform.transform(255 * x, xi)
            table = 255 * x.reshape(2, -1)
            references[f"{transform.name}.transformed_table"] = transform.transform(table, xi)
    return references


def write_trained_model(path, model, x, y):
    """Train and save `model`, and record its state and the result of one more step."""
    for _ in range(3):
        model.train_on_batch(x, y)
    model.save(path)
    weights = [w for w in model.trainable_weights if w.name != "mixture"]
    references = {"x": x, "y": y, "predictions": model.predict_on_batch(x)}
    for index, weight in enumerate(weights):
        if prior := weight.regularizer:
            references[f"penalty.{index}"] = getattr(prior, "penalty", prior)(weight)
            references[f"loss_scale.{index}"] = getattr(prior, "loss_scale", 1.0)
        if isinstance(prior, kbr.regularizers.MixtureOfGaussiansPrior):
            references[f"mixture.{index}"] = [prior.means, prior.stddevs, prior.mixing]
    before = [weight.numpy() for weight in weights]
    model.train_on_batch(x, y)
    updates = [(weight.numpy() - old).ravel() for weight, old in zip(weights, before, strict=True)]
    return {**references, "next_update": np.concatenate(updates)}


def write_priors(path, is_version_0_3):
    rng, kr = np.random.default_rng(1), kbr.regularizers
    priors = {
        "gaussian": kr.GaussianPrior([1.0, 2.0, 4.0], mean=0.1, num_examples=8),
        "mixture": kr.MixtureOfGaussiansPrior(3, strength=0.5, num_examples=8),
        "pinned": kr.MixtureOfGaussiansPrior(
            means=[0.0, -0.5, 0.4],
            stddevs=[0.02, 0.2, 0.3],
            zero_mixing=0.6,
            precision_hyperprior=(3.0, 0.1),
            mixing_hyperprior=2.0,
            strength=0.1,
            num_examples=8,
        ),
    }
    bias_prior = kr.LaplacePrior(0.5, num_examples=8)
    model = keras.Sequential(
        [
            keras.Input((3,)),
            layers.Dense(4, "tanh", bias_regularizer=bias_prior, name="gaussian"),
            layers.Dense(4, "tanh", name="mixture"),
            layers.Dense(1 if is_version_0_3 else 3, "sigmoid", name="pinned"),
        ]
    )
    model = kbr.with_prior(model, lambda layer: priors[layer.name])
    model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy")
    y = rng.integers(2, size=(8, model.output_shape[-1])).astype("float32")
    return write_trained_model(path, model, rng.normal(size=(8, 3)).astype("float32"), y)


def write_with_priors(path, is_version_0_3):
    x, y = np.random.default_rng(2).normal(size=(2, 8, 2, 1)).astype("float32")
    prior = kbr.regularizers.GaussianPrior(30.0, num_examples=8)
    if is_version_0_3:
        model = keras.Sequential([keras.Input((2, 1)), layers.Bidirectional(layers.SimpleRNN(1))])
        model, y = kbr.with_prior(model, prior), y[..., 0]
        model.compile(keras.optimizers.SGD(0.05), kbr.losses.GaussianLikelihood(2.0))
    else:
        model = keras.Sequential([keras.Input((2, 1)), layers.Dense(3, "tanh"), layers.Dense(2)])
        model = kbr.with_prior(model, prior, centered=True)
        loss = kbr.losses.HeteroscedasticLikelihood()
        model.compile(keras.optimizers.SGD(0.05), loss, loss_weights=0.5)
    assert type(model).__name__ == "WithPriors"
    return write_trained_model(path, model, x, y)


def write_tangent_prop(path, is_version_0_3):
    rng, kl = np.random.default_rng(3), kbr.layers
    prior = kbr.regularizers.GaussianPrior(2.0, num_examples=4)
    network = keras.Sequential(
        [
            keras.Input((4, 4, 1)),
            kl.LocallyConnected2D(2, 3, activation="tanh", kernel_regularizer=prior),
            kl.Subsampling2D(),
            layers.Flatten(),
            layers.Dense(2, kernel_regularizer=prior),
        ]
    )
    transform = kl.Compose([kl.Rotation(0.2), kl.Contrast(0.3)])
    model = kbr.TangentPropModel(
        network, transform, targets="fixed", strength=0.5, estimator="exact", augment=False
    )
    loss = kbr.losses.GaussianLikelihood([2.0, 3.0])
    model.compile(keras.optimizers.SGD(0.05, momentum=0.5), loss, metrics=["mae"])
    x, y = (rng.normal(size=shape).astype("float32") for shape in [(4, 4, 4, 1), (4, 2)])
    return write_trained_model(path, model, x, y)


def main(prefix, output_directory):
    is_version_0_3, references = prefix == "v0.3", {}
    writers = [write_transforms, write_priors, write_with_priors]
    for write in writers if is_version_0_3 else [*writers, write_tangent_prop]:
        keras.utils.set_random_seed(0)
        name = write.__name__.removeprefix("write_")
        values = write(Path(output_directory, f"{prefix}_{name}.keras"), is_version_0_3)
        references |= {f"{name}/{key}": np.asarray(value) for key, value in values.items()}
    np.savez_compressed(Path(output_directory, f"{prefix}_references.npz"), **references)


if __name__ == "__main__":
    main(*sys.argv[1:])
