"""What every public class promises. A class that is missing from these tables fails the suite."""

import inspect
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import (
    array,
    assert_close,
    blob,
    mlp,
    normal,
    run_python,
    sequential,
)
from keras import layers

import keras_bayesreg as kbr
from keras_bayesreg import layers as kl
from keras_bayesreg import regularizers as kr

TRANSFORMS = [
    kl.Brightness,
    kl.Contrast,
    kl.Elastic,
    kl.Noise,
    kl.Rotation,
    kl.Scaling,
    kl.Shear,
    kl.Stretch,
    kl.Thickness,
    kl.Translation,
]
PRIORS = [kr.GaussianPrior, kr.LaplacePrior, kr.MixtureOfGaussiansPrior]


@keras.saving.register_keras_serializable("tests")
class Offset(kl.Transform):
    def transform(self, x, xi):
        return x + xi[:, :, None, None]


def make_model(layer=None, prior=None):
    return sequential(
        (6, 6, 1),
        layer or layers.Identity(),
        layers.Flatten(),
        layers.Dense(2, kernel_regularizer=prior),
    )


# For each class that `.keras` holds: a model with one inside, made with other than the defaults.
MODEL_FACTORIES = {
    **{
        cls: lambda cls=cls: make_model(cls(0.2, distribution="uniform", seed=4))
        for cls in TRANSFORMS
    },
    kl.Elastic: lambda: make_model(
        kl.Elastic(0.1, modes=2, fill_mode="constant", fill_value=1.0, seed=4)
    ),
    kl.Flip: lambda: make_model(kl.Flip(0, seed=4)),
    kl.Transform: lambda: make_model(Offset([0.3], seed=4)),
    kl.Compose: lambda: make_model(kl.handwriting(seed=4)),
    kl.Subsampling2D: lambda: make_model(kl.Subsampling2D(3, 1, "sigmoid")),
    kl.LocallyConnected2D: lambda: make_model(
        kl.LocallyConnected2D(2, 3, 2, "same", kernel_regularizer="l2")
    ),
    kr.GaussianPrior: lambda: make_model(
        prior=kr.GaussianPrior(np.arange(1, 37), num_examples=3, mean=0.1)
    ),
    kr.LaplacePrior: lambda: make_model(prior=kr.LaplacePrior(0.3, num_examples=3)),
    kr.MixtureOfGaussiansPrior: lambda: make_model(
        prior=kr.MixtureOfGaussiansPrior(3, num_examples=3, zero_mixing=0.6, mixing_hyperprior=2)
    ),
    kr.CenteredPrior: lambda: make_model(
        prior=kr.CenteredPrior(kr.LaplacePrior(num_examples=3), (36, 2))
    ),
    kbr.losses.GaussianLikelihood: make_model,
    kbr.TangentPropModel: lambda: kbr.TangentPropModel(
        make_model(), kl.Noise(0.2), penalty="taylor", fraction=0.5, seed=4
    ),
    kbr.models.WithPriors: lambda: kbr.models.WithPriors(
        make_model(), [0], [kr.LaplacePrior(num_examples=3)]
    ),
}
# Classes that `.keras` does not hold; their own packages test them.
NOT_SERIALIZED = {
    kr.Prior,
    kbr.losses.Likelihood,
    kbr.losses.HeteroscedasticLikelihood,
    kbr.Posterior,
    kbr.callbacks.EvidenceTuning,
    kbr.callbacks.MixtureHistory,
    kbr.compression.Report,
    kbr.compression.LayerReport,
    kbr.compression.RatioNotReached,
    kbr.datasets.Data,
}
NAMESPACES = [
    kbr,
    kbr.callbacks,
    kbr.compression,
    kbr.datasets,
    kl,
    kbr.losses,
    kbr.models,
    kbr.penalties,
    kbr.plot,
    kr,
]
PUBLIC = [getattr(namespace, name) for namespace in NAMESPACES for name in namespace.__all__]


def test_public_api_is_covered_and_documented():
    assert set(filter(inspect.isclass, PUBLIC)) == {*MODEL_FACTORIES, *NOT_SERIALIZED}
    assert all(item.__doc__ for item in PUBLIC)


