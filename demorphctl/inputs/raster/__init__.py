"""Decoding of image files and PDFs to pixels. `image_formats.IMAGE_FORMATS` lists the image formats."""
