"""Phrases that commands, pages and logs share."""


def counted(number: int, noun: str) -> str:
    """Such as "1 run" or "1,200 runs"."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
