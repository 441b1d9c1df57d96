"""Advisory file locks between processes."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO


@contextmanager
def lock_file(
    path: Path | str,
    *,
    shared: bool = False,
    blocking: bool = True,
    flags: int = os.O_RDWR | os.O_CREAT,
    on_wait: Callable[[], None] | None = None,
) -> Iterator[IO[bytes]]:
    """Open `path` with `flags`, lock it with `flock`, and yield the open file. A new file gets mode 0600.

    The lock is exclusive unless `shared` is set. The kernel releases it if the process is killed.
    If the lock is taken, call `on_wait` and wait for it, or raise `BlockingIOError` if `blocking` is false.
    """
    operation = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    mode = "rb+" if flags & os.O_RDWR else "rb"
    with open(path, mode, opener=lambda name, _: os.open(name, flags, 0o600)) as file:
        try:
            fcntl.flock(file, operation | fcntl.LOCK_NB)
        except BlockingIOError:
            if not blocking:
                raise
            if on_wait is not None:
                on_wait()
            fcntl.flock(file, operation)
        yield file
