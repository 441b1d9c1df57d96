"""The encoder's initial weights: from an exported encoder, or from a network with MobileFaceNet's topology."""

from typing import NamedTuple

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from demorphctl.errors import ModelError
from demorphctl.models.manifest import MatcherManifest, Model
from demorphctl.training.encoder.network import (
    BRANCH_WIDTH,
    MAX_ADAPTER_WIDTH,
    ConvUnit,
    MixtureEncoder,
)
from demorphctl.training.synthesis.teachers import CHANNEL_WIDTH, read_matcher_graph

_MOBILEFACENET_LAYER_COUNT = 51
"""With the last, dense layer."""
_HEAD_COUNT = 4
_BRANCH_UNIT_COUNT = 2
_RIDGE_PENALTY = 0.3
_MIN_VARIANCE_RATIO = 0.1
"""Of the mean variance. A feature that is nearly constant on the calibration crops must not be amplified."""


class _Layer(NamedTuple):
    weight: Tensor
    bias: Tensor


def load_exported_encoder(model: Model) -> MixtureEncoder:
    """Return the encoder in `model`, which `export` wrote, with frozen batch statistics."""
    layers = _read_layers(model)
    if len(layers) <= _MOBILEFACENET_LAYER_COUNT:
        raise ModelError(f"{model.directory} is not an exported encoder: name the --output of `demorphctl export`.")
    encoder = MixtureEncoder(_infer_adapter_scale(layers))
    _copy_layers(encoder, layers, model)
    encoder.freeze_layers()
    return encoder.eval().requires_grad_(False)


@torch.no_grad()
def initialize_encoder(encoder: MixtureEncoder, model: Model, crops: Tensor, labels: Tensor) -> None:
    """Copy the weights of `model`, measure the batch statistics on `crops`, and fit the embedding to `labels`."""
    layers = _read_layers(model)
    copied_units = _copy_layers(encoder, layers, model)
    encoder.eval()
    hooks = [
        unit.norm.register_forward_pre_hook(_recalibrate_norm if unit in copied_units else _measure_statistics)
        for unit in encoder.list_units()
    ]
    features = encoder.extract_features(crops)
    for hook in hooks:
        hook.remove()
    if len(layers) == _MOBILEFACENET_LAYER_COUNT:
        _fit_embedding_head(encoder, layers[-1], features[:, :BRANCH_WIDTH], labels)
    else:  # The labels of another pool have another center.
        encoder.embedding_head.bias.add_((labels - encoder.embedding_head(features)).mean(0))


def _read_layers(model: Model) -> list[_Layer]:
    """Return the convolutions and dense layers of `model` in the order in which they run."""
    graph = read_matcher_graph(model)
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    layers = []
    for node in graph.node:
        if node.op_type == "Cast" and node.input[0] in arrays:
            arrays[node.output[0]] = arrays[node.input[0]]
        elif node.op_type in ("Conv", "Gemm", "MatMul") and node.input[1] in arrays:
            weight = arrays[node.input[1]].T if node.op_type == "MatMul" else arrays[node.input[1]]
            bias = arrays[node.input[2]] if len(node.input) > 2 else np.zeros(len(weight))
            layers.append(_Layer(torch.tensor(weight).float(), torch.tensor(bias).float()))
    return layers


def _infer_adapter_scale(layers: list[_Layer]) -> float:
    """Only the first layer and the adapters are 3x3 convolutions over several channels."""
    widths = [weight.shape[1] for weight, _ in layers[1:] if weight.shape[2:] == (3, 3) and weight.shape[1] > 1]
    return widths[-1] / MAX_ADAPTER_WIDTH if widths else 0


