"""A PDF page is rendered if it shows a picture, however that is stored."""

import numpy as np
import pytest
from PIL import Image

from demorphctl.errors import UnusablePhotoError
from demorphctl.inputs.decoding import decode_image
from demorphctl.inputs.limits import MAX_PAGES
from tests.inputs.pdf_builders import TEXT_CONTENT, PdfBuilder
from tests.photos import MORPH_PATH

PHOTO = Image.open(MORPH_PATH).convert("RGB").resize((256, 256))
# Every test draws the photo 96 points wide, in the lower left corner of an A4 page.
DRAW_PHOTO = b"q 96 0 0 96 0 0 cm /I Do Q"
LINK = "<</Subtype/Link/Rect[40 700 300 720]/Border[0 0 1]/A<</S/URI/URI(https://office.example)>>>>"


def assert_photo_is_rendered(data, expected_size):
    page = Image.fromarray(decode_image(data))
    size = round(page.height * 96 / 842)
    assert size == expected_size
    photo = page.crop((0, page.height - size, size, page.height)).resize(PHOTO.size)
    assert np.abs(np.asarray(photo, int) - np.asarray(PHOTO)).mean() < 4


@pytest.mark.parametrize(("width", "height", "expected_size"), [(256, 32, 256), (256, 1, 256), (32, 32, 400)])
def test_photo_in_strips_or_tiles_is_rendered(width, height, expected_size):
    builder = PdfBuilder()
    references = ""
    content = "0.375 0 0 0.375 0 0 cm "
    for top in range(0, 256, height):
        for left in range(0, 256, width):
            references += f"/I{top}_{left} {builder.add_image(PHOTO.crop((left, top, left + width, top + height)))}"
            content += f"q {width} 0 0 {height} {left} {256 - top - height} cm /I{top}_{left} Do Q "
    builder.add_page(content.encode(), f"/XObject<<{references}>>")
    assert_photo_is_rendered(builder.build(), expected_size)


def test_photo_used_as_a_fill_is_rendered_beside_a_low_resolution_logo():
    builder = PdfBuilder()
    entries = "/PatternType 1/PaintType 1/TilingType 1/BBox[0 0 96 96]/XStep 96/YStep 96"
    pattern = builder.add_stream(f"{entries}/Resources<</XObject<</I {builder.add_image(PHOTO)}>>>>", DRAW_PHOTO)
    logo = builder.add_image(Image.new("RGB", (64, 64), "navy"))
    content = b"q 64 0 0 64 500 700 cm /L Do Q /Pattern cs /P scn 0 0 96 96 re f"
    builder.add_page(content, f"/Pattern<</P {pattern}>>/XObject<</L {logo}>>")
    assert_photo_is_rendered(builder.build(), 400)


@pytest.mark.parametrize("subtype", ["/Stamp", "/Widget/FT/Btn/Ff 65536/T(photo)"])
def test_photo_in_an_annotation_or_form_field_is_rendered(subtype):
    builder = PdfBuilder()
    resources = f"/Resources<</XObject<</I {builder.add_image(PHOTO)}>>>>"
    appearance = builder.add_stream(f"/Subtype/Form/BBox[0 0 96 96]{resources}", DRAW_PHOTO)
    annotation = builder.add_object(f"<</Type/Annot/Subtype{subtype}/F 4/Rect[0 0 96 96]/AP<</N {appearance}>>>>")
    builder.add_page(b"", annotations=annotation)
    assert_photo_is_rendered(builder.build(form_fields=annotation if "Widget" in subtype else ""), 400)


def test_text_pages_with_links_are_not_pictures():
    builder = PdfBuilder()
    for _ in range(MAX_PAGES):
        builder.add_page(TEXT_CONTENT, annotations=LINK)
    with pytest.raises(UnusablePhotoError, match="contains no image"):
        decode_image(builder.build())
    builder.add_page(DRAW_PHOTO, f"/XObject<</I {builder.add_image(PHOTO)}>>", LINK)
    assert_photo_is_rendered(builder.build(), 256)
