"""Plots of a layer's activations."""

import math
from typing import Any

import keras
import numpy as np

from keras_bayesreg._data import arrays
from keras_bayesreg._model import hooks, traversal
from keras_bayesreg._types import Tensor
from keras_bayesreg._utils.layout import Layout
from keras_bayesreg._utils.tensor_ops import to_numpy
from keras_bayesreg.plot.axes import make_axes_grid, show_signed_image


def feature_maps(model: keras.Model, layer: str, example: Any, axes: Any = None) -> np.ndarray:
    """Show a layer's feature maps for one image: red above zero, blue below.

    Args:
        model: The network.
        layer: The name of one of its layers, at any depth.
        example: One image, without a batch axis.
        axes: A grid with at least as many axes as there are maps. New ones hold the first 64.
    """
    outputs = []

    def record_output(target: keras.Layer, call: Any, *args: Any, **kwargs: Any) -> Tensor:
        output = call(*args, **kwargs)
        outputs.append(np.moveaxis(to_numpy(output), Layout.from_layer(target).channel_axis, 1)[0])
        return output

    targets = (target for target in traversal.list_layers(model) if target.name == layer)
    with hooks.intercept_calls(targets, record_output):
        model(arrays.convert_to_tensors(to_numpy(example)[None]), training=False)
    if not outputs or outputs[0].ndim != 3:
        raise ValueError(
            f"`layer` must name a layer that outputs images. Received: layer={layer!r}"
        )
    maps = outputs[0]
    if axes is None:
        maps, num_columns = maps[:64], min(len(maps), 8)
        axes = make_axes_grid(None, math.ceil(len(maps) / num_columns), num_columns)
    axes = np.asarray(axes)
    for ax in axes.flat:
        ax.set(xticks=[], yticks=[], frame_on=False)
    for ax, values in zip(axes.flat, maps, strict=False):
        ax.set_frame_on(True)
        show_signed_image(ax, values, np.abs(maps).max())
    return axes
