"""Download of one published file, verified against a pinned SHA-256."""

import os
from pathlib import Path

import pooch

from demorphctl.errors import ModelError, UnavailableError
from demorphctl.progress import Progress

CONNECT_TIMEOUT_SECONDS = 6
READ_TIMEOUT_SECONDS = 30
_MIB = 2**20
_CHUNK_BYTES = 2**16


def require_online(advice: str) -> None:
    """Raise `UnavailableError`, ending with the clause `advice`, if DEMORPHCTL_OFFLINE is enabled."""
    if os.environ.get("DEMORPHCTL_OFFLINE", "").lower() not in ("", "0", "false", "no"):
        raise UnavailableError(f"Downloads are off (DEMORPHCTL_OFFLINE): {advice}.")


def download_file(url: str, sha256: str, output_directory: Path, progress: Progress) -> Path:
    """Download `url`, or the file of that name from DEMORPHCTL_MIRROR, to `output_directory` and return its path.

    Raise `UnavailableError` if the download fails, and `ModelError` if its hash is not `sha256`.
    """
    from requests import HTTPError, RequestException, Timeout

    filename = url.rpartition("/")[2]
    advice = f"fetch {url} on another machine, and give the directory that holds it as the matcher's path"
    require_online(advice)
    mirror_url = os.environ.get("DEMORPHCTL_MIRROR")
    if mirror_url and not mirror_url.startswith(("http://", "https://")):
        raise UnavailableError("DEMORPHCTL_MIRROR must begin with http:// or https://: correct it, or unset it.")
    source_url = f"{mirror_url.rstrip('/')}/{filename}" if mirror_url else url
    # `mirror_url` may contain a password, so errors neither include it nor chain the library's exception.
    description = f"{filename} from DEMORPHCTL_MIRROR" if mirror_url else filename

    pooch.get_logger().setLevel("ERROR")
    downloader = pooch.HTTPDownloader(
        progressbar=_ProgressAdapter(progress, f"Downloading {filename}, MiB"),
        chunk_size=_CHUNK_BYTES,
        timeout=(CONNECT_TIMEOUT_SECONDS, READ_TIMEOUT_SECONDS),
    )
    try:
        pooch.retrieve(source_url, f"sha256:{sha256}", filename, output_directory, downloader=downloader)
    except RequestException as error:
        if isinstance(error, HTTPError) and error.response is not None:
            cause = f"HTTP {error.response.status_code}"
        elif isinstance(error, Timeout):
            cause = "the request timed out"
        else:
            cause = "the connection failed"
        raise UnavailableError(f"Cannot download {description} ({cause}): {advice}.") from None
    except ValueError:  # pooch raises it for a hash mismatch.
        raise ModelError(
            f"The download of {description} does not have the published SHA-256 {sha256}, and was deleted: {advice}."
        ) from None
    return output_directory / filename


class _ProgressAdapter:
    """Implements pooch's progress bar protocol with a `Progress` callback."""

    def __init__(self, progress: Progress, stage: str) -> None:
        self.total = 0  # pooch sets it to the Content-Length, or to 0 if there is none.
        self._received_bytes = 0
        self._progress = progress
        self._stage = stage

    def update(self, byte_count: int) -> None:
        self._received_bytes += byte_count
        if self.total:
            self._progress(self._stage, min(self._received_bytes, self.total) // _MIB, self.total // _MIB)

    def reset(self) -> None:
        self._received_bytes = 0

    def close(self) -> None:
        pass
