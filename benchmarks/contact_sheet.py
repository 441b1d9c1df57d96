"""Create the README's image of the bundled demorphers' outputs, on sample morphs chosen with a fixed seed.

python -m benchmarks.contact_sheet
"""

import csv
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.commands import SAMPLE_DIRECTORY
from demorphctl.dcgan.loading import AnyDemorpher, load_demorpher
from demorphctl.faces.detector import get_cpu_detector
from demorphctl.faces.face import AlignedFace
from demorphctl.faces.regions import replace_background
from demorphctl.inputs.decoding import read_image
from demorphctl.models.manifest import MODES, get_bundled_demorpher_directory, load_model
from demorphctl.models.runtime import Runtime

COLUMN_TITLES = (
    "flagged photo",
    "face 1\n(generated)",
    "face 2\n(generated)",
    "applicant,\nlive photo",
    "hidden face\n(generated)",
    "hidden person,\nin the gallery",
)


def load_face(relative_path: str) -> AlignedFace:
    return get_cpu_detector().detect_single_face(read_image(SAMPLE_DIRECTORY / relative_path)).face


def render_row(morph: dict[str, str], reference_free: AnyDemorpher, differential: AnyDemorpher) -> list[np.ndarray]:
    """Return one image for each of `COLUMN_TITLES`. `morph` is a row of the sample's truth.csv."""
    photo = load_face(morph["file"])
    live_capture = load_face(f"live/{morph['applicant']}.jpg")
    hidden_face = get_cpu_detector().fit_landmarks(differential.reconstruct(photo, live_capture)[0])
    return [
        photo.pixels,
        *reference_free.reconstruct(photo),
        live_capture.pixels,
        replace_background(hidden_face),
        load_face(f"gallery/{morph['hidden']}.jpg").pixels,
    ]


def main() -> None:
    with (SAMPLE_DIRECTORY / "truth.csv").open(newline="") as file:
        morphs = [row for row in csv.DictReader(file) if len(row["enrolled"].split()) == 2]
    demorphers = [load_demorpher(load_model(get_bundled_demorpher_directory(mode)), Runtime()) for mode in MODES]
    figure = Figure(figsize=(9, 5), layout="constrained")
    grid = figure.subplots(3, len(COLUMN_TITLES))
    for grid_row, index in zip(grid, np.random.default_rng(0).permutation(len(morphs)), strict=False):
        for axes, image in zip(grid_row, render_row(morphs[index], *demorphers), strict=True):
            axes.imshow(image)
            axes.set_axis_off()
    for axes, title in zip(grid[0], COLUMN_TITLES, strict=True):
        axes.set_title(title, fontsize=10)
    figure.savefig(Path(__file__).parents[1] / "docs" / "images" / "reconstructions.jpg", dpi=120)


if __name__ == "__main__":
    main()
