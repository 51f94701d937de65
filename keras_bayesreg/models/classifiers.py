"""Two small convolutional classifiers."""

from collections.abc import Callable
from typing import Any

import keras
from keras import layers

from keras_bayesreg._utils.layout import Layout
from keras_bayesreg._utils.validation import validate_count
from keras_bayesreg.layers import Subsampling2D
from keras_bayesreg.regularizers import Prior
from keras_bayesreg.regularizers.attachment import with_prior


def lenet5(
    input_shape: tuple[int, ...] = (28, 28, 1),
    num_classes: int = 10,
    *,
    prior: Prior | Callable | None = None,
    activation: Any = "relu",
) -> keras.Sequential:
    """Return LeNet-5: convolution and subsampling twice, then two dense layers and a softmax.

    It has the paper's sizes: 6 and 16 filters of 5×5, and 120 and 84 units. The second convolution
    reads all six channels, and a softmax replaces the paper's radial basis functions.

    Args:
        input_shape: (height, width, channels), or (height, width). The minimum size is 12×12.
        num_classes: The number of outputs.
        prior: A prior for the kernels, as for `kbr.with_prior`.
        activation: That of the convolutions and hidden dense layers. The paper has `"tanh"`, which
            trains more slowly. Subsampling always ends in tanh.

    Example:
        >>> kbr.models.lenet5().count_params()
        61750

    Source: LeCun, Bottou, Bengio and Haffner, 1998.
    """
    hidden = [
        layers.Conv2D(6, 5, padding="same", activation=activation, name="c1"),
        Subsampling2D(name="s2"),
        layers.Conv2D(16, 5, activation=activation, name="c3"),
        Subsampling2D(name="s4"),
        layers.Flatten(),
        layers.Dense(120, activation=activation, name="c5"),
        layers.Dense(84, activation=activation, name="f6"),
    ]
    return _build_classifier("lenet5", hidden, input_shape, 12, num_classes, prior)


def convnet(
    input_shape: tuple[int, ...] = (28, 28, 1),
    num_classes: int = 10,
    *,
    prior: Prior | Callable | None = None,
) -> keras.Sequential:
    """Return the network of the demo and benchmarks: 16 and 32 filters of 5×5, and 128 units.

    It uses ReLU and max pooling. The arguments are those of `lenet5`; the minimum size is 4×4.
    """
    hidden = [
        layers.Conv2D(16, 5, padding="same", activation="relu"),
        layers.MaxPooling2D(),
        layers.Conv2D(32, 5, padding="same", activation="relu"),
        layers.MaxPooling2D(),
        layers.Flatten(),
        layers.Dense(128, activation="relu"),
    ]
    return _build_classifier("convnet", hidden, input_shape, 4, num_classes, prior)


def _build_classifier(
    name: str,
    hidden: list[keras.Layer],
    input_shape: tuple[int, ...],
    min_size: int,
    num_classes: int,
    prior: Prior | Callable | None,
) -> keras.Sequential:
    shape = tuple(input_shape)
    is_channels_last = Layout.from_data_format().channel_axis == -1
    spatial_shape = shape[:2] if is_channels_last else shape[-2:]
    if len(shape) not in (2, 3) or not all(size and size >= min_size for size in spatial_shape):
        raise ValueError(
            f"`input_shape` must be that of an image of at least {min_size}×{min_size}. "
            f"Received: input_shape={input_shape!r}"
        )
    image_shape = (*shape, 1) if is_channels_last else (1, *shape)
    reshape = [] if len(shape) == 3 else [layers.Reshape(image_shape)]
    output = layers.Dense(validate_count("num_classes", num_classes, 2), activation="softmax")
    model = keras.Sequential([keras.Input(shape), *reshape, *hidden, output], name=name)
    return model if prior is None else with_prior(model, prior)
