"""The models that `export.py` measures. Each factory returns a model and typical inputs."""

import contextlib
import io

import keras
import keras_hub
import numpy as np
from keras import layers as kl
from PIL import Image

import keras_bayesreg as kbr

TABLE, SEQUENCE, IMAGE, VOLUME = (12,), (10, 8), (12, 12, 4), (4, 6, 6, 2)


def stack_layers(shape, make_layers, batch_size=None, dtype_policy="float32"):
    def make_model(_):
        keras.config.set_dtype_policy(dtype_policy)
        x = h = keras.Input(shape, batch_size, name="x")
        for layer in make_layers():
            h = layer(h)
        keras.config.set_dtype_policy("float32")
        data = np.random.default_rng(0).normal(size=(128, *(size or 9 for size in shape)))
        return keras.Model(x, h), data.astype("float32")

    return make_model


def embed_tokens(_):
    model = keras.Sequential(
        [
            keras.Input((None,), dtype="int32", name="x"),
            kl.Embedding(50, 32, mask_zero=True),
            kl.Bidirectional(kl.LSTM(32)),
        ]
    )
    return model, np.random.default_rng(0).integers(0, 50, (128, 7), "int32") * (np.arange(7) < 5)


def look_up_integers(_):
    lookup = kl.IntegerLookup(vocabulary=[2, 3, 5], output_mode="multi_hot")
    model = keras.Sequential([keras.Input((2,), dtype="int64", name="x"), lookup, kl.Dense(8)])
    return model, np.random.default_rng(0).integers(0, 7, (128, 2))


def vectorize_text(_):
    vectorizer = kl.TextVectorization(vocabulary=["red", "fox"], output_sequence_length=3)
    model = keras.Sequential(
        [keras.Input((), dtype="string", name="x"), vectorizer, kl.Embedding(4, 8)]
    )
    return model, np.array([b"Red fox", b"fox", b"a fox"] * 8, object)


def attend_to_self(layer):
    return lambda h: layer([h, h]) if isinstance(layer, kl.Attention) else layer(h, h)


def merge_branches(h):
    a, b = kl.Dense(8)(h), kl.Dense(8)(h)
    merges = (kl.Add, kl.Subtract, kl.Multiply, kl.Average, kl.Maximum, kl.Minimum)
    return kl.Concatenate()([*(merge()([a, b]) for merge in merges), kl.Dot(1)([a, b])])


def apply_activations(h):
    names = "relu relu6 elu selu gelu silu mish softplus softsign tanh sigmoid hard_sigmoid hard_silu leaky_relu softmax log_softmax"
    return kl.Concatenate()(
        [kl.PReLU("ones")(h), *(kl.Activation(name)(h) for name in names.split())]
    )


