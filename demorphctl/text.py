"""Text formatting that the command line and the templates share."""


def format_count(count: int, noun: str) -> str:
    """Format `count` with thousands separators, followed by `noun` in the singular or regular plural."""
    suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{suffix}"
