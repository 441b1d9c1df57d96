"""Runs a convolutional ONNX graph as a differentiable PyTorch module, or rejects it if that would not be exact."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional as F


class UnsupportedNetworkError(Exception):
    """The graph has an operator, or an attribute, that `OnnxNetwork` does not implement."""


class _FrozenDepthwise(torch.autograd.Function):
    """A 3x3 depthwise convolution with frozen weights. Its backward pass is a convolution: much faster on a CPU."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
        context.weight = weight
        context.stride = stride
        context.shape = x.shape
        return F.conv2d(x, weight, bias, stride, 1, 1, len(weight))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        if context.stride > 1:
            dilated = torch.empty(
                context.shape, dtype=gradient.dtype, device=gradient.device, memory_format=torch.channels_last
            )
            dilated.zero_()[:, :, :: context.stride, :: context.stride] = gradient
            gradient = dilated
        return F.conv2d(gradient, context.weight.flip(2, 3), None, 1, 1, 1, len(context.weight)), None, None, None


def apply_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    strides: Sequence[int] = (1, 1),
    pads: Sequence[int] = (0, 0, 0, 0),
    dilations: Sequence[int] = (1, 1),
    group: int = 1,
) -> Tensor:
    """Convolve `x`. The keyword parameters are the attributes of ONNX's Conv."""
    if torch.is_grad_enabled() and not x.is_cuda and tuple(dilations) == (1, 1):
        # These equivalent forms have cheaper gradients on a CPU.
        kernel = tuple(weight.shape[2:])
        padding = set(pads)
        is_depthwise = group == len(weight) == x.shape[1]
        if kernel == (1, 1) and padding == {0} and set(strides) == {1} and group == 1:
            return F.linear(x.permute(0, 2, 3, 1), weight.flatten(1), bias).permute(0, 3, 1, 2)
        if is_depthwise and kernel == x.shape[2:] and padding == {0}:
            summed = (x.float() * weight[:, 0]).sum((2, 3), keepdim=True)
            return (summed if bias is None else summed + bias[:, None, None]).to(x.dtype)
        if is_depthwise and kernel == (3, 3) and padding == {1} and len(set(strides)) == 1 and not weight.requires_grad:
            convolved: Tensor = _FrozenDepthwise.apply(x, weight, bias, strides[0])
            return convolved
    return F.conv2d(x, weight, bias, tuple(strides), tuple(pads[:2]), tuple(dilations), group)


_OPERATORS: dict[str, Callable[..., Tensor]] = {
    "Conv": apply_convolution,
    "BatchNormalization": lambda x, w, b, mean, var, *, epsilon=1e-5: F.batch_norm(x, mean, var, w, b, eps=epsilon),
    "Gemm": lambda x, w, b=None, *, transB=0: F.linear(x, w if transB else w.T, b),
    "Clip": lambda x, low, high: F.hardtanh(x, low, high),
    "PRelu": lambda x, slope: F.prelu(x, slope.flatten()),
    "Relu": lambda x: F.relu(x),
    "Add": lambda x, y: x + y,
    "MatMul": lambda x, w: x @ w,
    "Cast": lambda x: x,  # Weights are converted to the input's type anyway.
    "Pad": lambda x, pads: F.pad(x, (pads[3], pads[7], pads[2], pads[6], pads[1], pads[5])),
    "MaxPool": lambda x, *, kernel_shape=(1, 1), strides=(1, 1): F.max_pool2d(x, kernel_shape, strides),
    "AveragePool": lambda x, *, kernel_shape=(1, 1), strides=(1, 1): F.avg_pool2d(x, kernel_shape, strides),
    "LpNormalization": lambda x: F.normalize(x, dim=-1),
    "GlobalAveragePool": lambda x: x.mean((2, 3), keepdim=True),
    "Flatten": lambda x: x.flatten(1),
    "Reshape": lambda x, shape: x.reshape(x.shape[0], *shape[1:]),  # ignores the exported batch size
}
"""The operators of convolutional ArcFace models and dlib's ResNet. Keyword-only parameters are supported attributes."""
_IGNORED_ATTRIBUTES = {"kernel_shape", "momentum", "allowzero"}
_DEFAULT_ONLY_ATTRIBUTES = {
    "auto_pad": b"NOTSET",
    "alpha": 1,
    "beta": 1,
    "transA": 0,
    "axis": 1,
    "spatial": 1,
    "training_mode": 0,
    "to": onnx.TensorProto.FLOAT,
}
"""Attributes that are supported at one value only, which is the default where ONNX has one."""


class OnnxNetwork(nn.Module):
    """Computes in the dtype of its input. `weights` are in the graph's order, and start with `requires_grad` off."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        super().__init__()
        nodes = [node for node in graph.node if node.op_type != "Constant"]
        # Plain values, because `torch.compile` cannot trace protobuf messages.
        self._nodes = [(node.op_type, list(node.input), node.output[0], _parse_attributes(node)) for node in nodes]
        if not self._nodes:
            raise UnsupportedNetworkError("it is not an ONNX network: its graph has no operator")
        tensors = {tensor.name: tensor for tensor in graph.initializer}
        tensors |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
        used_names = dict.fromkeys(name for node in nodes for name in node.input if name in tensors)
        arrays = {name: onnx.numpy_helper.to_array(tensors[name]) for name in used_names}
        self._weight_names = [name for name, array in arrays.items() if array.ndim and array.dtype.kind == "f"]
        self._constants = {name: array.tolist() for name, array in arrays.items() if name not in self._weight_names}
        self.weights = nn.ParameterList(nn.Parameter(torch.tensor(arrays[name]), False) for name in self._weight_names)
        self._input_name = graph.input[0].name
        self._output_name = graph.output[0].name

    def forward(self, images: Tensor) -> Tensor:
        values: dict[str, Any] = self._constants | {
            self._input_name: images.contiguous(memory_format=torch.channels_last)
        }
        values |= {name: weight.to(images.dtype) for name, weight in zip(self._weight_names, self.weights, strict=True)}
        for operator, input_names, output_name, attributes in self._nodes:
            values[output_name] = _OPERATORS[operator](*[values[name] for name in input_names], **attributes)
        output: Tensor = values[self._output_name]
        return output


def _parse_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    """Return the attributes of `node` as keyword arguments, or raise `UnsupportedNetworkError`."""
    if node.op_type not in _OPERATORS:
        raise UnsupportedNetworkError(f"it has the unsupported operator {node.op_type}")
    attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    supported = _OPERATORS[node.op_type].__kwdefaults__ or {}
    for name, value in attributes.items():
        is_asymmetric = name == "pads" and value[:2] != value[2:]
        if is_asymmetric or not (
            name in supported or name in _IGNORED_ATTRIBUTES or _DEFAULT_ONLY_ATTRIBUTES.get(name) == value
        ):
            raise UnsupportedNetworkError(f"its {node.op_type} has the unsupported attribute {name} = {value}")
    return {name: value for name, value in attributes.items() if name in supported}
