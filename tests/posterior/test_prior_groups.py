import keras
import pytest
from helpers import (
    array,
    assert_close,
    assert_same_weights,
    mlp,
    normal,
    sequential,
)
from keras import layers
from posterior.references import (
    CURVE,
    TABLE,
)

import keras_bayesreg as kbr
from keras_bayesreg.regularizers import GaussianPrior, MixtureOfGaussiansPrior


def test_validation_loss_excludes_prior():
    plain = mlp(4, 1)
    net = kbr.with_prior(plain, MixtureOfGaussiansPrior(num_examples=3, strength=1.0))
    for model in (plain, net):
        model.compile("adam", "mse")
    assert net.evaluate(TABLE, CURVE, verbose=0) == pytest.approx(
        plain.evaluate(TABLE, CURVE, verbose=0)
    )


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("loss_weights", [None, 5.0])
def test_prior_gradient_follows_loss_scale(wrapped, loss_weights, tmp_path):
    net = kbr.with_prior(
        sequential((4,), layers.Dense(5, "sigmoid", False)), GaussianPrior(3.0, num_examples=8)
    )
    model = kbr.TangentPropModel(net, kbr.layers.Noise(0.1), strength=0.0) if wrapped else net
    model.compile(keras.optimizers.SGD(1.0), "bce", loss_weights)
    model.optimizer.build(model.trainable_variables)
    model.save(tmp_path / "model.keras")
    x, t, w = TABLE[:8], normal(8, 5) > 0, array(net.layers[0].kernel)
    derivative_in_z = (x.T @ (array(net(x)) - t) + 3 * w) / 8  # Of −ln p(D, w) / N.
    for trained in (model, keras.saving.load_model(tmp_path / "model.keras")):
        trained.train_on_batch(x, t.astype("float32"))
        assert_close(
            w - array(trained.trainable_weights[0]), (loss_weights or 1) / 5 * derivative_in_z, 1e-4
        )


def test_centered_priors_share_precision_after_loading(tmp_path):
    net = kbr.with_prior(mlp(), GaussianPrior(num_examples=4), centered=True)
    net.save(tmp_path / "net.keras")
    loaded = keras.saving.load_model(tmp_path / "net.keras")
    first, second = (layer.kernel.regularizer for layer in loaded.model.layers)
    assert first.prior is second.prior
    assert_same_weights(kbr.with_prior(loaded, None), net)