@pytest.mark.parametrize("cls", MODEL_FACTORIES, ids=lambda cls: cls.__name__)
def test_public_class_round_trips_through_keras_file(cls, tmp_path):
    model, x, t = MODEL_FACTORIES[cls](), blob(6, 6, batch=4), normal(4, 2)
    model.compile("sgd", kbr.losses.GaussianLikelihood(3.0))
    model.optimizer.build(model.trainable_variables)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert type(loaded) is type(model)
    actual, expected = (m.train_on_batch(x, t, return_dict=True) for m in (loaded, model))
    assert actual == {name: pytest.approx(float(value), 1e-5) for name, value in expected.items()}
    assert_close(loaded(x), array(model(x)))
    assert (
        loaded.output_shape == (None, 2) if isinstance(loaded, keras.Sequential) else loaded.built
    )


@pytest.mark.parametrize("value", [-0.1, np.nan, np.inf, "0.1", None])
@pytest.mark.parametrize("cls", TRANSFORMS)
def test_transform_rejects_invalid_stddev(cls, value):
    with pytest.raises(ValueError, match="`stddev`"):
        cls(value)


@pytest.mark.parametrize("options", [{}, {"num_examples": 0}, {"num_examples": 2.5}])
@pytest.mark.parametrize("cls", PRIORS)
def test_prior_requires_num_examples(cls, options):
    with pytest.raises(ValueError, match="`num_examples`"):
        cls(**options)


@pytest.mark.parametrize(
    ("constructor", "name", "value"),
    [
        *(
            (lambda cls=cls, **k: cls(num_examples=1, **k), name, value)
            for cls, name, value in [
                (kr.GaussianPrior, "precision", 0),
                (kr.GaussianPrior, "mean", np.nan),
                (kr.LaplacePrior, "scale", -1),
                (kr.MixtureOfGaussiansPrior, "components", 0),
                (kr.MixtureOfGaussiansPrior, "stddevs", [0.1, -0.1]),
                (kr.MixtureOfGaussiansPrior, "mixing", [0.5, 0.6]),
                (kr.MixtureOfGaussiansPrior, "zero_mixing", 1.0),
                (kr.MixtureOfGaussiansPrior, "strength", -1),
                (kr.MixtureOfGaussiansPrior, "mixing_hyperprior", 0.5),
                (kr.MixtureOfGaussiansPrior, "precision_hyperprior", 2.0),
            ]
        ),
        *(
            (
                lambda **k: kbr.TangentPropModel(**{"model": mlp(), "transform": kl.Noise(1), **k}),
                name,
                value,
            )
            for name, value in [
                ("model", "net"),
                ("transform", layers.GaussianNoise(1)),
                ("strength", -1),
                ("penalty", "tikhonov"),
                ("on", "probabilities"),
                ("estimator", "all"),
                ("fraction", 1.5),
            ]
        ),
        (kbr.losses.GaussianLikelihood, "precision", 0),
        (kl.Compose, "transforms", []),
        (kl.handwriting, "distribution", "cauchy"),
        (kl.handwriting, "fill_mode", "mirror"),
        (kl.Subsampling2D, "pool_size", 0),
        (lambda **k: kl.LocallyConnected2D(1, 3, **k), "padding", "causal"),
        (kbr.models.lenet5, "input_shape", (8, 8, 1)),
    ],
)
def test_constructor_error_names_invalid_argument(constructor, name, value):
    with pytest.raises(ValueError, match=f"`{name}`"):
        constructor(**{name: value})


def test_import_has_no_side_effects_and_names_missing_extra():
    script = """
import os, sys
import keras
modules, environment = set(sys.modules), dict(os.environ)
import keras_bayesreg as kbr
loaded = {name.split(".")[0] for name in set(sys.modules) - modules}
print(loaded & {"matplotlib", "mlxtend", "tensorflow_datasets"}, environment == os.environ)
sys.modules["tensorflow_datasets"] = None
try:
    kbr.datasets
except ImportError as error:
    print(error)
"""
    side_effects, error = run_python("-c", script).splitlines()
    assert side_effects == "set() True"
    assert "keras-bayesreg[datasets]" in error


def test_load_model_restores_first_release_file():
    # Written on TensorFlow. Every later release must read it.
    model = keras.saving.load_model(Path(__file__).parent / "data" / "version1.keras")
    stored = np.load(Path(__file__).parent / "data" / "version1_outputs.npy")
    assert_close(model(blob(6, 6)), stored)
    first, second = model.model.layers[0], model.model.layers[-1]
    assert first.kernel_regularizer is second.kernel_regularizer
    assert (model.strength, model.loss.precision, first.bias_regularizer.precision) == (0.5, 3, 2)
    assert int(model.optimizer.iterations.numpy()) == 1
