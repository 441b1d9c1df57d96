"""The networks of the paper preset: a frozen vision encoder from transformers, and diffusers' conditioned UNet."""

import copy
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from diffusers import UNet2DConditionModel
from huggingface_hub import try_to_load_from_cache
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoConfig, AutoImageProcessor, AutoModel, CLIPVisionModelWithProjection

from demorphctl.catalog.download import require_online
from demorphctl.errors import UnavailableError
from demorphctl.faces.face import CROP_SIZE
from demorphctl.training.config import IMAGENET_MEAN, IMAGENET_STD, TrainingConfig
from demorphctl.training.pixel_normalizer import PixelNormalizer

CONTEXT_TOKEN_COUNT = 77
"""The authors repeat the embedding to this length for the UNet's cross-attention."""


class FrozenEncoder(nn.Module):
    """The vision model that `config.encoder` names, always in evaluation mode.

    Unless `pretrained`, only its architecture is built, from the files that `save_config` wrote to
    `config_directory`. A checkpoint therefore loads without network access or the Hugging Face cache.
    """

    resizing: Tensor

    def __init__(self, config: TrainingConfig, config_directory: Path, pretrained: bool) -> None:
        super().__init__()
        source = _resolve_encoder_source(config.encoder) if pretrained else config_directory
        try:
            model_config = AutoConfig.from_pretrained(source)
            self._processor = AutoImageProcessor.from_pretrained(source)
            if model_config.model_type == "clip":
                model_config.vision_config.projection_dim = model_config.projection_dim
                model_config = model_config.vision_config
            self._is_clip = model_config.model_type == "clip_vision_model"
            if pretrained:
                model_class = CLIPVisionModelWithProjection if self._is_clip else AutoModel
                self.model = model_class.from_pretrained(source, config=model_config, dtype=torch.float32)
            elif self._is_clip:
                self.model = CLIPVisionModelWithProjection(model_config)
            else:
                self.model = AutoModel.from_config(model_config)
        except OSError as error:
            raise UnavailableError(
                f"The encoder {source} cannot be loaded: set `encoder` to a local directory."
            ) from error
        self.model.requires_grad_(False).eval()
        self.normalise = PixelNormalizer(self._processor.image_mean, self._processor.image_std)
        # The encoder's own processor uses PIL's antialiased bicubic resizing. As a matrix, it can be exported to ONNX.
        resize_matrix = F.interpolate(
            torch.eye(CROP_SIZE)[None, None], (config.encoder_size, CROP_SIZE), mode="bicubic", antialias=True
        )
        self.register_buffer("resizing", resize_matrix[0, 0], persistent=False)
        self.embedding_dim = self(torch.zeros(1, 3, CROP_SIZE, CROP_SIZE)).shape[1]

    def save_config(self, config_directory: Path) -> None:
        """Write the model's and the image processor's configuration, without weights."""
        self.model.config.save_pretrained(config_directory)
        self._processor.save_pretrained(config_directory)

    def train(self, mode: bool = True) -> FrozenEncoder:
        """Ignore `mode`, and stay in evaluation mode."""
        return super().train(False)

    def forward(self, image: Tensor) -> Tensor:
        resized = (self.resizing @ image @ self.resizing.T).clamp(0, 1)
        output = self.model(pixel_values=self.normalise(resized))
        embedding: Tensor = output.image_embeds if self._is_clip else output.pooler_output
        return embedding.flatten(1)


