"""Execution of native parsers in a subprocess with resource limits.

PDFium, calamine and libjxl allocate in proportion to what a file describes, not to its size, and cannot be interrupted.
"""

import os
import pickle
import resource
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import IO, cast

from demorphctl.errors import InfrastructureError, InputError
from demorphctl.inputs.limits import MAX_PARSER_BYTES, MAX_PARSER_CPU_SECONDS

# The CPU limit, and the ways in which native code ends after a failed allocation. SIGKILL is the machine's fault.
_LIMIT_SIGNALS = (signal.SIGXCPU, signal.SIGABRT, signal.SIGTRAP, signal.SIGILL, signal.SIGSEGV)


def run_isolated[*Arguments, Item](
    parse: Callable[[*Arguments], Iterator[Item]], *arguments: *Arguments, limit_error: InputError
) -> list[Item]:
    """Return the items of `parse(*arguments)`, or raise its exception. Raise `limit_error` if it exceeds a limit."""
    items = []
    # `multiprocessing` would import the caller's main module again, and cannot be used in a daemonic worker.
    with subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
        start_new_session=True,  # Ctrl-C lets a worker finish its case, so it must not reach the parser.
    ) as process:
        with suppress(BrokenPipeError), cast(IO[bytes], process.stdin) as requests:
            pickle.dump((parse, arguments), requests)
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                item = pickle.load(cast(IO[bytes], process.stdout))
                if isinstance(item, Exception):
                    raise item
                items.append(item)
    if -process.returncode in _LIMIT_SIGNALS:
        raise limit_error
    if process.returncode:
        raise InfrastructureError(f"The parser process ended with status {process.returncode}; run this again.")
    return items


def set_memory_limit(extra_bytes: int) -> None:
    """Limit the heap of this parser process to `MAX_PARSER_BYTES` + `extra_bytes`. Only Linux enforces it."""
    if sys.platform == "linux":
        _set_soft_limit(resource.RLIMIT_DATA, MAX_PARSER_BYTES + extra_bytes)


def _set_soft_limit(resource_id: int, limit: int) -> None:
    _, hard_limit = resource.getrlimit(resource_id)
    if hard_limit != resource.RLIM_INFINITY:
        limit = min(limit, hard_limit)
    resource.setrlimit(resource_id, (limit, hard_limit))


def _serve_request() -> None:
    parse, arguments = pickle.load(sys.stdin.buffer)
    _set_soft_limit(resource.RLIMIT_CORE, 0)  # A core dump would contain personal data.
    _set_soft_limit(resource.RLIMIT_CPU, MAX_PARSER_CPU_SECONDS)
    set_memory_limit(0)
    try:
        for item in parse(*arguments):
            pickle.dump(item, sys.stdout.buffer)
    except MemoryError:
        os.abort()
    except Exception as error:
        pickle.dump(error, sys.stdout.buffer)


if __name__ == "__main__":
    _serve_request()
