"""Export of a training run's best weights to a model directory that workers can load."""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from demorph_export.parity import BATCH_AXIS, ParityError, export_with_parity_check
from demorph_export.precision import convert_to_fp16, quantize_to_int8
from demorphctl.dcgan.demorpher import ENCODER_FILENAME, GENERATOR_FILENAME, Demorpher, build_network_inputs
from demorphctl.errors import InputError, ModelError
from demorphctl.faces.detector import get_cpu_detector
from demorphctl.faces.face import CROP_SIZE
from demorphctl.inputs.decoding import read_image
from demorphctl.inputs.tabular.photo_tables import read_batch_manifest
from demorphctl.models.manifest import (
    DemorpherManifest,
    ImageInput,
    MatcherManifest,
    Model,
    Precision,
    load_model,
    write_manifest,
)
from demorphctl.models.runtime import Runtime
from demorphctl.training.compact_networks import CompactGenerator
from demorphctl.training.config import TrainingConfig
from demorphctl.training.encoder.export import export_encoder_model
from demorphctl.training.encoder.network import MixtureEncoder
from demorphctl.training.networks import DcGan
from demorphctl.training.pool_config import EncoderConfig, StandardConfig
from demorphctl.training.run_directory import TrainingRun
from demorphctl.training.standard.export import export_standard_model
from demorphctl.training.standard.generator import StandardGenerator

PRECISION_TOLERANCE = 1 / 255
"""The largest RMS error on any example after a change of precision. JPEG encoding changes an output by more."""
_SAMPLE_MANIFEST_PATH = Path(__file__).parents[1] / "sample" / "manifest.csv"
# Disjoint rows of that manifest, so that int8 quantization is not checked on the cases that set its ranges.
_PARITY_CASES = slice(0, 2)
_QUANTIZATION_CASES = slice(2, 8)


def export_run(run_directory: Path, output_directory: Path, precision: Precision = "fp32") -> tuple[Model, float]:
    """Export the best weights in `run_directory`, and return the model and its error relative to PyTorch.

    `output_directory` is created atomically, and only if the parity check passes.
    """
    run = TrainingRun(run_directory)
    run.require_best_weights()
    if output_directory.exists() and any(output_directory.iterdir()):
        raise InputError(f"{output_directory} is not empty: choose another --output.")
    config = run.read_any_config()
    if precision != "fp32" and not isinstance(config, TrainingConfig):
        raise InputError(f"preset={config.preset!r} sets its own precision, not {precision}: omit --precision.")
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output_directory.parent) as temporary_directory:
        staging_directory = Path(temporary_directory) / output_directory.resolve().name
        try:
            if isinstance(config, EncoderConfig):
                max_error = _export_encoder_run(run, config, staging_directory)
            elif isinstance(config, StandardConfig):
                max_error = _export_standard_run(run, config, staging_directory)
            else:
                max_error = _export_dcgan_run(run, config, staging_directory, precision)
        except ParityError as error:
            raise ModelError(f"Nothing was exported: {error}.") from error
        staging_directory.replace(output_directory)
    return load_model(output_directory), max_error


def _export_encoder_run(run: TrainingRun, config: EncoderConfig, model_directory: Path) -> float:
    encoder = MixtureEncoder(config.adapter_scale).eval()
    run.load_best_weights(encoder)
    _, max_error = export_encoder_model(
        encoder, model_directory, licence=config.licence, training_data=config.training_data
    )
    return max_error


def _export_standard_run(run: TrainingRun, config: StandardConfig, model_directory: Path) -> float:
    generator = StandardGenerator(None, config.widths, config.image_size).eval()
    step_count = run.load_best_weights(generator)
    _, max_error = export_standard_model(
        generator,
        load_model(run.encoder_directory),
        run.load_mean_landmarks(),
        model_directory,
        step_count=step_count,
        licence=config.licence,
        training_data=config.training_data,
    )
    return max_error


def _export_dcgan_run(run: TrainingRun, config: TrainingConfig, model_directory: Path, precision: Precision) -> float:
    network = DcGan(config, run.directory, pretrained=False).eval()
    step_count = run.load_best_weights(network)
    if isinstance(network.generator, CompactGenerator):
        network.generator.scale_residual(config.residual_gain)
    model, max_error = write_model(network, config, step_count, model_directory)
    if precision != "fp32":
        _, max_error = convert_precision(model, network, config, precision)
    return max_error


