"""Calling a transform in a data pipeline: on Keras's image dict, and inside `tf.data`."""

from typing import Any

import keras
from keras import ops

from keras_bayesreg._data import tf_data
from keras_bayesreg._model import hooks
from keras_bayesreg._types import Nest, Tensor
from keras_bayesreg._utils.tensor_ops import cast_like, get_dtype

_SPATIAL_KEYS = ("images", "segmentation_masks", "keypoints", "bounding_boxes")


def call_in_tf_data(transform: keras.Layer, x: Nest, **kwargs: Any) -> Nest:
    """Call `transform` on the symbolic tensors of `tf.data`, when Keras has another backend."""
    inputs = {k: v for k, v in x.items() if k in _SPATIAL_KEYS} if isinstance(x, dict) else x
    dtypes = keras.tree.map_structure(
        lambda t: t.dtype if t.dtype.is_floating else transform.compute_dtype, inputs
    )
    if isinstance(x, dict) and "segmentation_masks" in x:
        dtypes["segmentation_masks"] = x["segmentation_masks"].dtype
    outputs = tf_data.call_in_graph(lambda x: transform(x, **kwargs), inputs, dtypes)
    return {**x, **outputs} if isinstance(x, dict) else outputs


def call_on_dict(transform: keras.Layer, data: dict, **kwargs: Any) -> dict:
    """Transform the images, masks and keypoints of `data` with the same ξ."""
    if "images" not in data or "bounding_boxes" in data:
        raise ValueError(
            f"A dict must hold 'images' and no 'bounding_boxes'. Received the keys {list(data)}."
        )
    if isinstance(data["images"], keras.KerasTensor) and len(data.keys() & _SPATIAL_KEYS) > 1:
        raise ValueError(
            "A functional model cannot transform masks or keypoints. Map the transform over the "
            f"dataset, or use `TangentPropModel`. Received the keys {list(data)}."
        )
    outputs, apply_to = dict(data), hooks.resolve_attribute(transform, "apply_to")

    def apply_with_targets(x: Tensor, xi: Tensor) -> Tensor:
        if "keypoints" in data:
            points = cast_like(data["keypoints"], xi)
            outputs["keypoints"] = transform.transform_target("points", points, xi, x)
        if "segmentation_masks" in data:
            masks, grid = ops.convert_to_tensor(data["segmentation_masks"]), transform.get_grid(x)
            y = cast_like(grid.to_channels_last(masks), xi)
            y = grid.restore_layout(transform.transform_target("labels", y, xi, x), masks)
            outputs["segmentation_masks"] = ops.cast(y, get_dtype(masks))
        return apply_to(x, xi)

    # An ordinary call on the images lets Keras resolve `training`.
    with hooks.override_attributes([(transform, "apply_to", apply_with_targets)]):
        outputs["images"] = transform(data["images"], **kwargs)
    return outputs
