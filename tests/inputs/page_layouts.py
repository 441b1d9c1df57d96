"""Layouts in which scanners and cameras deliver a portrait: rotated, cropped, enlarged, or on a page."""

import numpy as np
from PIL import Image, ImageDraw

from tests.inputs.image_encoders import Encoder, encode_image

Box = tuple[float, float, float, float]


def create_a4_page(portrait: Image.Image | None) -> Image.Image:
    """Return an application form at 300 dpi, with `portrait` 35 mm wide."""
    page = Image.new("RGB", (2480, 3508), "white")
    for line_index in range(30):
        ImageDraw.Draw(page).text(
            (200, 950 + 80 * line_index), f"{line_index + 1}. Application for a passport", "black", font_size=44
        )
    if portrait:
        page.paste(portrait.resize((413, 413 * portrait.height // portrait.width)), (1850, 250))
    return page


def create_data_page(portrait: Image.Image) -> Image.Image:
    """Return a passport data page with `portrait` and its ghost image."""
    page = Image.new("RGB", (1476, 1040), (226, 232, 220))
    photo = portrait.resize((413, 413 * portrait.height // portrait.width))
    page.paste(photo, (70, 230))
    page.paste(Image.blend(photo, Image.new("RGB", photo.size, (226, 232, 220)), 0.4).reduce(2), (1180, 420))
    ImageDraw.Draw(page).text((60, 850), "P<UTOSPECIMEN<<SAMPLE<<<<<<<<<<<<<<<<<<<<<<<", "black", font_size=50)
    return page


def stack_horizontally(*portraits: Image.Image) -> Image.Image:
    return Image.fromarray(np.hstack([portrait.resize(portraits[0].size) for portrait in portraits]))


def create_print_sheet(portrait: Image.Image, column_count: int) -> Image.Image:
    """Return two rows of `column_count` copies of `portrait`, each with a white margin."""
    padded = np.pad(np.asarray(portrait), ((15, 15), (15, 15), (0, 0)), constant_values=255)
    return Image.fromarray(np.tile(padded, (2, column_count, 1)))


def make_layout_encoders(face_box: Box) -> dict[str, Encoder]:
    def encode_at_30_megapixels(image: Image.Image) -> bytes:
        scale = (30e6 / image.width / image.height) ** 0.5
        return encode_image(image.resize((round(image.width * scale), round(image.height * scale))), "JPEG")

    return {
        **{
            f"rotated-{angle}": lambda image, angle=angle: encode_image(image.rotate(angle, expand=True))
            for angle in (90, 180, 270)
        },
        "tight-crop": lambda image: encode_image(image.crop(face_box)),
        "30-megapixels": encode_at_30_megapixels,
        "a4-page": lambda image: encode_image(create_a4_page(image), "JPEG"),
        "a4-page-sideways": lambda image: encode_image(create_a4_page(image).rotate(90, expand=True), "JPEG"),
        "data-page": lambda image: encode_image(create_data_page(image), "JPEG"),
        "data-page-upside-down": lambda image: encode_image(create_data_page(image).rotate(180), "JPEG"),
        "tiff-portrait-on-page-two": lambda image: encode_image(
            create_a4_page(None), "TIFF", save_all=True, append_images=[create_a4_page(image)], compression="tiff_lzw"
        ),
    }
