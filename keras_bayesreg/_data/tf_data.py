"""Running a layer inside `tf.data` when Keras has another backend."""

import sys
import threading
from collections.abc import Callable

import keras

from keras_bayesreg._types import Nest

_lock = threading.Lock()  # A parallel map would draw the same seed twice.


def is_foreign_tensor(x: Nest) -> bool:
    """Return whether TensorFlow is tracing `x` while another backend is active."""
    tf = sys.modules.get("tensorflow")
    leaf = keras.tree.flatten(x)[0]
    return tf is not None and tf.is_symbolic_tensor(leaf) and not keras.ops.is_tensor(leaf)


def call_in_graph(fn: Callable[[Nest], Nest], x: Nest, dtypes: Nest) -> Nest:
    """Call `fn` from a TensorFlow graph. It must preserve the structure and shapes of `x`."""
    import tensorflow as tf

    def call_on_arrays(*arrays: Nest) -> list:
        with _lock:
            results = keras.tree.flatten(fn(keras.tree.pack_sequence_as(x, arrays)))
        pairs = zip(results, flat_dtypes, strict=True)
        return [
            keras.ops.convert_to_numpy(y).astype(tf.as_dtype(d).as_numpy_dtype) for y, d in pairs
        ]

    leaves, flat_dtypes = keras.tree.flatten(x), keras.tree.flatten(dtypes)
    results = keras.tree.flatten(tf.numpy_function(call_on_arrays, leaves, flat_dtypes))
    results = [tf.ensure_shape(y, leaf.shape) for y, leaf in zip(results, leaves, strict=True)]
    return keras.tree.pack_sequence_as(x, results)
