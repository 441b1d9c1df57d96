import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper

from demorph_export.onnx_network import OnnxNetwork, UnsupportedNetworkError


def build_convolution_graph(weight_shape, **attributes):
    weight = numpy_helper.from_array(np.random.default_rng(0).normal(size=weight_shape).astype("f4"), "w")
    inputs = [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, None)]
    outputs = [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)]
    nodes = [helper.make_node("Conv", ["x", "w"], ["y"], **attributes)]
    return helper.make_graph(nodes, "", inputs, outputs, [weight])


@pytest.mark.parametrize(
    ("weight_shape", "attributes"),
    [
        ((6, 4, 1, 1), {}),
        ((4, 1, 3, 3), {"group": 4, "pads": [1] * 4}),
        ((4, 1, 3, 3), {"group": 4, "pads": [1] * 4, "strides": [2, 2]}),
        ((4, 1, 8, 8), {"group": 4}),
        ((5, 4, 3, 3), {"dilations": [2, 2]}),
    ],
)
def test_optimized_convolution_matches_reference_output_and_gradient(weight_shape, attributes):
    graph = build_convolution_graph(weight_shape, **attributes)
    images = torch.rand(2, 4, 8, 8, requires_grad=True)
    network = OnnxNetwork(graph)

    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    (expected_output,) = session.run(None, {"x": images.detach().numpy()})
    assert network(images).detach().numpy() == pytest.approx(expected_output, abs=1e-4)

    reference_output = torch.nn.functional.conv2d(
        images,
        network.weights[0],
        stride=attributes.get("strides", [1])[0],
        padding=attributes.get("pads", [0])[0],
        dilation=attributes.get("dilations", [1])[0],
        groups=attributes.get("group", 1),
    )
    (expected_gradient,) = torch.autograd.grad(reference_output.square().sum(), images)
    (gradient,) = torch.autograd.grad(network(images).square().sum(), images)
    torch.testing.assert_close(gradient, expected_gradient, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("attributes", [{"auto_pad": "SAME_UPPER"}, {"pads": [0, 0, 1, 1]}, {"unknown_attribute": 1}])
def test_unsupported_attribute_is_rejected(attributes):
    with pytest.raises(UnsupportedNetworkError, match=next(iter(attributes))):
        OnnxNetwork(build_convolution_graph((5, 4, 3, 3), **attributes))
