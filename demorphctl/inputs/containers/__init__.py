"""File formats that hold encoded images. `container_formats.CONTAINER_FORMATS` lists them."""
