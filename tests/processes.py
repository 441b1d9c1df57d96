"""Helpers for tests that start subprocesses."""

import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import psutil


def prepend_to_python_path(directory: Path) -> str:
    """Return a PYTHONPATH for a subprocess: `directory`, followed by this process's own entries."""
    return os.pathsep.join(filter(None, [str(directory), os.environ.get("PYTHONPATH")]))


def wait_until[T](condition: Callable[[], T], timeout_seconds: float = 300) -> T:
    """Poll `condition` and return its first truthy result. The timeout only stops a broken test from hanging."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{condition} was still false after {timeout_seconds} s"
        time.sleep(0.05)
    return result


def has_every_process_exited(processes: Iterable[psutil.Process]) -> bool:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                return False
    return True
