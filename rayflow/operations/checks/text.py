"""Checks on text that is about to be stored."""

from rayflow.model.errors import InvalidError

LONGEST_NAME = 250


def check_text(what: str, text: str | None) -> None:
    if text and "\0" in text:
        raise InvalidError(f"{what} cannot contain a NUL character")


def check_name(what: str, name: str) -> None:
    check_text(what, name)
    if not 0 < len(name) <= LONGEST_NAME:
        raise InvalidError(f"{what} must have 1 to {LONGEST_NAME} characters, not {len(name)}")
