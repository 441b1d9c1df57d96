"""The settings of a training run. The defaults are the paper's; a preset or a TOML file overrides them."""

import tomllib
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, ValidationError

from demorphctl.dcgan.framing import Framing
from demorphctl.errors import InputError
from demorphctl.faces.embedding import EmbeddingModel, load_embedding_model
from demorphctl.faces.face import CROP_SIZE
from demorphctl.faces.mtcnn import Mtcnn
from demorphctl.models.manifest import (
    BUNDLED_MODELS_DIRECTORY,
    Mode,
    StrictSchema,
    format_validation_error,
    load_model,
)
from demorphctl.models.runtime import Runtime
from demorphctl.training.pool_config import POOL_CONFIG_TYPES, EncoderConfig, StandardConfig

# Special values of the setting `encoder`. Any other value names a transformers vision model.
NO_ENCODER = "none"
LEARNED_ENCODER = "learned"
FACE_ENCODER = "mixture"

# The paper normalizes pixels in 0..1 by these statistics.
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

COMPACT_PRESET: dict[str, Any] = {
    "discriminator": "normalised",
    "pixel_scale": "unit",
    "recapture": True,
    "encoder": LEARNED_ENCODER,
    "widths": (32, 48, 96, 128),
    "dropout": 0,
    "discriminator_width": 16,
    "discriminator_size": 128,
    "adversarial_weight": 0.02,
    "pixel_weight": 10,
    "epochs": 80,
    "batch_size": 8,
    "learning_rate": 1e-3,
    "discriminator_learning_rate": 2e-4,
    "betas": (0.9, 0.99),
    "schedule": "cosine",
    "max_gradient_norm": 1,
}
_PATH_SETTINGS = (
    "data",
    "sources",
    "validation",
    "split_file",
    "identity_matcher",
    "teacher",
    "second_teacher",
    "initial_weights",
    "dev_trials",
)


class TrainingConfig(StrictSchema):
    """The field names are the keys of the TOML file and of a run's config.json. docs/training.md defines each."""

    preset: Literal["paper", "compact"] = "paper"
    mode: Mode = "reference-free"
    seed: int = Field(0, ge=0)
    licence: str = "unspecified"
    training_data: str = "unspecified"

    # Data
    data: Path
    sources: Path | None = None
    validation: Path | None = None
    split_file: Path | None = None
    train_share: float = Field(0.6, gt=0, lt=1)
    composites: int = Field(0, ge=0)
    paired_weight: float = Field(4, gt=0)
    morphs_per_epoch: int = Field(1000, gt=0)
    recapture: bool = False
    aged_references: float = Field(0, ge=0, le=1)
    image_size: Literal[128, 256] = 256

    # Networks
    encoder: str = "openai/clip-vit-base-patch32"
    encoder_size: int = 224
    widths: tuple[int, ...] = Field((128, 128, 256, 256, 512, 512), min_length=2, max_length=6)
    conditioning: Literal["down_and_up", "middle"] = "down_and_up"
    embedding_scale: float = 1
    dropout: float = Field(0.1, ge=0, lt=1)
    residual_gain: float = Field(1, ge=0)
    discriminator: Literal["published", "normalised"] = "published"
    discriminator_width: int = Field(64, gt=0)
    discriminator_size: Literal[64, 128, 256] = 256

    # Losses
    adversarial_loss: Literal["log", "l1"] = "log"
    adversarial_weight: float = Field(1, ge=0)
    pixel_weight: float = Field(1, ge=0)
    pixel_scale: Literal["imagenet", "unit"] = "imagenet"
    cross_road: Literal["per_morph", "per_batch"] = "per_morph"
    identity_matcher: Path | None = None
    identity_weight: float = Field(0, ge=0)
    separation_weight: float = Field(0, ge=0)

    # Optimization
    epochs: int = Field(300, gt=0)
    steps: int | None = Field(None, gt=0)
    batch_size: int = Field(24, gt=0)
    learning_rate: float = Field(1e-4, gt=0)
    discriminator_learning_rate: float = Field(1e-4, gt=0)
    betas: tuple[float, float] = (0.5, 0.999)
    schedule: Literal["constant", "cosine"] = "constant"
    max_gradient_norm: float | None = None
    precision: Literal["no", "bf16", "fp16"] = "no"

    # Checkpoints and data loading
    checkpoint_every: int = Field(500, gt=0)
    validation_morphs: int = Field(64, gt=0)
    loader_processes: int = Field(0, ge=0)

    @property
    def is_differential(self) -> bool:
        return self.mode == "differential"

    @property
    def uses_warped_reference(self) -> bool:
        return self.is_differential and self.preset == "compact"

    def build_framing(self, detector: Mtcnn) -> Framing:
        """Return the framing of the network's images: the box of `detector` for the paper preset, else the crop."""
        return Framing(detector if self.preset == "paper" else None, self.uses_warped_reference)

    def load_face_encoder(self, runtime: Runtime) -> EmbeddingModel | None:
        """Load the bundled face encoder, or return None if `encoder` is not `FACE_ENCODER`."""
        if self.encoder != FACE_ENCODER:
            return None
        return load_embedding_model(load_model(BUNDLED_MODELS_DIRECTORY / FACE_ENCODER), runtime)


