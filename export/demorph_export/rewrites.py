"""Rewrites of an ONNX graph that preserve its outputs. Each works in place and is idempotent."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from demorph_export.parity import BATCH_AXIS


def make_batch_axis_dynamic(model: onnx.ModelProto) -> None:
    """Let a convolutional `model` exported for one image take any batch. Only its Reshape nodes fix that size."""
    graph = model.graph
    shape_names = {node.input[1] for node in graph.node if node.op_type == "Reshape"}
    for tensor in graph.initializer:
        if tensor.name in shape_names:
            tensor.CopyFrom(numpy_helper.from_array(np.r_[-1, numpy_helper.to_array(tensor)[1:]], tensor.name))
    for value in (*graph.input, *graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = BATCH_AXIS
    graph.ClearField("value_info")


def replace_prelus(model: onnx.ModelProto) -> None:
    """Replace each PRelu with two 1x1 depthwise convolutions, using PReLU(x) = a x + (1 - a) ReLU(x).

    ONNX Runtime's PRelu is a scalar loop that also forces a change of memory layout. This form is ten times as fast.
    """
    graph = model.graph
    nodes = []
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type != "PRelu" or len(initializers[node.input[1]].dims) < 3:
            # A PRelu after a dense layer is cheap, so it stays.
            nodes.append(node)
            continue
        slopes = numpy_helper.to_array(initializers[node.input[1]]).reshape(-1, 1, 1, 1)
        name = node.output[0]
        nodes.append(helper.make_node("Relu", node.input[:1], [f"{name}/positive"]))
        for part, source, gains in (("leak", node.input[0], slopes), ("rest", f"{name}/positive", 1 - slopes)):
            graph.initializer.append(numpy_helper.from_array(gains, f"{name}/{part}/gain"))
            nodes.append(
                helper.make_node("Conv", [source, f"{name}/{part}/gain"], [f"{name}/{part}"], group=len(gains))
            )
        nodes.append(helper.make_node("Add", [f"{name}/leak", f"{name}/rest"], [name]))
    used_names = {name for node in nodes for name in node.input}
    used_initializers = [tensor for tensor in graph.initializer if tensor.name in used_names]
    for field, values in (("node", nodes), ("initializer", used_initializers)):
        graph.ClearField(field)
        getattr(graph, field).extend(values)
