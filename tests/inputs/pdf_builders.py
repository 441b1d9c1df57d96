"""A minimal PDF writer, for the ways of storing a photo that Pillow does not write."""

import zlib

A4_BOX = "[0 0 595 842]"
TEXT_CONTENT = b"BT /F 9 Tf 10 TL 40 800 Td " + (b"(" + b"Application for a passport. " * 5 + b") ' ") * 70 + b"ET "


class PdfBuilder:
    def __init__(self):
        self._objects = [b"", b""]  # The catalog and the page tree, which `build` fills in.
        self._pages = []

    def add_object(self, body):
        """Add the object `body`, and return a reference to it."""
        self._objects.append(body.encode() if isinstance(body, str) else body)
        return f"{len(self._objects)} 0 R"

    def add_stream(self, entries, content):
        data = zlib.compress(content)
        return self.add_object(
            f"<<{entries}/Filter/FlateDecode/Length {len(data)}>>stream\n".encode() + data + b"\nendstream"
        )

    def add_image(self, image):
        entries = f"/Subtype/Image/Width {image.width}/Height {image.height}/ColorSpace/DeviceRGB/BitsPerComponent 8"
        return self.add_stream(entries, image.tobytes())

    def add_page(self, content, resources="", annotations="", box=A4_BOX):
        font = "/Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>"
        entries = f"/MediaBox{box}/Resources<<{font}{resources}>>/Annots[{annotations}]"
        self._pages.append(
            self.add_object(f"<</Type/Page/Parent 2 0 R{entries}/Contents {self.add_stream('', content)}>>")
        )

    def build(self, form_fields=""):
        form = f"/AcroForm<</Fields[{form_fields}]>>" if form_fields else ""
        self._objects[0] = f"<</Type/Catalog/Pages 2 0 R{form}>>".encode()
        self._objects[1] = f"<</Type/Pages/Kids[{' '.join(self._pages)}]/Count {len(self._pages)}>>".encode()
        body = b"".join(b"%d 0 obj\n%s\nendobj\n" % item for item in enumerate(self._objects, 1))
        return b"%PDF-1.7\n" + body + b"trailer<</Root 1 0 R>>\n%%EOF"  # PDFium rebuilds the cross-reference table.