@torch.no_grad()
def _copy_layers(encoder: MixtureEncoder, layers: list[_Layer], model: Model) -> list[ConvUnit]:
    """Copy `layers` into the parts of `encoder` that `model` has too, and return the units among those parts."""
    adapter_scale = _infer_adapter_scale(layers)
    if adapter_scale not in (0, encoder.adapter_scale):
        raise ModelError(
            f"{model.directory} has adapter_scale={adapter_scale:g}, not {encoder.adapter_scale:g}: use that value."
        )
    units = encoder.list_units(include_adapters=adapter_scale > 0)
    heads: list[nn.Module] = [encoder.analysis[0], encoder.morph_head, encoder.embedding_head, encoder.axis_projection]
    expected_shapes = [unit.convolution.weight.shape for unit in units]
    expected_shapes += [head.get_parameter("weight").shape for head in heads]
    shapes = [layer.weight.shape for layer in layers]
    if len(layers) == _MOBILEFACENET_LAYER_COUNT:
        units = units[:-_BRANCH_UNIT_COUNT]
        heads = []
        expected_shapes[len(units) :] = [torch.Size([CHANNEL_WIDTH, BRANCH_WIDTH])]
        shapes[-1] = shapes[-1][:2]
    if shapes != expected_shapes:
        raise ModelError(
            f"{model.get_manifest(MatcherManifest).name} is neither an exported encoder nor a MobileFaceNet: "
            "choose another model."
        )
    for unit, (weight, bias) in zip(units, layers, strict=False):
        # Filters of length 1 let one learning rate suit every layer.
        scale = weight.flatten(1).norm(dim=1).clamp_min(1e-6)
        unit.convolution.weight.copy_(weight / scale[:, None, None, None])
        unit.norm.weight.copy_(scale * (1 + unit.norm.eps) ** 0.5)
        unit.norm.bias.copy_(bias)
    for head, layer in zip(heads, layers[-_HEAD_COUNT:], strict=False):
        for name, parameter in head.named_parameters():
            parameter.copy_(getattr(layer, name))
    return units


def _measure_statistics(norm: nn.BatchNorm2d, inputs: tuple[Tensor]) -> None:
    variance, mean = torch.var_mean(inputs[0].float(), (0, 2, 3), correction=0)
    norm.get_buffer("running_mean").copy_(mean)
    norm.get_buffer("running_var").copy_(variance)


def _recalibrate_norm(norm: nn.BatchNorm2d, inputs: tuple[Tensor]) -> None:
    """Replace the default statistics of `norm` by those of `inputs`, without changing its output."""
    scale = norm.weight / (1 + norm.eps) ** 0.5
    _measure_statistics(norm, inputs)
    norm.weight.copy_(scale * (norm.get_buffer("running_var") + norm.eps).sqrt())
    norm.bias.add_(scale * norm.get_buffer("running_mean"))


def _fit_embedding_head(encoder: MixtureEncoder, last_layer: _Layer, features: Tensor, labels: Tensor) -> None:
    """Fit the first channel by scaling MobileFaceNet's `last_layer`, and the second by ridge regression."""
    variance, mean = torch.var_mean(features, 0)
    deviation = variance.clamp_min(_MIN_VARIANCE_RATIO * variance.mean()).sqrt()
    norm = encoder.list_units()[-_BRANCH_UNIT_COUNT - 1].norm
    norm.weight.div_(deviation)
    norm.bias.sub_(mean).div_(deviation)
    standardized = (features - mean) / deviation
    targets = labels - labels.mean(0)

    first_weight = last_layer.weight.flatten(1).to(features.device) * deviation
    outputs = standardized @ first_weight.T
    first_weight *= (outputs * targets[:, :CHANNEL_WIDTH]).sum() / outputs.square().sum()
    penalty = (_RIDGE_PENALTY * len(features) + BRANCH_WIDTH) * torch.eye(BRANCH_WIDTH, device=features.device)
    gram = standardized.T @ standardized + penalty
    second_weight = torch.linalg.solve(gram, standardized.T @ targets[:, CHANNEL_WIDTH:]).T

    encoder.embedding_head.weight.zero_()
    encoder.embedding_head.weight[:, :BRANCH_WIDTH] = torch.cat([first_weight, second_weight])
    encoder.embedding_head.bias.copy_(labels.mean(0))