class PaperGenerator(nn.Module):
    """The paper's UNet. With `embedding_dim` 0 it is unconditioned, as in the paper's ablation."""

    def __init__(self, config: TrainingConfig, embedding_dim: int) -> None:
        super().__init__()
        input_image_count = 2 if config.is_differential else 1
        output_image_count = 1 if config.is_differential else 2
        attention = "CrossAttn" if embedding_dim and config.conditioning == "down_and_up" else "Attn"
        down_block_types = ["DownBlock2D"] * len(config.widths)
        down_block_types[-2] = f"{attention}DownBlock2D"
        up_block_types = ["UpBlock2D"] * len(config.widths)
        up_block_types[1] = f"{attention}UpBlock2D"
        self.unet = UNet2DConditionModel(
            sample_size=CROP_SIZE,
            in_channels=3 * input_image_count,
            out_channels=3 * output_image_count,
            block_out_channels=config.widths,
            layers_per_block=2,
            down_block_types=down_block_types,
            mid_block_type="UNetMidBlock2DCrossAttn" if embedding_dim else "UNetMidBlock2D",
            up_block_types=up_block_types,
            encoder_hid_dim=embedding_dim or None,
            dropout=config.dropout,
        )
        # The normalizers of the input and of the output.
        self.taken = PixelNormalizer(IMAGENET_MEAN, IMAGENET_STD, input_image_count)
        self.given = PixelNormalizer(IMAGENET_MEAN, IMAGENET_STD, output_image_count)
        self.embedding_scale = config.embedding_scale
        self._token_count = CONTEXT_TOKEN_COUNT

    def fold_for_export(self) -> PaperGenerator:
        """Return a copy that computes the same function with fewer operations."""
        folded = copy.deepcopy(self)
        folded._token_count = 1
        for block in folded.modules():
            if getattr(block, "attn2", None) is not None:
                block.norm2 = nn.Identity()
                block.attn2 = _SingleTokenAttention(block.attn2)
        for block in folded.unet.up_blocks[:-1]:
            block.upsamplers[0] = _SubpixelUpsampler(block.upsamplers[0].conv)
        return folded

    def forward(self, images: Tensor, embedding: Tensor | None = None) -> Tensor:
        tokens = None
        if embedding is not None:
            tokens = (self.embedding_scale * embedding)[:, None].repeat(1, self._token_count, 1)
        timestep = 0  # The UNet is built for diffusion, but runs only once here.
        normalized_faces: Tensor = self.unet(self.taken(images), timestep, tokens, return_dict=False)[0]
        return self.given.invert(normalized_faces.float())


class _SubpixelUpsampler(nn.Module):
    """Equals 2x nearest-neighbour upsampling followed by the 3x3 `convolution`.

    Each output pixel depends on only 2x2 input pixels, so four 2x2 kernels and a pixel shuffle give the same result.
    """

    def __init__(self, convolution: Any) -> None:
        super().__init__()
        # [output phase, 2-tap index, 3-tap index]: which taps of the 3-tap kernel fall on the same input pixel.
        tap_sums = torch.tensor([[[1.0, 0, 0], [0, 1, 1]], [[1, 1, 0], [0, 0, 1]]])
        kernels = torch.einsum("ayk,bxl,oikl->aboiyx", tap_sums, tap_sums, convolution.weight.detach())
        self.kernels = nn.Parameter(kernels)
        self.bias = convolution.bias

    def forward(self, features: Tensor, *unused: Any) -> Tensor:
        padded = {(y, x): F.pad(features, (1 - x, x, 1 - y, y)) for y in (0, 1) for x in (0, 1)}
        phases = [F.conv2d(image, self.kernels[phase], self.bias) for phase, image in padded.items()]
        return F.pixel_shuffle(torch.stack(phases, dim=2).flatten(1, 2), 2)


class _SingleTokenAttention(nn.Module):
    """Equals the cross-`attention` over identical tokens, whose result is their value projection for any query."""

    def __init__(self, attention: Any) -> None:
        super().__init__()
        self.value = nn.Sequential(attention.to_v, attention.to_out[0])

    def forward(self, features: Tensor, encoder_hidden_states: Tensor, **unused: Any) -> Tensor:
        value: Tensor = self.value(encoder_hidden_states)
        return value


def _resolve_encoder_source(encoder: str) -> str | Path:
    """Return `encoder`, or its directory in the Hugging Face cache if downloads are off.

    Passing `local_files_only` with a name does not keep the libraries from connecting to the hub.
    """
    if Path(encoder).is_dir():
        return encoder
    try:
        require_online(f"put the files of {encoder} in a directory, and set `encoder` to it")
    except UnavailableError:
        with suppress(ValueError):  # `encoder` is not a valid name.
            config_path = try_to_load_from_cache(encoder, "config.json")
            if isinstance(config_path, str):
                return Path(config_path).parent
        raise
    return encoder
