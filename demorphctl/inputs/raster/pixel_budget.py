"""Enforcement of the limits on pixels and pages."""

from dataclasses import dataclass

from demorphctl.errors import Reason, UnusablePhotoError
from demorphctl.inputs.limits import MAX_PAGES, MAX_PIXELS, MAX_SIDE_PIXELS


@dataclass
class PixelBudget:
    """The running totals of one submitted file, over all its images and pages."""

    page_count: int = 0
    pixel_count: int = 0

    def consume(self, width: int, height: int) -> None:
        """Add a page of `width` by `height` pixels, and raise `UnusablePhotoError` if a limit is exceeded."""
        self.page_count += 1
        self.pixel_count += width * height
        if self.pixel_count > MAX_PIXELS or max(width, height) > MAX_SIDE_PIXELS or self.page_count > MAX_PAGES:
            raise make_pixel_limit_error()


def make_pixel_limit_error() -> UnusablePhotoError:
    """Return the `too_many_pixels` error."""
    return UnusablePhotoError(
        Reason.TOO_MANY_PIXELS,
        f"The image is over the limit of {MAX_PIXELS // 10**6} megapixels, {MAX_SIDE_PIXELS:,} pixels a side "
        f"or {MAX_PAGES} pages; save the portrait alone.",
    )
