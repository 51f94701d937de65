import keras
import numpy as np
import pytest
from helpers import array, assert_close, flat, mlp, mlp_logits, normal, sequential
from keras import layers
from sklearn.metrics import r2_score

import keras_bayesreg as kbr
from keras_bayesreg.compression.distillation.latents import LatentWeight
from keras_bayesreg.compression.distillation.student import Student
from keras_bayesreg.compression.distillation.teacher import Teacher
from keras_bayesreg.compression.pruning.batch_norm import calibrate_batch_norms
from keras_bayesreg.compression.pruning.config import PruningConfig
from keras_bayesreg.compression.pruning.gates import Gates
from keras_bayesreg.compression.pruning.units import UnitGraph


def test_gates_importance_is_sum_of_squared_example_gradients(monkeypatch):
    monkeypatch.setattr(
        "keras_bayesreg.compression.pruning.gates.CONFIG", PruningConfig(gate_stddev=0.0)
    )
    net, x = mlp(3, 1), np.tile(normal(1, 3), (4, 1))  # Mixup leaves equal examples unchanged.
    net.compile(loss="mse")
    teacher, weights = Teacher(net, [normal(50, 3)]), mlp(3, 1, seed=1).get_weights()
    units = UnitGraph(teacher.network, x)
    gates = Gates(units, 4)
    student = Student(
        teacher, teacher.network, weights, lambda _, w: LatentWeight(w, 1.0), gates=gates
    )
    student.compile(
        keras.optimizers.SGD(0.0), lambda example_weights, losses: example_weights * losses
    )
    example_weights = np.float32([1, -1, 2, 0])
    student.fit(x, example_weights, epochs=2, shuffle=False, verbose=0)

    residual = (mlp_logits(weights, x) - mlp_logits(net.get_weights(), x))[0, 0]
    variance = mlp_logits(net.get_weights(), normal(50, 3)).var()
    contributions = np.tanh(x[0] @ weights[0] + weights[1]) * weights[2][:, 0]
    gradients = np.outer(example_weights / 4, 2 * residual / variance * contributions)
    hidden_ids = units.layers[teacher.network.layers[0]].ids["outputs"]
    assert_close(gates.importance.numpy()[hidden_ids], np.square(gradients).sum(axis=0), 1e-3)


def test_calibrate_batch_norms_makes_training_mode_match_frozen_statistics():
    net, x = sequential((3,), layers.Dense(4), layers.BatchNormalization()), 5 + 3 * normal(128, 3)
    net.compile(loss="mse")
    expected = array(net(x))
    net.set_weights(calibrate_batch_norms(Teacher(net, [x])))
    for training in (False, True):
        assert_close(net(x, training=training), expected, 1e-4)


def test_compress_keeps_small_target_beside_large_one():
    x, scales = normal(1000, 4), np.float32([1000, 1])
    net = sequential(
        (4,), layers.Dense(32, "relu"), layers.Dense(2), layers.Rescaling(scales.tolist())
    )
    kernel, head = 0.1 * normal(4, 32), 0.05 * normal(32, 2)
    kernel[:, :4], head[:4] = (
        [[1, -1, 0, 0], [0, 0, 1, -1], [0] * 4, [0] * 4],
        [[1, 0], [1, 0], [0, 1], [0, 1]],
    )
    net.set_weights([kernel, np.zeros(32), head, np.zeros(2)])
    net.compile(loss="mse")
    result, report = kbr.compress(net, x, speedup=4, epochs=4, validation_data=(x,), verbose=0)
    scores = r2_score(array(net(x)), array(result(x)), multioutput="raw_values")
    assert scores.min() > 0.95
    assert (report.agreement, report.worst_agreement) == pytest.approx(
        (scores.mean(), scores.min()), 1e-4
    )


def test_compress_prunes_mixed_precision_model():
    keras.config.set_dtype_policy("mixed_float16")
    net = sequential((4,), layers.Dense(32, "relu"), layers.Dense(1, dtype="float32"))
    net.compile("adam", "mse")
    _, report = kbr.compress(net, normal(300, 4), speedup=2, epochs=10, verbose=0)
    assert report.speedup >= 2
    assert report.agreement > 0.9


