"""Conversion of the embedding models that are not published as ONNX: each is rebuilt in PyTorch, then exported."""

from pathlib import Path

import h5py
import torch
from torch import Tensor, nn
from torch.nn import functional

from demorph_export.parity import export_with_parity_check

KerasLayers = dict[str, list[Tensor]]
"""Weight tensors by layer name."""


def convert_embedding_model(name: str, weights: Path, size: int, path: Path) -> None:
    """Export the model `name` with the published `weights` to `path`, for square inputs of `size` pixels."""
    network = {"facenet": build_facenet, "vggface": build_vggface, "openface": OpenFace}[name](weights)
    generator = torch.Generator().manual_seed(0)
    export_with_parity_check(
        network, [{"face": torch.rand(1, 3, size, size, generator=generator)} for _ in range(2)], path
    )


def build_facenet(weights: Path) -> nn.Module:
    """Build FaceNet. `weights` is a pickle, so the caller must have verified its hash."""
    from facenet_pytorch import InceptionResnetV1

    network: nn.Module = InceptionResnetV1()
    state = torch.load(weights, map_location="cpu", weights_only=False)
    network.load_state_dict({key: value for key, value in state.items() if not key.startswith("logits.")})
    return network


def read_keras_layers(path: Path) -> KerasLayers:
    """Read the layers that have weights from the HDF5 file `path`, in the network's order."""
    with h5py.File(path) as file:
        root = file.get("model_weights", file)
        names = [name.decode() if isinstance(name, bytes) else name for name in root.attrs["layer_names"]]
        layers = {
            name: [torch.tensor(root[name][weight_name][()]) for weight_name in root[name].attrs["weight_names"]]
            for name in names
        }
    return {name: tensors for name, tensors in layers.items() if tensors}


def build_convolution(kernel: Tensor, bias: Tensor, stride: int = 1, padded: bool = True) -> nn.Conv2d:
    """Build a convolution from a Keras `kernel`, whose axes are height, width, input and output channels."""
    size, _, in_channels, out_channels = kernel.shape
    layer = nn.Conv2d(in_channels, out_channels, size, stride, size // 2 if padded else 0, device="meta")
    layer.load_state_dict({"weight": kernel.permute(3, 2, 0, 1).contiguous(), "bias": bias}, assign=True)
    return layer


def build_vggface(weights: Path) -> nn.Module:
    """Build VGG-16 up to fc7, without the classifier over the training set's subjects."""
    network = nn.Sequential()
    for layer_number, (kernel, bias) in enumerate(list(read_keras_layers(weights).values())[:15], 1):
        network.extend(nn.Sequential(build_convolution(kernel, bias, padded=layer_number <= 13), nn.ReLU()))
        if layer_number in (2, 4, 7, 10, 13):
            network.append(nn.MaxPool2d(2))
    return network.append(nn.Flatten())


def build_conv_block(layers: KerasLayers, prefix: str, suffix: str = "", stride: int = 1) -> list[nn.Module]:
    """Return convolution, batch normalization and ReLU, or an empty list if `layers` has no such convolution."""
    if f"{prefix}conv{suffix}" not in layers:
        return []
    kernel, bias = layers[f"{prefix}conv{suffix}"]
    norm = nn.BatchNorm2d(len(bias))
    statistics = zip(("weight", "bias", "running_mean", "running_var"), layers[f"{prefix}bn{suffix}"], strict=True)
    norm.load_state_dict(dict(statistics), strict=False)
    return [build_convolution(kernel, bias, stride), norm, nn.ReLU()]


class Inception(nn.Module):
    def __init__(self, layers: KerasLayers, name: str, pool: nn.Module, stride: int = 1) -> None:
        super().__init__()
        name = f"inception_{name}"
        branches = [
            *(
                [
                    *build_conv_block(layers, f"{name}_{kernel_name}_", "1"),
                    *build_conv_block(layers, f"{name}_{kernel_name}_", "2", stride),
                ]
                for kernel_name in ("3x3", "5x5")
            ),
            [pool, *build_conv_block(layers, f"{name}_pool_")],
            build_conv_block(layers, f"{name}_1x1_"),
        ]
        self.branches = nn.ModuleList(nn.Sequential(*branch) for branch in branches if branch)

    def forward(self, features: Tensor) -> Tensor:
        # Torch7 concatenated feature maps of unequal size by zero-padding the smaller ones on all sides.
        feature_maps = [branch(features) for branch in self.branches]
        paddings = [feature_maps[0].shape[-1] - feature_map.shape[-1] for feature_map in feature_maps]
        return torch.cat(
            [
                functional.pad(feature_map, [padding // 2, padding - padding // 2] * 2)
                for feature_map, padding in zip(feature_maps, paddings, strict=True)
            ],
            1,
        )


class OpenFace(nn.Sequential):
    """nn4.small2, with OpenFace's own local response normalization instead of the Keras port's wider one."""

    def __init__(self, weights: Path) -> None:
        layers = read_keras_layers(weights)
        downsample = nn.MaxPool2d(3, 2, 1)
        response_norm = nn.LocalResponseNorm(5, alpha=1e-4, beta=0.75)
        max_pool = nn.MaxPool2d(3, 2)
        l2_pool = nn.LPPool2d(2, 3, 3)
        dense, bias = layers["dense_layer"]
        super().__init__(
            *build_conv_block(layers, "", "1", stride=2),
            downsample,
            response_norm,
            *build_conv_block(layers, "", "2"),
            *build_conv_block(layers, "", "3"),
            response_norm,
            downsample,
            Inception(layers, "3a", max_pool),
            Inception(layers, "3b", l2_pool),
            Inception(layers, "3c", max_pool, stride=2),
            Inception(layers, "4a", l2_pool),
            Inception(layers, "4e", max_pool, stride=2),
            Inception(layers, "5a", l2_pool),
            Inception(layers, "5b", max_pool),
            nn.AvgPool2d(3),
            build_convolution(dense[None, None], bias),
            nn.Flatten(),
        )
