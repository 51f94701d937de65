import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_close, normal

import keras_bayesreg as kbr
from keras_bayesreg import layers as kl
from keras_bayesreg.tuning.config import CONFIG


class Offsets(kl.Transform):
    def transform(self, x, xi):
        return x + xi


def test_tune_transform_increases_shift_and_disables_harmful_flip(capsys):
    rng, y = np.random.default_rng(0), np.arange(30) % 2
    t = (np.arange(48) - 24 - rng.normal(0, 0.12 * 48, (30, 1))) * (2 * y[:, None] - 1)
    x = (np.exp(-np.square(t - 2) / 8) - np.exp(-np.square(t + 2) / 8))[..., None] + normal(
        30, 48, 1
    ) / 10
    initial = kl.Compose([kl.Translation(0.04, rank=1), kl.Flip(rank=1)])
    tuned = kbr.tune_transform(initial, x, np.array(["up", "down"])[y])
    assert "4/4" in capsys.readouterr().out
    assert 0.06 < tuned.stddevs[0] < 0.4
    assert (tuned.stddevs[1], initial.stddevs.tolist()) == (0, [0.04, 1])
    assert f"Translation({tuned.stddevs[0]:.3g})" in str(tuned)
    dataset = tf.data.Dataset.from_tensor_slices((x, np.eye(2)[y])).batch(7)
    again = kbr.tune_transform(initial, dataset, verbose=0).evidence.gains["Translation"]
    assert again == pytest.approx(tuned.evidence.gains["Translation"], abs=1e-3)
    assert [text.get_text() for text in kbr.plot.widths(tuned).get_legend().get_texts()][
        1
    ] == "Flip: off"


def test_tune_transform_samples_regression_data_for_custom_transform():
    x = normal(5000, 2)
    tuned = kbr.tune_transform(
        Offsets([0.5, 0.5]), x, 1e3 * np.sin(3 * x[:, 0]) + 300 * normal(5000, seed=1), verbose=0
    )
    assert tuned.stddevs[0] < 0.3 < 0.5 <= tuned.stddevs[1]


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (np.arange(9.0) % 3, "`target_type"),
        (np.zeros(9), "targets that differ"),
        (normal(9, 4, 4, 1), "maps"),
    ],
)
def test_tune_transform_rejects_unsupported_targets(y, message):
    with pytest.raises(ValueError, match=message):
        kbr.tune_transform(kl.Rotation(0.1), normal(9, 4, 4, 1), y)


def get_gains(transform, x, y, **options):
    curves = kbr.tune_transform(transform, x, y, verbose=0, **options).evidence.gains
    return np.array([list(curve.values()) for curve in curves.values()])


def make_pulses(length, count=12):
    y, t = np.arange(count) % 3, np.linspace(-1, 1, length) - normal(count, 1) / 5
    return np.exp(-np.square(t * (3 + 3 * y[:, None]))).astype("float32"), y


@pytest.mark.usefixtures("uncompiled_kernels")
def test_tune_transform_is_invariant_to_units_and_axes_of_length_1():
    x, y = make_pulses(16)
    shift, y = kl.Translation(0.05, rank=1), y + normal(12) / 10
    expected = get_gains(shift, x, y)
    assert_close(get_gains(shift, 40 * x[..., None] - 7, 1e3 * y[:, None] + 5), expected, 1e-3)


@pytest.mark.usefixtures("uncompiled_kernels")
def test_tune_transform_target_type_overrides_dtype():
    (x, y), shift = make_pulses(16), kl.Translation(0.05, rank=1)
    assert_close(
        get_gains(shift, x, 1.0 * y, target_type="classes"), get_gains(shift, x, np.eye(3)[y])
    )
    assert_close(get_gains(shift, x, y, target_type="values"), get_gains(shift, x, y + 0.5))
    with pytest.raises(ValueError, match="`target_type"):
        kbr.tune_transform(shift, normal(30, 16), 7 * np.arange(30) + 100)


@pytest.mark.parametrize("limit", [CONFIG.num_components, CONFIG.max_example_size])
@pytest.mark.usefixtures("uncompiled_kernels")
def test_tune_transform_is_continuous_across_size_limits(limit):
    below, above = (
        get_gains(kl.Translation(0.05, rank=1), *make_pulses(n)) for n in (limit, limit + 1)
    )
    assert_close(above, below, 0.02)


@pytest.mark.parametrize(("shape", "num_groups"), [((16,), 16), ((17, 1), 16), ((3, 3), 1)])
def test_tune_transform_limits_number_of_groups(shape, num_groups, monkeypatch):
    monkeypatch.setattr("keras_bayesreg.tuning.search.make_log_evidence_fn", lambda *_: sum)
    assert len(get_gains(kl.Noise(0.1), normal(8, *shape), normal(8))) == num_groups
