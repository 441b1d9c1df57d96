"""Morph two image files, for the `morph` command."""

from pathlib import Path

import numpy as np
from PIL import Image

from demorphctl.errors import InputError
from demorphctl.faces.detector import FaceDetector
from demorphctl.files import open_atomic
from demorphctl.inputs.decoding import read_image
from demorphctl.models.runtime import Runtime
from demorphctl.morphs.blend import MorphParameters, morph_faces
from demorphctl.morphs.capture import simulate_jpeg_compression, simulate_print_scan

POSTPROCESSORS = {"compress": simulate_jpeg_compression, "print-scan": simulate_print_scan}


def morph_files(
    first_path: Path,
    second_path: Path,
    output_path: Path,
    parameters: MorphParameters,
    finish: str = "none",
    seed: int = 0,
) -> None:
    """Write a morph of the faces in `first_path` and `second_path` to the new file `output_path`.

    `finish` is a key of `POSTPROCESSORS` or "none", and `seed` seeds that postprocessor.
    """
    image_format = Image.registered_extensions().get(output_path.suffix.lower())
    if image_format not in Image.SAVE:
        raise InputError(f"{output_path} does not end in an image suffix: use .jpg or .png.")
    if output_path.exists():
        raise InputError(f"{output_path} exists already: choose another --output.")
    detector = FaceDetector(Runtime())
    first_face = detector.detect_single_face(read_image(first_path)).face
    second_face = detector.detect_single_face(read_image(second_path)).face
    pixels = morph_faces(first_face, second_face, parameters).pixels
    if finish in POSTPROCESSORS:
        pixels = POSTPROCESSORS[finish](pixels, np.random.default_rng(seed))
    with open_atomic(output_path) as file:
        Image.fromarray(pixels).save(file, image_format, quality=95)