def write_model(
    network: DcGan, config: TrainingConfig, step_count: int, model_directory: Path, source: str | None = None
) -> tuple[Model, float]:
    """Create `model_directory` with `network` in fp32 ONNX, and return the model and its error relative to PyTorch.

    `step_count` and `source` are recorded in the manifest. Raise `ParityError` if the ONNX outputs differ too much.
    """
    model_directory.mkdir()
    examples = [dict(zip(("images", "embedding"), inputs, strict=False)) for inputs in build_example_inputs(config)]
    face_encoder_manifest = _copy_face_encoder(config, model_directory)
    errors = []
    dynamic_shapes = None
    if network.conditioning is not None:
        errors.append(export_with_parity_check(network.conditioning, examples, model_directory / ENCODER_FILENAME))
        with torch.no_grad():
            examples = [example | {"embedding": network.conditioning(example["images"])} for example in examples]
    elif config.preset == "compact":
        # This generator is small enough to run faster on a GPU in batches, so it gets a dynamic batch axis.
        batch = {name: torch.cat([example[name] for example in examples]) for name in examples[0]}
        examples.insert(0, batch)
        dynamic_shapes = [{0: torch.export.Dim(BATCH_AXIS)}] * len(batch)
    generator_path = model_directory / GENERATOR_FILENAME
    folded_generator = network.generator.fold_for_export()
    errors.append(
        export_with_parity_check(network.generator, examples, generator_path, dynamic_shapes, folded_generator)
    )
    manifest = DemorpherManifest(
        name=model_directory.name,
        licence=config.licence,
        source=source or f"demorphctl train, preset {config.preset}",
        training_data=config.training_data,
        mode=config.mode,
        input=ImageInput(size=CROP_SIZE),
        framing="detector_box" if config.preset == "paper" else "chip",
        warped_reference=config.uses_warped_reference,
        face_encoder=face_encoder_manifest,
        steps=step_count,
    )
    return write_manifest(model_directory, manifest), max(errors)


def convert_precision(
    model: Model, network: DcGan, config: TrainingConfig, precision: Precision
) -> tuple[Model, float]:
    """Convert `model` to `precision` in place, and return it with its largest RMS error relative to `network`.

    The error is measured on the runtime that a worker would use. Above `PRECISION_TOLERANCE`, raise `ParityError`.
    """
    generator_path = model.get_file_path(GENERATOR_FILENAME)
    if precision == "fp16":
        convert_to_fp16(generator_path)
    elif precision == "int8":
        quantize_to_int8(generator_path, generator_path, _iter_quantization_inputs(network, config), ["Conv"])
    model = write_manifest(model.directory, model.manifest.model_copy(update={"precision": precision}))
    demorpher = Demorpher(model, Runtime.open("auto" if precision == "fp16" else "cpu", torch.get_num_threads()))
    with torch.no_grad():
        differences = [
            demorpher.generate(*(tensor.numpy() for tensor in inputs)) - network(*inputs).numpy()
            for inputs in build_example_inputs(config)
        ]
    max_error = float(np.max([np.sqrt(np.mean(difference**2)) for difference in differences]))
    if not max_error <= PRECISION_TOLERANCE:  # Negated so that NaN fails.
        raise ParityError(f"in {precision} it differs from PyTorch by {255 * max_error:.1f} grey levels, so use fp32")
    return model, max_error


def build_example_inputs(config: TrainingConfig, cases: slice = _PARITY_CASES) -> list[list[torch.Tensor]]:
    """Return the network's inputs for the rows `cases` of the bundled sample, each with a batch size of 1.

    Real faces are used because random noise leaves most units of a trained network inactive.
    """
    detector = get_cpu_detector()
    framing = config.build_framing(detector.mtcnn)
    face_encoder = config.load_face_encoder(Runtime())
    examples = []
    for entry in read_batch_manifest(_SAMPLE_MANIFEST_PATH)[cases]:
        photo = detector.detect_single_face(read_image(entry.path)).face
        reference = None
        if config.is_differential:
            assert entry.live_capture is not None
            reference = detector.detect_single_face(read_image(entry.live_capture)).face
        arrays = build_network_inputs(framing, face_encoder, photo, reference)
        examples.append([torch.tensor(array[None]) for array in arrays])
    return examples


def _copy_face_encoder(config: TrainingConfig, model_directory: Path) -> MatcherManifest | None:
    """Copy the face encoder into `model_directory` and return its manifest, or return None if `config` has none.

    The copy keeps the model valid after a release changes the bundled encoder.
    """
    encoder = config.load_face_encoder(Runtime())
    if encoder is None:
        return None
    ((filename, sha256),) = encoder.manifest.network_hashes.items()
    shutil.copyfile(encoder.model.get_file_path(filename), model_directory / ENCODER_FILENAME)
    return encoder.manifest.model_copy(update={"files": {ENCODER_FILENAME: sha256}, "int8": None})


@torch.no_grad()
def _iter_quantization_inputs(network: DcGan, config: TrainingConfig) -> Iterator[list[np.ndarray]]:
    """Yield the generator's inputs for the cases from which int8 quantization takes its ranges."""
    for inputs in build_example_inputs(config, _QUANTIZATION_CASES):
        if network.conditioning is not None:
            inputs = [inputs[0], network.conditioning(inputs[0])]
        yield [tensor.numpy() for tensor in inputs]
