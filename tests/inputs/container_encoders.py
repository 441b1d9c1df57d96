"""Encoders that wrap an image in a container, or store it with non-square pixels or a repairable framing error."""

import base64
import io
import struct
import zipfile
import zlib
from email.message import EmailMessage

import imagecodecs
import inflate64
import nistitl
import numpy as np
from PIL import Image, PngImagePlugin

from tests.inputs.image_encoders import encode_image
from tests.inputs.page_layouts import create_a4_page, create_print_sheet
from tests.inputs.record_builders import RECORD_BUILDERS, build_bare_image_dg2


def encode_jpeg(image, **options):
    return encode_image(image, "JPEG", **options)


def encode_jpeg_with_dnl(image, header_height):
    """Return a JPEG with `header_height` in its frame header and the true height in a DNL segment."""
    data = encode_jpeg(image)
    height_offset = data.index(b"\xff\xc0") + 5
    trailer = struct.pack(">HHHH", 0xFFDC, 4, image.height, 0xFFD9)
    return data[:height_offset] + struct.pack(">H", header_height) + data[height_offset + 2 : -2] + trailer


def encode_png_with_chunk(image, chunk_type, content, checksum=None):
    data = encode_image(image, "PNG")
    chunk = (
        struct.pack(">I", len(content))
        + chunk_type
        + content
        + struct.pack(">I", checksum or zlib.crc32(chunk_type + content))
    )
    return data[:33] + chunk + data[33:]


