"""`.keras` files of earlier releases load with the values that those releases computed."""

from pathlib import Path

import keras
import numpy as np
import pytest

import keras_bayesreg as kbr

DATA_DIRECTORY = Path(__file__).parent / "data" / "models"
TRAINED_MODELS = [
    ("v0.3", "priors"),
    ("v0.3", "with_priors"),
    ("v0.5", "priors"),
    ("v0.5", "with_priors"),
    ("v0.5", "tangent_prop"),
]


def load_fixture(release, name):
    with np.load(DATA_DIRECTORY / f"{release}_references.npz") as archive:
        references = {
            key.removeprefix(f"{name}/"): archive[key]
            for key in archive
            if key.startswith(f"{name}/")
        }
    return keras.saving.load_model(DATA_DIRECTORY / f"{release}_{name}.keras"), references


def get_network_weights(model):
    return [weight for weight in model.trainable_weights if weight.name != "mixture"]


def flatten_weights(model):
    return np.concatenate([weight.numpy().ravel() for weight in get_network_weights(model)])


def assert_matches(actual, expected, message="", tolerance=1e-5):
    atol = tolerance * np.abs(expected).max()
    np.testing.assert_allclose(keras.ops.convert_to_numpy(actual), expected, 0, atol, True, message)


@pytest.fixture(scope="module", params=["v0.3", "v0.5"])
def stored_transforms(request):
    model, references = load_fixture(request.param, "transforms")
    return {str(name): model.get_layer(name) for name in references["names"]}, references


def test_stored_transforms_keep_their_distributions(stored_transforms):
    transforms, references = stored_transforms
    for name, transform in transforms.items():
        assert_matches(transform.stddevs, references[f"{name}.stddevs"], name)
    assert (transforms["rotation"].distribution, transforms["rotation"].seed) == ("uniform", 3)


def test_stored_transforms_keep_their_outputs(stored_transforms):
    transforms, references = stored_transforms
    for name, transform in transforms.items():
        x, xi = references["x"], references[f"{name}.xi"]
        assert_matches(transform.transform(x, xi), references[f"{name}.transformed"], name)
    for name in ("thickness", "brightness_default"):
        x, xi = references["x"], references[f"{name}.xi"]
        assert_matches(transforms[name].tangent(x, xi), references[f"{name}.tangent"], name)


def test_stored_brightness_keeps_its_units(stored_transforms):
    transforms, references = stored_transforms
    images = 255 * references["x"]
    for name in (name for name in transforms if name.startswith("brightness")):
        for kind, x in (("bytes", images), ("table", images.reshape(2, -1))):
            actual = transforms[name].transform(x, references[f"{name}.xi"])
            assert_matches(actual, references[f"{name}.transformed_{kind}"], f"{name}, {kind}")


@pytest.mark.parametrize(("release", "name"), TRAINED_MODELS)
def test_stored_model_keeps_its_state_and_resumes_training(release, name):
    model, references = load_fixture(release, name)
    assert_matches(model(references["x"]), references["predictions"])
    assert int(model.optimizer.iterations.numpy()) == 3
    for index, weight in enumerate(get_network_weights(model)):
        prior = weight.regularizer
        assert (prior is not None) == (f"penalty.{index}" in references)
        if prior is not None:
            assert_matches(prior.penalty(weight), references[f"penalty.{index}"], weight.path)
        if isinstance(prior, kbr.regularizers.MixtureOfGaussiansPrior):
            parameters = np.stack([prior.means, prior.stddevs, prior.mixing])
            assert_matches(parameters, references[f"mixture.{index}"], weight.path)

    # The update depends on the loss, the optimizer's slots, the priors and their loss scale.
    initial_weights = flatten_weights(model)
    model.run_eagerly = keras.config.backend() != "jax"  # Whichever is faster for one step.
    model.train_on_batch(references["x"], references["y"])
    update = flatten_weights(model) - initial_weights
    assert_matches(update, references["next_update"], tolerance=1e-3)


def test_stored_tangent_prop_model_keeps_its_settings():
    model, _ = load_fixture("v0.5", "tangent_prop")
    assert (model.strength, model.estimator, model.augment) == (0.5, "exact", False)
    assert model.loss.precision.tolist() == [2, 3]
    assert model.model.layers[0].kernel_regularizer is model.model.layers[-1].kernel_regularizer