type AnyConfig = TrainingConfig | EncoderConfig | StandardConfig


def read_training_config(path: Path | None, **overrides: Any) -> AnyConfig:
    """Build a config from, in rising precedence: the preset, the TOML file `path`, and `overrides` other than None.

    A path in the file is relative to the file.
    """
    file_settings = _read_toml_settings(path) if path is not None else {}
    overrides = {key: value for key, value in overrides.items() if value is not None}
    preset = str((file_settings | overrides).get("preset"))
    path_keys = (*_PATH_SETTINGS, "encoder") if preset == "standard" else _PATH_SETTINGS
    settings = COMPACT_PRESET.copy() if preset == "compact" else {}
    for source, base_directory in ((file_settings, path.parent if path else Path()), (overrides, Path())):
        settings |= source | {key: _resolve_paths(source[key], base_directory) for key in path_keys if key in source}
    try:
        config = POOL_CONFIG_TYPES.get(preset, TrainingConfig)(**settings)
    except ValidationError as error:
        raise InputError(
            f"A training setting is invalid ({format_validation_error(error)}): see docs/training.md."
        ) from error
    if isinstance(config, TrainingConfig):
        _validate_combination(config)
    return config


def _read_toml_settings(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path} is not TOML ({error}): correct it.") from error


def _resolve_paths(value: object, base_directory: Path) -> object:
    if isinstance(value, list):
        return [_resolve_paths(item, base_directory) for item in value]
    return (base_directory / str(value)).resolve()


def _validate_combination(config: TrainingConfig) -> None:
    """Raise `InputError` if `config` combines settings that are each valid but do not work together."""
    if (config.identity_weight or config.separation_weight) and config.identity_matcher is None:
        raise InputError(
            f"identity_weight={config.identity_weight:g} and separation_weight={config.separation_weight:g} "
            "need a matcher: set identity_matcher to its directory."
        )
    if config.preset == "paper":
        if config.identity_matcher:
            raise InputError("identity_matcher needs aligned crops, which preset='paper' does not use: use 'compact'.")
        if config.encoder == FACE_ENCODER:
            raise InputError(f"encoder={FACE_ENCODER!r} needs preset='compact', not 'paper'.")
        if config.image_size != CROP_SIZE:
            raise InputError(f"image_size={config.image_size} needs preset='compact', not 'paper'.")
    if config.aged_references and not (config.recapture and config.is_differential):
        raise InputError(f"aged_references={config.aged_references:g} needs mode='differential' and recapture=true.")
    if config.encoder == LEARNED_ENCODER and config.image_size != CROP_SIZE:
        raise InputError(
            f"encoder={LEARNED_ENCODER!r} must be trained at the size used in inference: "
            f"set image_size to {CROP_SIZE}, not {config.image_size}."
        )
