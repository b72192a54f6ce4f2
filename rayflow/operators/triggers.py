"""The built-in triggers for time and files."""

import asyncio
import glob
import os
from collections.abc import AsyncIterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from rayflow.sdk import timezone
from rayflow.sdk.triggers import BaseEventTrigger, BaseTrigger, TaskSuccessEvent, TriggerEvent, classpath_of

# The loop's clock stands still while the machine is suspended, and does not follow when the time is set.
LONGEST_SLEEP = 600


def has_file(pattern: str, recursive: bool) -> bool:
    """Return whether the pattern matches a file, or a folder that has a file somewhere in it."""
    matches = glob.iglob(pattern, recursive=recursive)  # noqa: PTH207
    return any(Path(path).is_file() or any(files for _, _, files in os.walk(path)) for path in matches)


class DateTimeTrigger(BaseTrigger):
    """Fires at a moment, which is also its event."""

    def __init__(
        self, moment: datetime | None = None, *, target_time: datetime | None = None, end_from_trigger: bool = False
    ) -> None:
        super().__init__()
        moment = moment or target_time
        if not isinstance(moment, datetime) or timezone.is_naive(moment):
            raise ValueError(f"A DateTimeTrigger needs a datetime with a time zone, not {moment!r}")
        self.moment = timezone.convert_to_utc(moment)
        self.end_from_trigger = end_from_trigger

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return classpath_of(DateTimeTrigger), {"moment": self.moment, "end_from_trigger": self.end_from_trigger}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        while (left := self.moment.timestamp() - datetime.now(UTC).timestamp()) > 0:
            await asyncio.sleep(min(left, LONGEST_SLEEP))
        yield TaskSuccessEvent() if self.end_from_trigger else TriggerEvent(self.moment)


class TimeDeltaTrigger(DateTimeTrigger):
    """Fires so long after it was made, however often it moves between triggerers."""

    def __init__(self, delta: timedelta, *, end_from_trigger: bool = False) -> None:
        super().__init__(datetime.now(UTC) + delta, end_from_trigger=end_from_trigger)


class FileTrigger(BaseTrigger):
    """Fires once a file matches the pattern, on the triggerer's machine."""

    def __init__(self, filepath: str, recursive: bool = False, poke_interval: float = 5.0, **kwargs: Any) -> None:
        super().__init__()
        self.filepath, self.recursive, self.poke_interval = str(filepath), recursive, poke_interval

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return self._serialize_as(FileTrigger)

    async def run(self) -> AsyncIterator[TriggerEvent]:
        while not await asyncio.to_thread(has_file, self.filepath, self.recursive):
            await asyncio.sleep(self.poke_interval)
        yield TriggerEvent(True)


class FileDeleteTrigger(BaseEventTrigger):
    """Waits for a file and deletes it, so that each arrival is one event."""

    def __init__(self, filepath: str, poke_interval: float = 5.0, **kwargs: Any) -> None:
        super().__init__()
        self.filepath, self.poke_interval = str(filepath), poke_interval

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return self._serialize_as(FileDeleteTrigger)

    async def run(self) -> AsyncIterator[TriggerEvent]:
        while not await asyncio.to_thread(self._take):
            await asyncio.sleep(self.poke_interval)
        yield TriggerEvent(self._payload())

    def _take(self) -> bool:
        try:
            Path(self.filepath).unlink()
        except FileNotFoundError:
            return False
        return True

    def _payload(self) -> Any:
        return True


class DirectoryFileDeleteTrigger(FileDeleteTrigger):
    def __init__(self, *, directory: str, filename: str, poke_interval: float = 5.0) -> None:
        super().__init__(str(Path(directory, filename)), poke_interval)
        self.directory, self.filename = str(directory), filename

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return self._serialize_as(DirectoryFileDeleteTrigger)

    def _payload(self) -> Any:
        return {"filepath": self.filepath}
