"""Storage of an ONNX model's weights in float16, which halves the file. Inference stays in float32."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

_MIN_TENSOR_SIZE = 1024
"""Smaller tensors keep their precision: they save little, and include coordinates and normalization constants."""


def store_weights_as_fp16(path: Path) -> None:
    """Rewrite the model at `path` with a Cast after each large tensor. The caller must check the result's accuracy."""
    model = onnx.load(path)
    graph = model.graph
    casts = []
    for tensor in graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and np.prod(tensor.dims) >= _MIN_TENSOR_SIZE:
            stored_name = f"{tensor.name}/fp16"
            casts.append(helper.make_node("Cast", [stored_name], [tensor.name], to=onnx.TensorProto.FLOAT))
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float16), stored_name))
    nodes = [*casts, *graph.node]
    graph.ClearField("node")
    graph.node.extend(nodes)
    onnx.save(model, path)
