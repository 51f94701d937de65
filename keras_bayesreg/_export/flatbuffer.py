"""Reading and editing the weights of a LiteRT model."""

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

type Model = Any  # A `schema.ModelT`, whose own annotations make every field optional.
_FLOAT32, _INT8 = schema.TensorType.FLOAT32, schema.TensorType.INT8


def parse_model(content: bytes) -> Model:
    return flatbuffer_utils.convert_bytearray_to_object(content)


def find_weights(model: Model, graph: Any, indices: Iterable[int]) -> list[Any]:
    """Return the constant float or int8 matrices among the tensors of `graph` at `indices`."""
    return [
        tensor
        for tensor in (graph.tensors[index] for index in indices if index >= 0)
        if model.buffers[tensor.buffer].data is not None
        and tensor.type in (_FLOAT32, _INT8)
        and np.size(tensor.shape) > 1
    ]


def count_weights(model: Model) -> tuple[int, int]:
    """Return the number of float weights, and the number of all weights."""
    weights = [w for g in model.subgraphs for w in find_weights(model, g, range(len(g.tensors)))]
    return count_entries(w for w in weights if w.type == _FLOAT32), count_entries(weights)


def count_entries(tensors: Iterable[Any]) -> int:
    return sum(int(np.prod(tensor.shape)) for tensor in tensors)


def match_float_buffers(model: Model, float_model: Model) -> dict[int, np.ndarray]:
    """Return the float data of each int8 buffer in the dynamic-range `model`, by buffer index.

    The converter renames constants, so they are matched through the operations that read them.
    """

    def list_kernels(source: Model) -> dict[tuple, Any]:
        return {
            (graph.name, graph.tensors[op.outputs[0]].name, position, tuple(tensor.shape)): tensor
            for graph in source.subgraphs
            for op in graph.operators
            if np.size(op.outputs) and graph.tensors[op.outputs[0]].type == _FLOAT32
            for position, index in enumerate(op.inputs)
            for tensor in find_weights(source, graph, [index])
        }

    float_kernels = list_kernels(float_model)
    return {
        tensor.buffer: float_model.buffers[float_kernels[key].buffer].data
        for key, tensor in list_kernels(model).items()
        if tensor.type == _INT8 and key in float_kernels and float_kernels[key].type == _FLOAT32
    }


def restore_float_buffers(model: Model, float_buffers: dict[int, np.ndarray]) -> bytes:
    """Serialize `model` with `float_buffers` in place of its int8 buffers at the same indices."""
    model = copy.copy(model)
    model.buffers, model.subgraphs = list(model.buffers), list(map(copy.copy, model.subgraphs))
    for index, data in float_buffers.items():
        model.buffers[index] = schema.BufferT()
        model.buffers[index].data = data
    for graph in model.subgraphs:
        graph.tensors = list(map(copy.copy, graph.tensors))
        for tensor in graph.tensors:
            if tensor.buffer in float_buffers:
                tensor.type, tensor.quantization = _FLOAT32, None
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))