FAMILIES = {
    "`Dense`, `EinsumDense`, LoRA": stack_layers(
        TABLE, lambda: [kl.Dense(64, "relu", lora_rank=2), kl.EinsumDense("ab,bcd->acd", (4, 8))]
    ),
    "17 activations": stack_layers(TABLE, lambda: [kl.Dense(8), apply_activations]),
    "merging": stack_layers(TABLE, lambda: [merge_branches]),
    "`Conv1D`, causal, dilated, separable": stack_layers(
        SEQUENCE,
        lambda: [
            kl.Conv1D(16, 3, padding="causal", dilation_rate=2),
            kl.SeparableConv1D(16, 3),
            kl.MaxPooling1D(),
        ],
    ),
    "`Conv2D`, depthwise, separable, pooling": stack_layers(
        IMAGE,
        lambda: [
            kl.Conv2D(16, 3),
            kl.DepthwiseConv2D(3),
            kl.SeparableConv2D(16, 3),
            kl.MaxPooling2D(),
            kl.AveragePooling2D(2),
            kl.GlobalMaxPooling2D(),
        ],
    ),
    "grouped convolution": stack_layers(IMAGE, lambda: [kl.Conv2D(16, 3, groups=2)]),
    "transposed convolution": stack_layers(IMAGE, lambda: [kl.Conv2DTranspose(16, 3, 2, "same")]),
    "`Conv3D`": stack_layers(VOLUME, lambda: [kl.Conv3D(16, 3)]),
    "3D pooling": stack_layers(VOLUME, lambda: [kl.Dense(8), kl.MaxPooling3D()]),
    "batch, layer, group, RMS and unit normalization": stack_layers(
        IMAGE,
        lambda: [
            kl.Conv2D(16, 3),
            kl.BatchNormalization(),
            kl.LayerNormalization(),
            kl.GroupNormalization(4),
            kl.RMSNormalization(),
            kl.UnitNormalization(),
        ],
    ),
    "padding, cropping, upsampling, reshaping": stack_layers(
        IMAGE,
        lambda: [
            kl.Conv2D(8, 3),
            kl.ZeroPadding2D(),
            kl.Cropping2D(2),
            kl.UpSampling2D(),
            kl.UpSampling2D(interpolation="bilinear"),
            kl.Permute((2, 1, 3)),
            kl.Reshape((-1, 8)),
        ],
    ),
    "`Resizing`, bilinear and bicubic": stack_layers(
        (None, None, 4),
        lambda: [
            kl.Resizing(8, 10, "bicubic", crop_to_aspect_ratio=True),
            kl.Resizing(6, 6, antialias=True),
            kl.Resizing(8, 8),
            kl.Conv2D(8, 3),
        ],
    ),
    "`Resizing`, Lanczos": stack_layers(
        IMAGE, lambda: [kl.Resizing(8, 8, "lanczos3"), kl.Conv2D(8, 3)]
    ),
    "dropout, noise, augmentation": stack_layers(
        IMAGE,
        lambda: [
            kl.RandomRotation(0.2),
            kl.RandomFlip(),
            kbr.layers.photos(),
            kl.GaussianNoise(1.0),
            kl.Conv2D(8, 3),
            kl.Dropout(0.5),
        ],
    ),
    "`Normalization`, `Rescaling`": stack_layers(
        TABLE,
        lambda: [
            kl.Rescaling(np.logspace(-2, 4, 12).tolist()),
            kl.Normalization(mean=np.zeros(12), variance=np.logspace(-4, 8, 12)),
            kl.Dense(64),
        ],
    ),
    "`Discretization`": stack_layers(
        TABLE, lambda: [kl.Discretization([-1.0, 0.0, 1.0], output_mode="one_hot"), kl.Dense(8)]
    ),
    "`IntegerLookup`": look_up_integers,
    "`TextVectorization`": vectorize_text,
    "attention: multi-head, grouped, dot, additive": stack_layers(
        SEQUENCE,
        lambda: map(
            attend_to_self,
            [
                kl.Attention(),
                kl.AdditiveAttention(),
                kl.MultiHeadAttention(2, 8),
                kl.GroupQueryAttention(8, 2, 1),
            ],
        ),
    ),
    "`LSTM`, `GRU`, `SimpleRNN`": stack_layers(
        SEQUENCE,
        lambda: [
            kl.LSTM(32, return_sequences=True),
            kl.GRU(32, return_sequences=True),
            kl.SimpleRNN(32),
        ],
    ),
    "`Embedding`, masked `Bidirectional`, any length": embed_tokens,
    "stateful `LSTM`": stack_layers(SEQUENCE, lambda: [kl.LSTM(32, stateful=True)], batch_size=1),
    "`ConvLSTM2D`": stack_layers(VOLUME, lambda: [kl.ConvLSTM2D(8, 3)]),
    "`TimeDistributed`": stack_layers(SEQUENCE, lambda: [kl.TimeDistributed(kl.Dense(32))]),
    "`mixed_float16`": stack_layers(
        IMAGE,
        lambda: [kl.Conv2D(16, 3), kl.BatchNormalization(), kl.Flatten(), kl.Dense(4)],
        dtype_policy="mixed_float16",
    ),
    "`mixed_bfloat16`": stack_layers(
        TABLE, lambda: [kl.Dense(64, "relu"), kl.Dense(4)], dtype_policy="mixed_bfloat16"
    ),
    "`LocallyConnected2D`": stack_layers(IMAGE, lambda: [kbr.layers.LocallyConnected2D(4, 3, 2)]),
}


