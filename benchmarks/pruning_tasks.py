"""The networks and data of the compression benchmarks. It does not import TensorFlow."""

import dataclasses
import gzip
import io
import math
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
from keras import layers


def make_lenet300(preset=None):
    hidden = [layers.Flatten(), layers.Dense(300, "relu"), layers.Dense(100, "relu")]
    return keras.Sequential([keras.Input((28, 28, 1)), *hidden, layers.Dense(10)])


def make_lenet5(preset=None):
    maps = [layer for n in (20, 50) for layer in (layers.Conv2D(n, 5), layers.MaxPooling2D())]
    hidden = [layers.Flatten(), layers.Dense(500, "relu")]
    return keras.Sequential([keras.Input((28, 28, 1)), *maps, *hidden, layers.Dense(10)])


def make_residual(preset=None):
    def convolve(h, filters, strides=1):
        h = layers.Conv2D(filters, 3, strides, "same", use_bias=False)(h)
        return layers.BatchNormalization(momentum=0.9)(h)

    h = x = keras.Input((28, 28, 1))
    for filters in (16, 32):
        skip = layers.ReLU()(convolve(h, filters, 2))
        h = convolve(layers.ReLU()(convolve(skip, filters)), filters)
        h = layers.ReLU()(layers.Add()([skip, h]))
    return keras.Model(x, layers.Dense(10)(layers.GlobalAveragePooling2D()(h)))


def make_resnet18(preset):
    import keras_hub

    backbone = keras_hub.models.ResNetBackbone.from_preset(preset, image_shape=(64, 64, 3))
    return keras_hub.models.ResNetImageClassifier(backbone, num_classes=10)


def make_minilm(preset):
    import keras_hub

    backbone = keras_hub.models.BertBackbone.from_preset(preset)
    sequence = backbone(backbone.input)["sequence_output"]
    mask = keras.ops.cast(backbone.input["padding_mask"], "float32")[..., None]
    mean = keras.ops.sum(sequence * mask, axis=1) / keras.ops.sum(mask, axis=1)
    return keras.Model(backbone.input, layers.Dense(77)(mean))


def load_mnist(directory, preset=None):
    data = np.load(directory / "mnist.npz")
    return [
        (data[f"x_{s}"][..., None] / np.float32(255), data[f"y_{s}"]) for s in ("train", "test")
    ]


def load_fashion_mnist(directory, preset=None):
    def read_file(name, offset):
        return np.frombuffer(
            gzip.decompress((directory / name).read_bytes()), "uint8", offset=offset
        )

    return [
        (
            read_file(f"{split}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28, 1) / np.float32(255),
            read_file(f"{split}-labels-idx1-ubyte.gz", 8).copy(),
        )
        for split in ("train", "t10k")
    ]


def load_eurosat(directory, preset=None):
    from PIL import Image

    data, splits = np.load(directory / "eurosat.npz"), []
    for split in ("train", "test"):
        files = np.split(data[f"jpeg_{split}"], data[f"ends_{split}"][:-1])
        images = np.stack([np.asarray(Image.open(io.BytesIO(file))) for file in files])
        splits.append((images / np.float32(57.6) - np.float32(1.99), data[f"y_{split}"]))
    return splits


def load_banking77(directory, preset):
    """Tokenize to 32 tokens, unless the file holds `token_ids_*` already."""
    data, splits = np.load(directory / "banking77.npz"), []
    for split in ("train", "test"):
        if (token_ids := data.get(f"token_ids_{split}")) is None:
            import keras_hub

            preprocessor_type = keras_hub.models.BertTextClassifierPreprocessor
            preprocessor = preprocessor_type.from_preset(preset, sequence_length=32)
            token_ids = keras.ops.convert_to_numpy(
                preprocessor(data[f"x_{split}"].tolist())["token_ids"]
            )
        x = {
            "token_ids": token_ids,
            "segment_ids": 0 * token_ids,
            "padding_mask": np.sign(token_ids),
        }
        splits.append((x, data[f"y_{split}"]))
    return splits


@dataclasses.dataclass(frozen=True)
class Task:
    """A network, its data, and how the original and the narrowed baseline are trained."""

    make_model: Callable
    load_data: Callable[[Path, str | None], list]
    epochs: int
    learning_rate: float
    narrow_learning_rate: float
    batch_size: int = 128
    preset: str | None = None


TASKS = {
    "lenet300": Task(make_lenet300, load_mnist, 15, 3e-3, 1e-2),
    "lenet5": Task(make_lenet5, load_mnist, 6, 3e-3, 1e-2),
    "residual": Task(make_residual, load_fashion_mnist, 10, 3e-3, 1e-2),
    "resnet18": Task(make_resnet18, load_eurosat, 2, 1e-3, 2e-3, 32, "hf://timm/resnet18.a1_in1k"),
    "minilm": Task(
        make_minilm,
        load_banking77,
        5,
        2e-4,
        5e-4,
        32,
        "hf://sentence-transformers/all-MiniLM-L6-v2",
    ),
}


def compile_model(model, optimizer="adam", **options):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer=optimizer, loss=loss, metrics=["accuracy"], **options)
    return model


def train_model(model, x, y, num_steps, learning_rate, batch_size):
    """Train on the labels with Adam and cosine decay, for at least `num_steps`."""
    network = keras.Model(
        model.inputs[0] if isinstance(model, keras.Sequential) else model.input, model.outputs[0]
    )
    epochs = math.ceil(num_steps / (len(y) // batch_size))
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0, 0.95 * num_steps, warmup_target=learning_rate, warmup_steps=num_steps // 20
    )
    compile_model(
        network,
        keras.optimizers.Adam(schedule),
        steps_per_execution=1 + 7 * (keras.config.backend() == "tensorflow"),
    )
    rng = np.random.default_rng(np.random.randint(2**30))
    order = np.concatenate([rng.permutation(len(y)) for _ in range(epochs + 1)])
    batches = (
        keras.tree.map_structure(lambda a, i=i: a[i], (x, y))
        for i in np.array_split(order, range(batch_size, len(order), batch_size))[:-1]
    )
    network.fit(batches, steps_per_epoch=num_steps, shuffle=False, verbose=0)
    return compile_model(model)


def compute_error(model, x, y):
    """Return the error rate in percent."""
    return 100 * float(np.mean(model.predict(x, batch_size=250, verbose=0).argmax(1) != y))
