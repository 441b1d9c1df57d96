"""Loading of checkpoints from before PyTorch 1.6, which are pickles and can therefore run arbitrary code."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch


@contextmanager
def allow_pickled_weights() -> Iterator[None]:
    """Let `torch.load` unpickle arbitrary objects.

    Use it only to build a network whose weights ship inside its own package, and so are as trusted as its code.
    """
    with patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"), warnings.catch_warnings(action="ignore"):
        yield
