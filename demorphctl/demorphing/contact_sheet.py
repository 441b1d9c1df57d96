"""Contact sheets: aligned crops in a grid, under column titles."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from demorphctl.faces.face import CROP_SIZE

FOOTER = "Generated faces are reconstructions, not photographs of any person."
_GAP = 8
_TEXT_HEIGHT = 28
_FONT_SIZE = 15


def render_contact_sheet(column_titles: Sequence[str], rows: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
    """Return an RGB image of `rows`, each of which has one aligned crop for each of `column_titles`."""
    pitch = CROP_SIZE + _GAP
    sheet = Image.new("RGB", (_GAP + pitch * len(column_titles), 2 * _TEXT_HEIGHT + pitch * len(rows)), "white")
    draw = ImageDraw.Draw(sheet)
    font = ImageFont.load_default(_FONT_SIZE)
    for column_index, title in enumerate(column_titles):
        left = _GAP + column_index * pitch
        draw.text((left + CROP_SIZE / 2, _TEXT_HEIGHT / 2), title, "black", font, anchor="mm")
        for row_index, row in enumerate(rows):
            sheet.paste(Image.fromarray(row[column_index]), (left, _TEXT_HEIGHT + row_index * pitch))
    draw.text((_GAP, sheet.height - (_TEXT_HEIGHT + _GAP) / 2), FOOTER, "black", font, anchor="lm")
    return np.asarray(sheet)
