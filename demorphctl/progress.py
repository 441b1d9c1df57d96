"""The callback through which long-running functions report their progress."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with the name of the stage, the number of completed steps and the total number of steps."""


def ignore_progress(stage: str, completed_count: int, total_count: int) -> None:
    """Discard a progress report. This is the default `Progress`."""
