import numpy as np
import pytest
from helpers import assert_close

from keras_bayesreg import layers as kl

RANGES = np.array([0.5, 32, 33, 255, 1000])
IMAGES = (RANGES[:, None, None, None] * np.eye(16)[..., None]).astype("float32")


@pytest.mark.parametrize("stddev", [0.1, 2.0])
@pytest.mark.parametrize("shape", [(5, 16, 16, 1), (5, 256)])
@pytest.mark.parametrize(("options", "unit"), [({}, np.ones(5)), ({"relative": True}, RANGES)])
def test_brightness_unit_depends_only_on_relative(options, unit, shape, stddev):
    layer = kl.Brightness.from_config(kl.Brightness(stddev, **options).get_config())
    shifted = layer.transform(IMAGES.reshape(shape), np.full((5, 1), 0.1))
    assert_close(shifted, (IMAGES + 0.1 * unit[:, None, None, None]).reshape(shape), 1e-6)


def test_brightness_stored_with_inferred_units_keeps_them_when_saved_again():
    layer = kl.Brightness.from_config({"stddev": 0.1, "relative": None})
    layer = kl.Brightness.from_config(layer.get_config())
    assert_close(layer.tangents(IMAGES)[:, 0, 0, 0, 0], [1, 1, 33, 255, 1])