def test_compress_keeps_nested_backbone_with_colliding_names():
    backbone = sequential((3,), layers.Dense(4, name="hidden"), name="backbone")
    net = sequential((3,), backbone, layers.Dense(50, "relu", name="hidden"), layers.Dense(2))
    net.compile(loss="mse", run_eagerly=True)
    result, report = kbr.compress(
        net, normal(30, 3), speedup=3, keep="backbone", epochs=3, verbose=0
    )
    assert (flat(result.layers[0].weights) == flat(backbone.weights)).all()
    assert [row.units[1] for row in report.layers] == [4, 50, 2]
    assert report.layers[1].units[0] < 50


def test_compress_counts_open_length_at_that_of_the_data():
    stack = [
        layers.Embedding(9, 4, mask_zero=True),
        layers.Dense(4),
        layers.GlobalAveragePooling1D(),
    ]
    net = sequential((None,), *stack, layers.Dense(80, "relu"), layers.Dense(2))
    net.compile(loss="mse", run_eagerly=True)
    tokens = np.random.default_rng(0).integers(9, size=(30, 7))
    result, report = kbr.compress(net, tokens, speedup=2, epochs=3, verbose=0)
    assert report.multiply_adds[0] == 7 * 16 + 480 >= 2 * report.multiply_adds[1]
    assert kbr.compression.slim(result).count_params() < net.count_params()


def test_compress_names_layers_that_block_speedup_before_training(monkeypatch):
    monkeypatch.delattr("keras_bayesreg.compression.distillation.distiller.Distiller.train")
    net = sequential((10, 3), layers.GRU(4, name="encoder"), layers.Dense(40), layers.Dense(1))
    net.compile(loss="mse")
    with pytest.raises(ValueError, match=rf"speedup=2: .*'encoder' \({840 / 1040:.1%}\)"):
        kbr.compress(net, normal(8, 10, 3), speedup=2)


def test_compress_prunes_text_task_with_lora():
    import keras_hub

    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]
    tokenizer = keras_hub.models.BertTokenizer(vocabulary)
    preprocessor = keras_hub.models.BertTextClassifierPreprocessor(tokenizer, sequence_length=6)
    backbone = keras_hub.models.BertBackbone(8, 1, 4, 8, 32, max_sequence_length=6)
    backbone.enable_lora(2)
    task = keras_hub.models.BertTextClassifier(backbone, 2, preprocessor)
    task.compile(run_eagerly=True)
    texts, labels = (
        ["good film", "bad film", "bad", "good good film"] * 2,
        np.array([1, 0, 0, 1] * 2),
    )
    result, report = kbr.compress(task, texts, labels, speedup=3, epochs=3, verbose=0)
    assert type(result) is type(task)
    assert report.speedup >= 3
    assert "sparse_categorical_accuracy" in report.after
    slim_model = kbr.compression.slim(result)
    assert slim_model.get_layer("transformer_layer_0_self_attention_layer").num_heads < 4
    assert_close(slim_model(preprocessor(texts)), result.predict(texts, verbose=0), 1e-4)


def test_compress_prunes_image_task_behind_its_preprocessor():
    import keras_hub

    converter = keras_hub.layers.ResNetImageConverter(image_size=(8, 8), scale=1 / 255)
    preprocessor = keras_hub.models.ResNetImageClassifierPreprocessor(converter)
    backbone = keras_hub.models.ResNetBackbone([64], [3], [64], [1], [2], "basic_block")
    task = keras_hub.models.ResNetImageClassifier(backbone, 3, preprocessor)
    task.compile(run_eagerly=True)
    images = 255 * np.random.default_rng(0).random((8, 12, 12, 3), "float32")
    result, report = kbr.compress(task, images, speedup=3, epochs=2, verbose=0)
    assert report.speedup >= 3
    slim_model = kbr.compression.slim(result)
    assert slim_model.count_params() < task.count_params() / 2
    assert_close(slim_model(preprocessor(images)), result.predict(images, verbose=0), 1e-4)
