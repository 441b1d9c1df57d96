"""Size limits on input. Each exceeds realistic input, and is checked before the work that it bounds."""

MIB = 2**20

MAX_FILE_BYTES = 256 * MIB  # An uncompressed A4 scan at 600 dpi and 48 bits is 200 MiB.
MAX_PIXELS = 150_000_000  # Summed over all pages. An A4 scan at 1,200 dpi has 139 million.
MAX_SIDE_PIXELS = 65_535
MAX_PAGES = 16

MAX_RECORD_BYTES = 32 * MIB  # A passport chip holds less than 1 MiB.
MAX_RECORD_FIELDS = 64  # Per ASN.1 element.
MAX_XML_TAGS = 100_000

MAX_EMAIL_LINES = 1_000_000  # About 54 MiB of attachments.
MAX_EMAIL_PARTS = 64

MAX_PARSER_BYTES = 512 * MIB  # For a parser in a subprocess, which may add to it for a file that is large.
MAX_PARSER_CPU_SECONDS = 30

MAX_ARCHIVE_BYTES = 8192 * MIB  # Uncompressed size, including nested archives.
MAX_ARCHIVE_FILES = 50_000
MAX_NESTING_DEPTH = 2  # Allows an archive of archives, or a face record in base64 in an archive.

MAX_DIRECTORY_DEPTH = 64

MAX_TABLE_BYTES = 128 * MIB  # About 3.4 million manifest rows.
MAX_TITLE_ROWS = 50  # Rows above the header row.
MAX_ID_CHARACTERS = 255
MAX_METADATA_CHARACTERS = 20_000  # Summed over the metadata columns of one row.
