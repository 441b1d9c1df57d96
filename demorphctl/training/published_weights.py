"""Conversion of the authors' trained reference-free dc-GAN from their PyTorch file to a model directory."""

import pickle
import re
from pathlib import Path

import torch

from demorph_export.parity import ParityError
from demorphctl.catalog.download import require_online
from demorphctl.catalog.published_models import AMSL_FILENAME, AMSL_MODEL_NAME, AMSL_REPOSITORY, CLIP_REPOSITORY
from demorphctl.errors import ModelError, UnavailableError
from demorphctl.models.manifest import Model
from demorphctl.training.config import TrainingConfig
from demorphctl.training.model_export import write_model
from demorphctl.training.networks import DcGan

_STATE_DICT_PREFIX = re.compile(r"^(module\.)?generator\.")
"""The authors' UNet is the attribute `generator` of a module that was saved inside `DataParallel`."""
_UNKNOWN_STEP_COUNT = 0
"""The authors do not publish the number of training steps."""
_MAX_BLOCK_COUNT = 6


def convert_published_weights(source: Path | None, staging_directory: Path) -> Model:
    """Convert the authors' weights to a model in `staging_directory`.

    `source` is the weights file or a directory that contains it. If it is None, the file is downloaded. CLIP is
    loaded from a directory of its name next to the file, or else from the Hugging Face hub.
    """
    if source is None:
        weights_path = _download_weights(staging_directory)
    elif source.is_dir():
        weights_path = source / AMSL_FILENAME
    else:
        weights_path = source
    weights = _read_weights(weights_path)
    encoder = _resolve_clip_source(weights_path)
    try:
        config = TrainingConfig(
            data=staging_directory,
            encoder=encoder,
            widths=_infer_block_widths(weights),
            conditioning="middle",
            embedding_scale=10,
            dropout=0,
            licence="CC-BY-4.0",
            training_data="AMSL morphs of the Face Research Lab London Set",
        )
        network = DcGan(config, staging_directory, pretrained=True).eval()
        network.generator.get_submodule("unet").load_state_dict(weights)
    except (ValueError, RuntimeError) as error:
        raise ModelError(
            f"{weights_path} does not hold the generator of the reference-free dc-GAN: fetch it again."
        ) from error
    origin = f"{AMSL_REPOSITORY}, {AMSL_FILENAME}"
    try:
        model, _ = write_model(network, config, _UNKNOWN_STEP_COUNT, staging_directory / AMSL_MODEL_NAME, origin)
    except ParityError as error:
        raise ModelError(f"Nothing was installed: {error}.") from error
    return model


def _read_weights(path: Path) -> dict[str, torch.Tensor]:
    """Return the UNet's state dict. `weights_only` prevents the pickled file from executing code."""
    try:
        state_dict = torch.load(path, map_location="cpu", weights_only=True)
        return {_STATE_DICT_PREFIX.sub("", name): tensor for name, tensor in state_dict.items()}
    except (pickle.UnpicklingError, RuntimeError, EOFError, AttributeError, TypeError) as error:
        raise ModelError(f"{path} is not a plain PyTorch state dict: fetch it again.") from error


def _infer_block_widths(weights: dict[str, torch.Tensor]) -> tuple[int, ...]:
    bias_keys = (f"down_blocks.{index}.resnets.0.conv1.bias" for index in range(_MAX_BLOCK_COUNT))
    return tuple(len(weights[key]) for key in bias_keys if key in weights)


def _resolve_clip_source(weights_path: Path) -> str:
    clip_directory = weights_path.with_name(CLIP_REPOSITORY.rpartition("/")[2])
    if clip_directory.is_dir():
        return str(clip_directory)
    require_online(f"put the files of {CLIP_REPOSITORY} in the directory {clip_directory}")
    return CLIP_REPOSITORY


def _download_weights(staging_directory: Path) -> Path:
    from huggingface_hub import hf_hub_download

    advice = f"fetch {AMSL_FILENAME} from {AMSL_REPOSITORY} on the Hugging Face hub, and give its directory as --path"
    require_online(advice)
    try:
        return Path(hf_hub_download(AMSL_REPOSITORY, AMSL_FILENAME, local_dir=staging_directory / "download"))
    except OSError as error:
        raise UnavailableError(f"The download failed: {advice}.") from error
