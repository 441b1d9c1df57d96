"""The result of demorphing one photo, and its files."""

import os
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np
from PIL import Image

from demorphctl.demorphing.contact_sheet import render_contact_sheet
from demorphctl.files import write_atomic
from demorphctl.inputs.generated_images import encode_generated_image


@dataclass(frozen=True)
class DemorphedImage:
    """Aligned RGB crops of 256 x 256 pixels."""

    photo: Image.Image
    reference: Image.Image | None
    faces: dict[str, Image.Image]
    """The generated `face_1` and `face_2` or, with a reference, `face_hidden`."""

    def render_contact_sheet(self) -> Image.Image:
        """Return the inputs and the generated faces side by side, with labels."""
        images = {"photo": self.photo}
        if self.reference is not None:
            images["reference"] = self.reference
        images |= {f"{name} (generated)": face for name, face in self.faces.items()}
        return Image.fromarray(render_contact_sheet(list(images), [[np.asarray(image) for image in images.values()]]))

    def save_images(self, output_directory: str | os.PathLike[str], name: str = "photo") -> list[Path]:
        """Write the faces and the contact sheet as JPEG files that are marked as generated, and return their paths.

        They are in a new subdirectory `name`. If that exists, `-2`, `-3` and so on is appended: no file is overwritten.
        """
        new_directory = _create_unique_directory(Path(output_directory, name))
        paths = []
        for stem, image in (self.faces | {"contact_sheet": self.render_contact_sheet()}).items():
            paths.append(new_directory / f"{stem}.jpg")
            write_atomic(paths[-1], encode_generated_image(np.asarray(image)))
        return paths


def _create_unique_directory(directory: Path) -> Path:
    directory.parent.mkdir(parents=True, exist_ok=True)
    candidate = directory
    for number in count(2):
        try:
            candidate.mkdir()
            break
        except FileExistsError:
            candidate = directory.with_name(f"{directory.name}-{number}")
    return candidate
