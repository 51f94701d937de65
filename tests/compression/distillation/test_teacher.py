import keras
import numpy as np
import pytest
from helpers import array, assert_close, mlp, mlp_logits, normal, sequential
from keras import layers
from scipy import special
from sklearn.metrics import r2_score, recall_score

from keras_bayesreg.compression.distillation.teacher import Teacher


def compute_losses(teacher, student, x):
    x = keras.ops.array(x)
    return teacher.compute_losses(teacher.compute_targets(x), teacher.compute_heads(student, x))


@pytest.mark.parametrize(
    ("activation", "loss"),
    [
        ("softmax", "sparse_categorical_crossentropy"),
        (None, [keras.losses.SparseCategoricalCrossentropy(from_logits=True)]),
        ("sigmoid", "binary_crossentropy"),
    ],
)
def test_teacher_loss_is_divergence_of_each_label_over_that_of_a_constant(activation, loss):
    x = 3 * normal(40, 3)
    original, student = (mlp(3, 3, activation, seed) for seed in (0, 1))
    original.compile(loss=loss)
    z, z_student = (mlp_logits(net.get_weights(), x) / 2 for net in (original, student))
    if activation == "sigmoid":
        p, q = special.expit(z), special.expit(z_student)
        terms, baseline = (
            special.rel_entr(p, r) + special.rel_entr(1 - p, 1 - r) for r in (q, p.mean(0))
        )
    else:
        p, q = special.softmax(z, 1), special.softmax(z_student, 1)
        terms, baseline = special.kl_div(p, q), special.kl_div(p, p.mean(0))
    baseline = baseline.mean(0)
    weights = 1 / (baseline + 3 * baseline.sum() / len(x))
    expected = terms @ weights / (baseline @ weights)
    assert_close(compute_losses(Teacher(original, [x]), student, x), expected, 1e-3)


@pytest.mark.parametrize("scales", [[1.0, 1.0], [1e4, 1e-3]])
def test_teacher_loss_measures_each_target_in_its_own_units(scales):
    x, cores = normal(40, 3), [mlp(seed=seed) for seed in (0, 1)]
    original, student = (sequential((3,), core, layers.Rescaling(scales)) for core in cores)
    original.compile(loss="mse")
    y, y_student = (mlp_logits(core.get_weights(), x) for core in cores)
    expected = (np.square(y - y_student) / y.var(0)).mean(1)
    assert_close(compute_losses(Teacher(original, [x]), student, x), expected, 1e-3)


def test_teacher_loss_is_not_dominated_by_nearly_constant_pixels():
    original, student = (sequential((1,), layers.Dense(80)) for _ in range(2))
    kernel, x = np.repeat([[1, 1e-4]], 40, axis=1), normal(200, 1)
    original.set_weights([kernel, np.zeros(80)])
    student.set_weights([kernel.round(), np.zeros(80)])
    original.compile(loss="mse")
    teacher = Teacher(original, [x])
    assert array(compute_losses(teacher, student, x)).mean() < 1e-4
    assert teacher.compute_agreement(student, [x])[0] > 0.9999


def test_teacher_pools_output_whose_last_axis_is_open():
    x = keras.Input((None, 2))
    original, student = (keras.Model(x, layers.Dense(1)(x)[..., 0]) for _ in range(2))
    original.compile(loss="mse")
    teacher, batches = Teacher(original, [normal(9, 3, 2)]), [normal(9, n, 2) for n in (4, 5)]
    y, y_student = (
        np.concatenate([array(m(b)).ravel() for b in batches]) for m in (original, student)
    )
    assert teacher.compute_agreement(student, batches)[0] == pytest.approx(
        r2_score(y, y_student), 1e-4
    )
    assert compute_losses(teacher, student, batches[1]).shape == (9,)


def test_teacher_agreement_on_classes_is_accuracy_and_recall():
    x, (original, student) = 3 * normal(60, 3), (mlp(3, 3, "softmax", seed) for seed in (0, 1))
    original.compile(loss="sparse_categorical_crossentropy")
    labels, predicted = (mlp_logits(net.get_weights(), x).argmax(1) for net in (original, student))
    overall, (by_class,) = Teacher(original, [x]).compute_agreement(student, [x[:10], x[10:]])
    assert overall == pytest.approx(np.mean(labels == predicted))
    assert by_class == pytest.approx(recall_score(labels, predicted, average=None, zero_division=1))


def test_teacher_agreement_reveals_lost_rare_label():
    original, student = (sequential((2,), layers.Dense(2, "sigmoid")) for _ in range(2))
    original.set_weights([np.eye(2), np.array([0, -2.0])])
    student.set_weights([np.eye(2), np.array([0, -9.0])])
    original.compile(loss="binary_crossentropy")
    x = normal(500, 2)
    overall, (by_label,) = Teacher(original, [x]).compute_agreement(student, [x])
    assert overall == pytest.approx(1 - np.mean(x[:, 1] > 2) / 2)
    assert by_label.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("x", "dtype", "layer_type", "fractions"),
    [
        (normal(8, 3), "float32", layers.Identity, np.arange(8) / 32),
        (normal(8, 3).round(), "float32", layers.Identity, np.arange(8) / 32),
        (normal(8, 3), "float32", layers.BatchNormalization, (np.arange(8) / 8) ** 3 / 4),
        (np.arange(24).reshape(8, 3), "int32", lambda: layers.Rescaling(1.0), np.zeros(8)),
        (normal(8, 3), "float32", layers.Masking, np.zeros(8)),
    ],
    ids=["continuous", "integer values", "batch normalization", "integer input", "padded"],
)
def test_teacher_mixup_depends_on_model_and_not_on_values(x, dtype, layer_type, fractions):
    original = keras.Sequential([keras.Input((3,), dtype=dtype), layer_type(), layers.Dense(3)])
    original.compile(loss="mse")
    mixed = Teacher(original, [x]).generate_inputs(keras.ops.array(x))
    assert_close(mixed, x + fractions[:, None] * (np.roll(x, 1, 0) - x))
