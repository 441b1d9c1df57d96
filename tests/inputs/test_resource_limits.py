"""Small files that describe gigabytes end with a result or a clear error, in under 1 GB."""

import signal
import subprocess
import sys

import pytest
from odf import table

from demorphctl.errors import InfrastructureError, InputError
from demorphctl.inputs.isolation import run_isolated
from tests.inputs.pdf_builders import PdfBuilder
from tests.inputs.test_workbooks import build_ods, create_xlsx

# Prints the error, and then the peak memory of the process plus that of its parser subprocess, in KiB.
READER_SCRIPT = """
import pathlib, re, resource, sys
from demorphctl.errors import InputError
from demorphctl.inputs.decoding import read_image
from demorphctl.inputs.tabular.photo_tables import read_batch_manifest
path = pathlib.Path(sys.argv[1])
try:
    (read_batch_manifest if path.stem == "table" else read_image)(path)
except InputError as error:
    print(error)
own_peak = int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
print(own_peak + resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def write_stray_cell_xlsx(path):
    workbook = create_xlsx(["file"], [path.name])
    workbook.active["Z1048576"] = "x"
    workbook.save(path)


def write_stray_cell_ods(path):
    rows = [["file"], [path.name], [table.TableCell()], [table.TableCell(numbercolumnsrepeated=63), "x"]]
    workbook = build_ods([rows])
    workbook.getElementsByType(table.TableRow)[2].setAttribute("numberrowsrepeated", 1_048_573)
    workbook.save(str(path))


def write_stroke_pdf(path):
    builder = PdfBuilder()
    builder.add_page(b"0 0 m 9 9 l S\n" * 10_000_000)
    path.write_bytes(builder.build())


def make_short_line_writer(header, line):
    return lambda path: path.write_bytes(header + line * (40_000_000 // len(line)))


LARGE_INPUTS = {
    "table.xlsx": (write_stray_cell_xlsx, "stray cells"),
    "table.ods": (write_stray_cell_ods, "stray cells"),
    "table.csv": (make_short_line_writer(b"", b"ab\n"), "no such column"),
    "photo.pdf": (write_stroke_pdf, "memory or time limit"),
    "photo.txt": (make_short_line_writer(b"", b"ab\n"), "not an image"),
    "photo.eml": (make_short_line_writer(b"MIME-Version: 1.0\n\n", b"ab\r"), "1,000,000 lines"),
    "photo.xml": (make_short_line_writer(b"<FaceImage>", b"<a/>\n"), "over the limit"),
}


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA and /proc")
@pytest.mark.parametrize("name", LARGE_INPUTS)
def test_file_is_rejected_in_under_one_gigabyte(tmp_path, name):
    write_file, expected_message = LARGE_INPUTS[name]
    write_file(tmp_path / name)
    output = subprocess.check_output([sys.executable, "-c", READER_SCRIPT, tmp_path / name], text=True)
    message, peak_kib = output.splitlines()
    assert expected_message in message
    assert int(peak_kib) * 1024 < 10**9


@pytest.mark.parametrize(
    ("signal_number", "expected_error"), [(signal.SIGXCPU, InputError), (signal.SIGKILL, InfrastructureError)]
)
def test_only_the_parsers_own_limits_are_attributed_to_the_file(signal_number, expected_error):
    with pytest.raises(expected_error):
        run_isolated(signal.raise_signal, signal_number, limit_error=InputError("Over the limit."))
