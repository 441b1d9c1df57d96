"""The pool's labels on disk, so that a resumed run does not run the teachers again."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from demorphctl.files import open_atomic
from demorphctl.progress import Progress

_CHUNKS_PER_SAVE = 64


@dataclass(frozen=True)
class LabelCache:
    path: Path
    key: str
    """Identifies everything that the labels depend on. A file with another key is overwritten."""
    progress: Progress

    def load_labels(self, rows: Tensor, chunk_size: int, compute_labels: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the labels of `rows`. Those that are not stored yet are computed in chunks, and stored."""
        chunks = []
        if self.path.exists():
            stored_key, stored_labels = torch.load(self.path, rows.device, weights_only=True)
            if stored_key == self.key:
                chunks.append(stored_labels)
        count = sum(map(len, chunks))
        while count < len(rows):
            chunks.append(compute_labels(rows[count : count + chunk_size]))
            count += len(chunks[-1])
            if count == len(rows) or len(chunks) % _CHUNKS_PER_SAVE == 0:
                with open_atomic(self.path, sync=True) as file:
                    torch.save((self.key, torch.cat(chunks)), file)
            self.progress("Labelling faces", count, len(rows))
        return torch.cat(chunks)
