"""The settings of the presets `encoder` and `standard`, which train on morphs synthesized from a pool of faces."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, NonNegativeFloat, PositiveInt

from demorphctl.models.manifest import StrictSchema

Fraction = Annotated[float, Field(ge=0, lt=1)]


class PoolConfig(StrictSchema):
    """The field names are the keys of the TOML file and of a run's config.json. docs/training.md defines each."""

    model_config = ConfigDict(allow_inf_nan=False)

    preset: Literal["encoder", "standard"]
    seed: int = Field(0, ge=0, lt=2**31)
    licence: str = "unspecified"
    training_data: str = "unspecified"

    # Data and labels
    data: Path
    split_file: Path | None = None
    train_share: float = Field(0.9, gt=0, lt=1)
    max_subjects: int = Field(20_000, ge=8)
    teacher: Path
    second_teacher: Path | None = None
    label_view_pairs: PositiveInt = 1

    # Synthesis
    composites: int = Field(4096, ge=0)
    composites_per_group: PositiveInt = 2
    composite_fractions: tuple[Fraction, Fraction]
    group_size: PositiveInt = 1

    # Optimization
    steps: PositiveInt = 20_000
    batch_size: int = Field(32, ge=4)
    learning_rate: float = Field(gt=0)
    device: Literal["auto", "cpu", "cuda"] = "auto"
    compile: bool = False

    # Checkpoints and validation
    checkpoint_every: PositiveInt = 100
    validate_every: PositiveInt = 1000
    validation_morphs: int = Field(512, ge=8)


class EncoderConfig(PoolConfig):
    preset: Literal["encoder"] = "encoder"
    composite_fractions: tuple[Fraction, Fraction] = (0.25, 0.5)
    learning_rate: float = Field(5e-4, gt=0)
    weight_decay: NonNegativeFloat = 0.01

    initial_weights: Path | None = None
    adapter_scale: float = Field(1, ge=0, le=4, multiple_of=0.125)
    freeze_layers: bool = True
    synthesis_size: int = Field(176, ge=128, le=256, multiple_of=16)
    dev_trials: tuple[Path, ...] = ()

    residual_weight: NonNegativeFloat = 1.0
    axis_weight: NonNegativeFloat = 0.25
    detection_weight: NonNegativeFloat = 0.05
    alpha_weight: NonNegativeFloat = 0.3


class GeneratorLossWeights(StrictSchema):
    """The weight of each term of the `standard` generator's loss, by the term's name."""

    model_config = ConfigDict(allow_inf_nan=False)

    pixel: NonNegativeFloat = 10.0
    shape: NonNegativeFloat = 1.5
    first_teacher: NonNegativeFloat = 2.5
    second_teacher: NonNegativeFloat = 2.5
    encoder: NonNegativeFloat = 3.0
    estimate: NonNegativeFloat = 3.0
    adversarial: NonNegativeFloat = 0.7
    feature: NonNegativeFloat = 1.0


class StandardConfig(PoolConfig):
    preset: Literal["standard"] = "standard"
    composite_fractions: tuple[Fraction, Fraction] = (0.15, 0.55)
    composites_per_group: PositiveInt = 1
    batch_size: int = Field(8, ge=4)
    learning_rate: float = Field(6e-4, gt=0)
    discriminator_learning_rate: float = Field(2e-4, gt=0)
    validation_morphs: int = Field(256, ge=8)

    encoder: Path
    image_size: Literal[128, 256] = 256
    widths: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt, PositiveInt] = (24, 64, 112, 160, 192)
    discriminator_width: PositiveInt = 32
    differential_fraction: float = Field(0.75, ge=0.25, le=0.85)
    """Of the morphs in a batch. The limits leave each mode one morph of the smallest batch."""
    loss_weights: GeneratorLossWeights = GeneratorLossWeights()


POOL_CONFIG_TYPES: dict[str, type[EncoderConfig | StandardConfig]] = {
    "encoder": EncoderConfig,
    "standard": StandardConfig,
}
