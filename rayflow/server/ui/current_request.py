"""What templates know of the request that they answer: its URL, and the preferences in its cookies."""

from contextvars import ContextVar
from datetime import UTC, tzinfo
from urllib.parse import unquote, urlencode
from zoneinfo import ZoneInfo

from fastapi import Request

current: ContextVar[Request] = ContextVar("request")


def here(**changes: object) -> str:
    """Return this page's address with a changed query. A list starts again at its first page, unless told otherwise."""
    changes = {"page": None} | changes
    kept = [pair for pair in current.get().query_params.multi_items() if pair[0] not in changes]
    return "?" + urlencode([*kept, *(pair for pair in changes.items() if pair[1] is not None)], doseq=True)


def toggled(name: str, value: str) -> list[str]:
    return sorted(set(current.get().query_params.getlist(name)) ^ {value})


def asked(name: str) -> str:
    return current.get().query_params.get(name, "")


def preference(name: str) -> str:
    return unquote(current.get().cookies.get(f"rayflow_{name}", ""))


def zone() -> tzinfo:
    try:
        return UTC if preference("clock") == "utc" else ZoneInfo(preference("zone") or "UTC")
    except (KeyError, ValueError, OSError):
        return UTC