def make_dense_lenet():
    hidden_layers = [kl.Dense(300, "relu"), kl.Dense(100, "relu")]
    return keras.Sequential(
        [keras.Input((28, 28, 1)), kl.Flatten(), *hidden_layers, kl.Dense(10, "softmax")]
    )


def make_lenet5_caffe():
    blocks = [layer for filters in (20, 50) for layer in (kl.Conv2D(filters, 5), kl.MaxPooling2D())]
    return keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            *blocks,
            kl.Flatten(),
            kl.Dense(500, "relu"),
            kl.Dense(10, "softmax"),
        ]
    )


def load_eurosat(data_directory, num_images):
    with np.load(data_directory / "eurosat.npz") as data:
        files = np.split(data["jpeg_train"], data["ends_train"][:-1])[:num_images]
    return np.stack(
        [np.asarray(Image.open(io.BytesIO(file.tobytes())), "float32") for file in files]
    )


def load_image_classifier(preset):
    def make_model(data_directory):
        with contextlib.redirect_stdout(io.StringIO()):
            task = keras_hub.models.ImageClassifier.from_preset(preset)
        task.preprocessor.image_size = (96, 96)
        return task, load_eurosat(data_directory, 128)

    return make_model


def train_unet(data_directory):
    """Return a U-Net for any image size, briefly trained to denoise."""
    images = load_eurosat(data_directory, 256)[:, :32, :32] / 255
    noisy = images + np.random.default_rng(0).normal(0, 0.05, images.shape).astype("float32")
    x = h = keras.Input((None, None, 3), name="x")
    skips = []
    for filters in (16, 32):
        skips.append(h := kl.Conv2D(filters, 3, padding="same", activation="relu")(h))
        h = kl.MaxPooling2D()(h)
    h = kl.Conv2D(64, 3, padding="same", activation="relu")(h)
    for skip in reversed(skips):
        h = kl.Concatenate()([kl.Conv2DTranspose(skip.shape[-1], 2, 2)(h), skip])
        h = kl.Conv2D(skip.shape[-1], 3, padding="same", activation="relu")(h)
    model = keras.Model(x, kl.Conv2D(3, 1)(h))
    model.compile(keras.optimizers.Adam(3e-3), "mse", jit_compile=False)
    model.fit(noisy, images, 8, epochs=3, verbose=0)
    return model, noisy[:128]


def train_forecaster(data_directory):
    """Return a GRU that forecasts three years of sunspots from the last twenty."""
    series = np.loadtxt(data_directory / "sunspots.csv", "float32", delimiter=",", skiprows=1)[
        :, -1
    ]
    windows = np.lib.stride_tricks.sliding_window_view(series, 23)
    x, y = windows[:, :20, None].copy(), windows[:, 20:]
    model = keras.Sequential(
        [
            keras.Input((20, 1), name="x"),
            kl.Normalization(mean=50, variance=1600),
            kl.GRU(64),
            kl.Dense(3),
            kl.Rescaling(40.0, 50.0),
        ]
    )
    model.compile(keras.optimizers.Adam(0.01), "mse", jit_compile=False)
    model.fit(x, y, epochs=10, verbose=0)
    return model, x


def load_bert(data_directory):
    preset = "hf://sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = keras_hub.models.BertTokenizer.from_preset(preset)
    with np.load(data_directory / "banking77.npz") as data:
        texts = data["x_test"][::48].tolist()
    inputs = keras_hub.models.BertTextClassifierPreprocessor(tokenizer, 16)(texts)
    backbone = keras_hub.models.BertBackbone.from_preset(preset)
    model = keras.Model(backbone.input, backbone.output["sequence_output"])
    return model, {name: np.asarray(x, "int32") for name, x in inputs.items()}


ARCHITECTURES = {
    "ResNet-18, with its preprocessor": load_image_classifier("hf://timm/resnet18.a1_in1k"),
    "MobileNetV3-Small, with its preprocessor": load_image_classifier(
        "hf://timm/mobilenetv3_small_100.lamb_in1k"
    ),
    "U-Net, any size": train_unet,
    "GRU forecaster": train_forecaster,
    "BERT (MiniLM-L6), on token ids": load_bert,
}
