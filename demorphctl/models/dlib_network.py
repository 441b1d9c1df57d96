"""Conversion of dlib's face recognition ResNet from dlib's serialization format to ONNX.

dlib's wheels lack an optimised BLAS, and run the network about twenty times slower than ONNX Runtime.
"""

import re
from collections.abc import Iterator
from math import prod

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper, numpy_helper

_BLOCK_COUNTS = (3, 4, 3, 3, 1)  # Residual blocks per stage. Every stage but the first starts by downsampling.
_STEM_OUTPUT_SIZE = 35
# A serialized layer starts with its length-prefixed name, which its parameters follow.
_LAYER_HEADER = re.compile(rb"\x01\x05con_\d|\x01\x07affine_|\x01\x04fc_\d")


def convert_dlib_to_onnx(weights: bytes) -> bytes:
    """Return the ONNX model for the content `weights` of dlib's file. Its input is normalised RGB, 1x3x150x150."""
    builder = _GraphBuilder(_iter_layer_parameters(weights))
    features = builder.add_node("Relu", builder.add_convolution("image", 3, kernel_size=7, stride=2))
    features = builder.add_node("MaxPool", features, kernel_shape=[3, 3], strides=[2, 2])
    feature_size = _STEM_OUTPUT_SIZE
    for stage_index, block_count in enumerate(_BLOCK_COUNTS):
        for block_index in range(block_count):
            is_downsampling = stage_index > 0 and block_index == 0
            input_channels = builder.channel_count
            residual = builder.add_convolution(features, input_channels, stride=2 if is_downsampling else 1)
            residual = builder.add_node("Relu", residual)
            residual = builder.add_convolution(residual, builder.channel_count)
            if is_downsampling:  # dlib adds tensors of different shapes as if the smaller were zero-padded.
                channel_padding = builder.channel_count - input_channels
                size_padding = feature_size // 2 - (feature_size - 1) // 2
                feature_size //= 2
                features = builder.add_node("AveragePool", features, kernel_shape=[2, 2], strides=[2, 2])
                features = builder.add_node("Pad", features, np.array([0, 0, 0, 0, 0, channel_padding, 0, 0]))
                residual = builder.add_node("Pad", residual, np.array([0, 0, 0, 0, 0, 0, size_padding, size_padding]))
            features = builder.add_node("Relu", builder.add_node("Add", features, residual))
    pooled = builder.add_node("Flatten", builder.add_node("GlobalAveragePool", features))
    return builder.serialize(builder.add_dense(pooled))


def _iter_layer_parameters(weights: bytes) -> Iterator[np.ndarray]:
    """Yield each layer's parameter tensor, flattened.

    A tensor is five length-prefixed integers (a version and four dimensions), followed by little-endian floats.
    """
    offset = 0
    while layer_header := _LAYER_HEADER.search(weights, offset):
        offset = layer_header.end()
        integer_count = 7 if b"fc_" in layer_header[0] else 5  # A dense layer stores its two sizes first.
        integers = []
        for _ in range(integer_count):
            length = weights[offset] & 0x0F
            integers.append(int.from_bytes(weights[offset + 1 : offset + 1 + length], "little"))
            offset += 1 + length
        parameters = np.frombuffer(weights, "<f4", prod(integers[-4:]), offset)
        offset += parameters.nbytes
        yield parameters


class _GraphBuilder:
    """Builds an ONNX graph, consuming `layer_parameters` in order. Each `add_` method returns its output's name."""

    def __init__(self, layer_parameters: Iterator[np.ndarray]) -> None:
        self.channel_count = 0  # Of the output of the latest convolution.
        self._layer_parameters = layer_parameters
        self._graph = helper.make_graph([], "dlib", [_make_value_info("image", [1, 3, 150, 150])], [])

    def add_node(self, operator: str, *inputs: str | np.ndarray, **attributes: list[int]) -> str:
        """Add a node of type `operator`. Each of `inputs` is a tensor's name or a constant."""
        input_names = [tensor if isinstance(tensor, str) else self._add_constant(tensor) for tensor in inputs]
        output_name = f"node{len(self._graph.node)}"
        node = helper.make_node(operator, input_names, [output_name], None, None, None, None, **attributes)
        self._graph.node.append(node)
        return output_name

    def add_convolution(self, features: str, input_channels: int, kernel_size: int = 3, stride: int = 1) -> str:
        """Add the next convolution, with the affine layer that follows it folded into its weights."""
        parameters = next(self._layer_parameters)
        scale, shift = next(self._layer_parameters).reshape(2, -1)
        self.channel_count = len(scale)
        filters = parameters[: -self.channel_count].reshape(-1, input_channels, kernel_size, kernel_size)
        filters = filters * scale[:, None, None, None]
        bias = parameters[-self.channel_count :] * scale + shift
        padding = kernel_size // 2 if stride == 1 else 0
        return self.add_node("Conv", features, filters, bias, strides=[stride] * 2, pads=[padding] * 4)

    def add_dense(self, features: str) -> str:
        """Add the next layer as a dense layer without bias."""
        return self.add_node("MatMul", features, next(self._layer_parameters).reshape(self.channel_count, -1))

    def serialize(self, output_name: str) -> bytes:
        """Return the ONNX model whose output is the tensor `output_name`."""
        self._graph.output.append(_make_value_info(output_name, [1, 128]))
        model = helper.make_model(self._graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        return bytes(model.SerializeToString())

    def _add_constant(self, values: np.ndarray) -> str:
        name = f"constant{len(self._graph.initializer)}"
        dtype = np.float32 if values.dtype.kind == "f" else np.int64
        self._graph.initializer.append(numpy_helper.from_array(values.astype(dtype), name))
        return name


def _make_value_info(name: str, shape: list[int]) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
