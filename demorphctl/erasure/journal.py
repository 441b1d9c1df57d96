"""The erasure journal: a file that exists from an erasure's first deletion to its end, so that it can be resumed."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import BaseModel

from demorph_jobs.file_lock import lock_file
from demorphctl.workspace.layout import ERASURE_JOURNAL_PREFIX
from demorphctl.workspace.legacy import upgrade_erasure_journal
from demorphctl.workspace.workspace import Workspace


class ErasureJournal(BaseModel):
    """The ids to erase, and whether to erase the bona fide photos. The field names are a stored format."""

    cases: list[str] = []
    subjects: list[str] = []
    portraits: list[str] = []
    bona_fide: bool = False


@contextmanager
def write_journal(workspace: Workspace, journal: ErasureJournal) -> Iterator[None]:
    """Write `journal` to a file that stays locked during the block, and delete the file if the block succeeds."""
    path = workspace.home / f"{ERASURE_JOURNAL_PREFIX}-{secrets.token_hex(4)}"
    # The temporary name is fixed, so that the next erasure overwrites the file of one that was killed.
    temporary_path = workspace.home / f".{ERASURE_JOURNAL_PREFIX}"
    with lock_file(temporary_path, flags=os.O_RDWR | os.O_CREAT | os.O_TRUNC) as file:
        file.write(journal.model_dump_json().encode())
        file.flush()
        os.fsync(file)
        temporary_path.rename(path)
        workspace.sync_directories(workspace.home)
        yield
        path.unlink()


def iter_abandoned_journals(workspace: Workspace) -> Iterator[tuple[Path, ErasureJournal]]:
    """Yield (path, journal) for each journal that no process has locked. It is locked until the next iteration."""
    flags = os.O_RDONLY if workspace.is_read_only else os.O_RDWR
    for path in sorted(workspace.home.glob(f"{ERASURE_JOURNAL_PREFIX}*")):
        with suppress(FileNotFoundError, BlockingIOError), lock_file(path, blocking=False, flags=flags) as file:
            if path.exists():  # Its erasure may have finished between opening and locking.
                yield path, ErasureJournal.model_validate_json(upgrade_erasure_journal(file.read()))


def has_interrupted_erasure(workspace: Workspace) -> bool:
    """Return whether an erasure was killed and has not been resumed yet."""
    return bool(list(iter_abandoned_journals(workspace)))