def build_zip(files, method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def build_deflate64_zip(files):
    """Return an archive of `files` that are compressed with Deflate64, which `zipfile` cannot write."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in files.items():
            deflater = inflate64.Deflater()
            archive.writestr(name, deflater.deflate(data) + deflater.flush())
            member = archive.getinfo(name)  # The central directory is written from it on closing.
            member.compress_type = 9
            member.file_size = len(data)
            member.CRC = zlib.crc32(data)
    return buffer.getvalue()


def build_word_document(files):
    return build_zip({"[Content_Types].xml": b"<a/>", "word/document.xml": b"<a/>", **files})


def build_email(*attachments):
    """Return a message with a text body and `attachments`, each of which is bytes or another message."""
    message = EmailMessage()
    message["From"] = "booth@office.example"
    message["Subject"] = "A subject that is long enough to be folded over more than one line of the header section"
    message.set_content("The photo is attached.")
    for attachment in attachments:
        if isinstance(attachment, bytes):
            message.add_attachment(attachment, "application", "octet-stream", filename="attachment")
        else:
            message.add_attachment(attachment)
    return message


def build_nist_record(record_type, fields):
    """Return a tagged record with `fields`, which are (number, bytes) pairs, after a correct length field."""
    body = b"".join(b"\x1d%d.%03d:%s" % (record_type, number, value) for number, value in fields) + b"\x1c"
    prefix = b"%d.001:" % record_type
    return prefix + b"%08d" % (len(prefix) + 8 + len(body)) + body


def build_face_transaction(data, fields=(), other_records=b""):
    """Return a transaction with `other_records` and then a face record of `fields` and the image `data`."""
    face_record = build_nist_record(10, [(2, b"01"), (3, b"FACE"), *fields, (999, data)])
    return build_nist_record(1, [(2, b"0502")]) + other_records + face_record


def build_nist_xml(data, **elements):
    """Return an XML transaction with a tattoo, and a face of the image `data` and the child `elements`."""
    children = "".join(f"<biom:{name}>{value}</biom:{name}>" for name, value in elements.items())
    return (
        '<?xml version="1.0"?><itl:Package xmlns:itl="urn:itl" xmlns:biom="urn:biom" xmlns:nc="urn:nc">'
        "<biom:PhysicalFeatureImage><nc:BinaryBase64Object>AAAA</nc:BinaryBase64Object></biom:PhysicalFeatureImage>"
        f"<biom:FaceImage><nc:BinaryBase64Object>{base64.encodebytes(data).decode()}</nc:BinaryBase64Object>"
        f"{children}</biom:FaceImage></itl:Package>"
    ).encode()


def build_nist_transaction(*images):
    """Return a transaction with one Type-10 record for each (image type, data) pair in `images`."""
    message = nistitl.Message()
    message.TOT = "FACE"
    for index, (image_type, data) in enumerate(images):
        record = nistitl.AsciiRecord(10)
        record.IDC = index
        record.IMT = image_type
        record.DATA = data
        message += record
    return message.NIST


def build_xml_record(data):
    inner = f"<fac:representationData2D>{base64.encodebytes(data).decode()}</fac:representationData2D>"
    return f'<?xml version="1.0"?><fac:faceImageData xmlns:fac="http://standards.iso.org/iso-iec/39794/-5">{inner}</fac:faceImageData>'.encode()


def stretch_image(image, x_factor, y_factor):
    return image.resize((image.width * x_factor, image.height * y_factor))


CONTAINER_ENCODERS = {
    "tiff-200x100-dpi": lambda image: encode_image(stretch_image(image, 2, 1), "TIFF", dpi=(200, 100)),
    "jpeg-300x600-dpi": lambda image: encode_jpeg(stretch_image(image, 1, 2), dpi=(300, 600)),
    "png-200x100-dpi": lambda image: encode_image(stretch_image(image, 2, 1), "PNG", dpi=(200, 100)),
    "tiff-200x100-dpi-rotated": lambda image: encode_image(
        stretch_image(image.rotate(90, expand=True), 2, 1), "TIFF", dpi=(200, 100), tiffinfo={274: 6}
    ),
    "no-end-marker": lambda image: encode_jpeg(image)[:-2],
    "no-end-marker-progressive": lambda image: encode_jpeg(image, progressive=True)[:-2],
    "no-end-marker-cmyk": lambda image: encode_jpeg(image.convert("CMYK"))[:-2],
    "dnl-height-0": lambda image: encode_jpeg_with_dnl(image, 0),
    "dnl-height-65535": lambda image: encode_jpeg_with_dnl(image, 65535),
    "png-profile-checksum": lambda image: encode_png_with_chunk(
        image, b"iCCP", b"p\0\0" + zlib.compress(b"profile"), 1
    ),
    "png-much-metadata": lambda image: encode_png_with_chunk(
        image, b"zTXt", b"k\0\0" + zlib.compress(bytes(2 * PngImagePlugin.MAX_TEXT_CHUNK))
    ),
    "dg2-bare-jpeg2000": lambda image: build_bare_image_dg2(encode_image(image, "JPEG2000")),
    "dg2-bare-codestream": lambda image: build_bare_image_dg2(encode_image(image, "JPEG2000", no_jp2=True)),
    "pdf-scan": lambda image: encode_image(image, "PDF", resolution=300, quality=95),
    "base64": lambda image: base64.encodebytes(encode_jpeg(image)),
    "base64-for-urls": lambda image: base64.urlsafe_b64encode(encode_jpeg(image)).rstrip(b"="),
    "base64-utf-16": lambda image: base64.encodebytes(encode_jpeg(image)).decode().encode("utf-16"),
    "base64-dg2": lambda image: base64.b64encode(RECORD_BUILDERS["dg2-19794-5"](encode_jpeg(image))),
    "data-uri": lambda image: b"data:image/jpeg;base64," + base64.b64encode(encode_jpeg(image)) + b"\r\n",
    "zip-of-one": lambda image: build_zip({"photo.jpg": encode_jpeg(image), "Thumbs.db": b"x"}),
    "docx": lambda image: build_word_document({"word/media/image1.jpeg": encode_jpeg(image)}),
    "docx-root-media": lambda image: build_word_document(
        {
            "media/image.bin": encode_jpeg(image),
            "docProps/thumbnail.jpeg": encode_jpeg(image.rotate(180)),
            "word/fonts/font1.odttf": b"font",
        }
    ),
    "zip-deflate64": lambda image: build_deflate64_zip({"photo.bmp": encode_image(image, "BMP")}),
    "zip-of-stored-pdf": lambda image: build_zip({"a.pdf": encode_image(image, "PDF", quality=95)}, zipfile.ZIP_STORED),
    "email": lambda image: bytes(build_email(b"BEGIN:VCARD", encode_jpeg(image))),
    "email-forwarded": lambda image: bytes(build_email(build_email(encode_jpeg(image)))).replace(b"\n", b"\r\n"),
    "avif-mif1": lambda image: encode_image(image, "AVIF", speed=10).replace(b"ftypavif", b"ftypmif1"),
    "jpeg-xl": lambda image: bytes(imagecodecs.jpegxl_encode(np.asarray(image), distance=0.3, effort=1)),
    "jpeg-xl-from-jpeg": lambda image: bytes(imagecodecs.jpegxl_encode_jpeg(encode_jpeg(image))),
    "jpeg-with-pdf-comment": lambda image: encode_jpeg(image, comment="%PDF-1.7"),
    "pdf-after-bom": lambda image: b"\xef\xbb\xbf\r\n" + encode_image(image, "PDF", quality=95),
    "zeros-for-end-marker": lambda image: encode_jpeg(image)[:-2] + bytes(700),
    "fill-for-end-marker": lambda image: encode_jpeg(image, progressive=True)[:-2] + b"\xff" * 64,
    "spaces-for-end-marker": lambda image: encode_jpeg(image)[:-2] + b" " * 30 + b"\r\n",
    "nist-comment-with-999": lambda image: build_face_transaction(encode_jpeg(image), [(38, b"1999: see 10.999:")]),
    "nist-irregular-records": lambda image: (
        build_face_transaction(
            encode_jpeg(image),
            other_records=build_nist_record(2, [(34, b"A"), (34, b"B")]) + (24).to_bytes(4) + b"\x1c10.001:9\x1d" * 2,
        )
        + b"\r\n"
    ),
    "nist-uncompressed": lambda image: build_face_transaction(
        image.tobytes(), [(6, b"%d" % image.width), (7, b"%d" % image.height), (11, b"NONE"), (12, b"RGB")]
    ),
    "nist-xml": lambda image: build_nist_xml(encode_jpeg(image), ImageCompressionAlgorithmCode=2),
    "nist-xml-uncompressed": lambda image: build_nist_xml(
        image.tobytes(),
        ImageCompressionAlgorithmCode=0,
        ImageHorizontalLineLengthPixelQuantity=image.width,
        ImageVerticalLineLengthPixelQuantity=image.height,
    ),
    "nist-type-10": lambda image: build_nist_transaction(
        ("TATTOO", encode_jpeg(image.rotate(180))), ("FACE", encode_jpeg(image))
    ),
    "xml-39794-5": lambda image: build_xml_record(encode_jpeg(image)),
}
SHEET_ENCODERS = {
    "docx-with-banner": lambda image: build_word_document(
        {
            "word/media/image1.png": encode_image(Image.new("RGB", (2400, 150), "navy")),
            "word/media/image2.jpg": encode_jpeg(image),
        }
    ),
    "sheet-of-4": lambda image: encode_jpeg(create_print_sheet(image, 2)),
    "sheet-of-6": lambda image: encode_jpeg(create_print_sheet(image, 3)),
    "pdf-form": lambda image: encode_image(create_a4_page(image), "PDF", resolution=300, quality=95),
}
