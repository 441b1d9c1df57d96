"""Rendering of the pages of a PDF form or scan that show a picture."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ImageFilter

from demorphctl.errors import Reason, UnusablePhotoError
from demorphctl.inputs.isolation import run_isolated, set_memory_limit
from demorphctl.inputs.raster.pixel_budget import PixelBudget

_PDF_SIGNATURE = b"%PDF-"
_MAX_SIGNATURE_OFFSET = 1024  # PDFium and Acrobat skip this many leading bytes.
_MAX_PDF_PAGES = 200  # Including pages without pictures.
_MAX_RENDERED_SIZE = 6000
_DEFAULT_SCALE = 300 / 72  # Pixels per point for a picture whose resolution is not available.
_MIN_FACE_IMAGE_SIZE = 64  # Pixels. A smaller image cannot contain a usable face.
_DECODER_BYTES_PER_PIXEL = 16

_PREVIEW_SIZE = 842  # 72 dpi for A4.
_FLAT_TONE_COUNT = 8  # The most frequent grey levels of a preview are taken to be paper, text and rules.
_PICTURE_RADIUS = 16
_MIN_PICTURE_COVERAGE = 0.6


def is_pdf(data: bytes) -> bool:
    """Return whether `data` has a PDF header, possibly after a byte-order mark or other leading bytes."""
    return _PDF_SIGNATURE in data[: _MAX_SIGNATURE_OFFSET + len(_PDF_SIGNATURE)]


def render_pdf_pages(data: bytes, budget: PixelBudget) -> list[NDArray[np.uint8]]:
    """Render each page of the PDF `data` that shows a picture, and add it to `budget`."""
    limit_error = UnusablePhotoError(
        Reason.FILE_TOO_LARGE, "The PDF is over the memory or time limit for rendering; save the portrait alone."
    )
    pages = run_isolated(_iter_rendered_pages, data, budget, limit_error=limit_error)
    if not pages:
        raise UnusablePhotoError(Reason.NOT_AN_IMAGE, "The PDF contains no image.")
    for page in pages:  # The subprocess has consumed only its copy of `budget`.
        budget.consume(page.shape[1], page.shape[0])
    return pages


def _iter_rendered_pages(data: bytes, budget: PixelBudget) -> Iterator[NDArray[np.uint8]]:
    import pypdfium2 as pdfium

    try:
        with pdfium.PdfDocument(data) as document:
            document.init_forms()
            if len(document) > _MAX_PDF_PAGES:
                raise UnusablePhotoError(
                    Reason.TOO_MANY_PIXELS,
                    f"The PDF has {len(document):,} pages, which is over the limit of {_MAX_PDF_PAGES}; "
                    "save the page with the photo alone.",
                )
            for page_index in range(len(document)):
                set_memory_limit(2 * len(data))
                page = document[page_index]
                images = list(page.get_objects([pdfium.raw.FPDF_PAGEOBJ_IMAGE]))
                # PDFium decodes an image at full size, however small it is drawn.
                pixel_counts = [_validate_image_size(image, budget) for image in images]
                set_memory_limit(2 * len(data) + _DECODER_BYTES_PER_PIXEL * max(pixel_counts, default=0))
                if scale := _choose_render_scale(page, images):
                    yield _render_page(page, scale, budget)
                page.close()
    except pdfium.PdfiumError as error:
        if b"%%EOF" not in data[-1024:]:
            raise UnusablePhotoError(Reason.TRUNCATED_IMAGE, "The PDF ends too early.") from error
        raise UnusablePhotoError(Reason.CORRUPT_IMAGE, "The PDF is damaged, or needs a password.") from error


def _validate_image_size(image: Any, budget: PixelBudget) -> int:
    """Return the pixel count of `image`, or raise if it exceeds what remains of `budget`, which is not changed."""
    width, height = image.get_px_size()
    PixelBudget(pixel_count=budget.pixel_count).consume(width, height)
    return int(width * height)


def _choose_render_scale(page: Any, images: list[Any]) -> float:
    """Return the pixels per point of the highest-resolution picture on `page`, or 0 if the page shows none."""
    whole_images = [image for image in images if min(image.get_px_size()) >= _MIN_FACE_IMAGE_SIZE]
    scales = [_compute_image_scale(image) for image in whole_images]
    if _has_other_picture(page, whole_images):
        strips = [
            image for image in images if min(image.get_px_size()) < _MIN_FACE_IMAGE_SIZE <= max(image.get_px_size())
        ]
        scales += [_compute_image_scale(strip) for strip in strips] if len(strips) > 1 else [_DEFAULT_SCALE]
    return float(min(max(scales, default=0), _MAX_RENDERED_SIZE / max(*page.get_size(), 1)))


def _compute_image_scale(image: Any) -> float:
    left, bottom, right, top = image.get_bounds()
    area = (right - left) * (top - bottom)
    scale = math.sqrt(math.prod(image.get_px_size()) / area) if area > 0 else 0
    # Inside a form object, the bounds are in that object's units and not the page's.
    return max(scale, _DEFAULT_SCALE) if image.level else scale


def _has_other_picture(page: Any, known_images: list[Any]) -> bool:
    """Return whether a preview of `page` without `known_images` has a region of continuous tone.

    This finds a photo however it is stored: in strips or tiles, as a pattern fill, in a form field or in a stamp.
    """
    from pypdfium2.raw import FPDFPageObj_SetIsActive

    for image in known_images:
        FPDFPageObj_SetIsActive(image, False)
    bitmap = page.render(_PREVIEW_SIZE / max(*page.get_size(), 1), no_smoothtext=True, no_smoothpath=True)
    for image in known_images:
        FPDFPageObj_SetIsActive(image, True)
    preview = bitmap.to_pil().convert("L")
    flat_tones = sorted(range(256), key=preview.histogram().__getitem__)[-_FLAT_TONE_COUNT:]
    mask = preview.point([0 if tone in flat_tones else 255 for tone in range(256)])
    _, max_coverage = mask.filter(ImageFilter.BoxBlur(_PICTURE_RADIUS)).getextrema()
    return bool(max_coverage > 255 * _MIN_PICTURE_COVERAGE)


def _render_page(page: Any, scale: float, budget: PixelBudget) -> NDArray[np.uint8]:
    scale *= 1 - 1e-6  # The rendered size is rounded up, and a scan must keep exactly its own size.
    width_points, height_points = page.get_size()
    budget.consume(math.ceil(width_points * scale), math.ceil(height_points * scale))
    return np.array(page.render(scale).to_pil().convert("RGB"))
