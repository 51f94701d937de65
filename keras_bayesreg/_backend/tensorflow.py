"""The TensorFlow implementation of `interface.Backend`."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_bayesreg._backend import tensorflow_portable
from keras_bayesreg._types import Nest, Tensor

SUPPORTS_FUSED_STEPS = True
NEEDS_GRADIENT_CHECKS = True
MISSING_GRADIENT_ERRORS: tuple[type[Exception], ...] = (
    LookupError,
    tf.errors.InvalidArgumentError,
    tf.errors.UnimplementedError,
)
SHAPE_ERRORS: tuple[type[Exception], ...] = (tf.errors.OpError,)
SUPPORTS_XLA_LOOP_HESSIANS = False

take = functools.partial(keras.ops.take, axis=0)
segment_sum = keras.ops.segment_sum
disable_autograph = tf.autograph.experimental.do_not_convert
_use_portable = contextvars.ContextVar("portable", default=False)


@contextlib.contextmanager
def use_portable_gradients() -> Iterator[None]:
    token = _use_portable.set(True)
    try:
        yield
    finally:
        _use_portable.reset(token)


def vjp(fn: Callable, xs: list[Tensor]) -> tuple[list[Tensor], Callable]:
    return vjp_with_aux(lambda xs: (fn(xs), None), xs)[:2]


def vjp_with_aux(fn: Callable, xs: list[Tensor]) -> tuple[list[Tensor], Callable, Nest]:
    xs = [tf.identity(x) for x in xs]
    if _use_portable.get() and not tf.executing_eagerly():
        start = len(_list_traced_operations())
        ys, aux = fn(xs)
        return ys, tensorflow_portable.make_vjp(_list_traced_operations()[start:], xs, ys), aux
    with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
        tape.watch(xs)
        ys, aux = fn(xs)

    def vjp_fn(cotangents: list[Tensor]) -> list[Tensor]:
        start = len(_list_traced_operations())
        gradients = list(map(tf.convert_to_tensor, tape.gradient(ys, xs, cotangents, "zero")))
        return _prevent_pooling_aliasing(_list_traced_operations()[start:], gradients)

    return ys, vjp_fn, aux


def _list_traced_operations() -> list[tf.Operation]:
    return [] if tf.executing_eagerly() else tf.compat.v1.get_default_graph().get_operations()


def _prevent_pooling_aliasing(operations: list[tf.Operation], gradients: list[Tensor]) -> list:
    """Make `gradients` read the input of each max pooling's second derivative after it has run.

    If pooling preserves the shape, the native CPU kernel reuses the buffer of an input that has no
    other reader as its output, and overwrites values that it has yet to read.
    """
    for op in operations:
        is_pooling = op.type.startswith("MaxPool") and "GradGrad" in op.type
        if is_pooling and op.inputs[0].shape.is_compatible_with(op.inputs[1].shape):
            with tf.control_dependencies([op]):
                corner = tf.stop_gradient(op.inputs[2][(slice(1),) * op.inputs[2].shape.rank])
            zero = tf.minimum(tf.abs(tf.reduce_sum(corner)), 0)  # Grappler would fold 0 * x.
            gradients = [gradient + tf.cast(zero, gradient.dtype) for gradient in gradients]
    return gradients


def optimize_vjp(vjp_fn: Callable, cotangents: list[Tensor]) -> Callable:
    # An eager tape also finds the gradient of each kernel, which can take most of the time.
    traced = tf.function(vjp_fn, autograph=False)
    return traced.get_concrete_function(cotangents) if tf.executing_eagerly() else vjp_fn


def compute_gradients(fn: Callable, variables: list[keras.Variable]) -> list[Tensor]:
    values = [variable.value for variable in variables]
    with tf.GradientTape() as tape:
        tape.watch(values)
        total = fn()
    return list(map(tf.convert_to_tensor, tape.gradient(total, values, None, "zero")))


def get_execution_mode(jit_compile: bool) -> str:
    return "eager" if tf.executing_eagerly() else "xla" if jit_compile else "graph"


def compile_for_mode(fn: Callable, mode: str) -> Callable:
    return fn if mode == "eager" else tf.function(fn, autograph=False, jit_compile=mode == "xla")


def jit_kernel(fn: Callable) -> Callable:
    # Keras leaves XLA off on a CPU, where it slows convolutions. Inside such a step, this still
    # compiles the one function that gains from it.
    @functools.cache
    def get_compiled_fn() -> (
        Callable
    ):  # Listing the devices starts them, so it waits for the first call.
        # XLA has no code for a GPU that comes through a plug-in, as Apple's does.
        is_plugin_gpu = (
            tf.config.get_visible_devices("GPU") and not tf.test.is_built_with_gpu_support()
        )
        return compile_for_mode(fn, "graph" if is_plugin_gpu else "xla")

    return lambda *args: get_compiled_fn()(*args)


def jit_batch_kernel(fn: Callable) -> Callable:
    # TensorFlow would count one trace in each of many layers as the retracing of their method.
    return jit_kernel(functools.partial(fn))


def compile_inference(fn: Callable) -> Callable:
    return tf.function(fn, autograph=False)


def map_examples(fn: Callable, x: Nest, has_loops: bool) -> list[Tensor]:
    if has_loops:  # TensorFlow cannot vectorize the gradient of a loop.
        traced = tf.function(fn, autograph=False)
        first = traced.get_concrete_function(keras.tree.map_structure(lambda t: t[0], x))
        return tf.map_fn(traced, x, fn_output_signature=[t.dtype for t in first.structured_outputs])
    return tf.vectorized_map(fn, x, warn=False)


def adapt_dataset(dataset: keras.utils.PyDataset, sample_batches: list[Nest]) -> Any:
    # Keras would use `from_generator`, which changes the whole process's allocator for good, and so
    # doubles the time of a convolution's step.
    def list_arrays(batch: Nest) -> list[np.ndarray]:
        return [leaf for leaf in keras.tree.flatten(batch) if leaf is not None]

    dtypes = [tf.as_dtype(array.dtype) for array in list_arrays(sample_batches[0])]
    shapes = [
        [
            sizes[0] if len(set(sizes)) == 1 else None
            for sizes in np.transpose([a.shape for a in same]).tolist()
        ]
        for same in zip(*map(list_arrays, sample_batches), strict=True)
    ]

    @disable_autograph
    def read_batch(index: Tensor) -> Nest:
        values = tf.numpy_function(lambda i: list_arrays(dataset[int(i)]), [index], dtypes)
        tensors = map(tf.ensure_shape, keras.tree.flatten(values), shapes)
        structure = keras.tree.lists_to_tuples(sample_batches[0])  # `tf.data` would stack a list.
        return keras.tree.map_structure(lambda a: a if a is None else next(tensors), structure)

    options = tf.data.Options()
    options.autotune.enabled = False  # `fit` would wait for the tuner to wake.
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    batches = tf.data.Dataset.range(dataset.num_batches or 2**62).map(read_batch)
    return batches.prefetch(2).with_options(options)


def run_train_step(model: keras.Model, objective_fn: Callable, data: Nest) -> dict[str, Any]:
    with tf.GradientTape() as tape:
        loss, logs = objective_fn(data)
        loss = model.optimizer.scale_loss(loss)
    weights = model.trainable_weights
    model.optimizer.apply(tape.gradient(loss, weights), weights)
    return logs


def guard_train_function(model: keras.Model, train_fn: Callable) -> Callable:
    return train_fn


def checkpoint_rng() -> Callable:
    return contextlib.nullcontext


def get_num_replicas() -> int:
    context = tf.distribute.get_replica_context()
    return 1 if context is None else context.num_replicas_in_sync


def is_tracing_dataset() -> bool:
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    while graph and not getattr(graph, "name", "").startswith("Dataset_"):
        graph = getattr(graph, "outer_graph", None)
    return graph is not None


def get_stream_id() -> Tensor:
    if get_num_replicas() > 1:
        return tf.distribute.get_replica_context().replica_id_in_sync_group
    # The calls of a parallel map can read the same seed state, but never the same one of these.
    return tf.random.uniform((), 0, 2**17, "int32", seed=1) if is_tracing_dataset() else None


class MutableArray:
    def __init__(self, value: np.ndarray) -> None:
        with tf.init_scope():
            self._variable = tf.Variable(value, dtype="float64", trainable=False)

    def assign(self, value: np.ndarray) -> None:
        self._variable.assign(value)

    def read(self, dtype: str) -> Tensor:
        return tf.cast(self._variable, dtype)
