"""Keeping an attempt's values out of its reports, once they would make those large for the scheduler."""

from collections.abc import Callable, Collection

from rayflow.model.envelopes import is_sealed
from rayflow.model.errors import InvalidError
from rayflow.model.protocol.work import Pushed
from rayflow.storage.files import Storage
from rayflow.storage.spills import spill, spilled_name
from rayflow.worker.reporting.output import storable
from rayflow.worker.reporting.send_buffer import SendBuffer

LONGEST_KEY = 512
# What reports carry of an attempt's values, in all. Any that does not fit is spilled to storage.
CARRIED_BYTES = 32 << 10
# This is not much longer than its reference would be, and so is never spilled.
TINY_BYTES = 256
# Further keys go through the API server, unless the scheduler needs them.
MOST_CARRIED_KEYS = 256
BATCH_SIZE, SENT_BYTES = 200, 2048


class PushedValues:
    """Sends one attempt's values in its reports or round them. A key always goes the same way, so that an older value
    cannot overtake a newer one.
    """

    def __init__(
        self, storage: Storage, needed_keys: Collection[str], connect: Callable[[], Callable[[list[Pushed]], None]]
    ) -> None:
        """`connect` gives the function that stores values through the API server."""
        self._storage, self._needed_keys, self._connect = storage, needed_keys, connect
        self.carried: dict[str, Pushed] = {}
        self._carried_bytes = 0
        # By key, the files of values that are not sealed.
        self._plain_files: dict[str, str] = {}
        self._others: SendBuffer[Pushed] | None = None

    def add(self, value: Pushed) -> Pushed | None:
        """Take a value, and return it as reports are to carry it, or None if they are not to."""
        key = value.key
        # Refused here, since in the database it would hold up every other run.
        if not (isinstance(key, str) and storable(key) == key and 0 < len(key.encode()) <= LONGEST_KEY):
            raise InvalidError(f"An XCom key must be plain text of 1 to {LONGEST_KEY} bytes, not {key!r:.80}")
        if key not in self.carried and len(self.carried) >= MOST_CARRIED_KEYS and key not in self._needed_keys:
            self._others = self._others or SendBuffer(self._connect(), BATCH_SIZE)
            self._others.put(key, self._within(SENT_BYTES, value))
            return None
        rest = self._carried_bytes - (len(self.carried[key].data) if key in self.carried else 0)
        self.carried[key] = carried = self._within(CARRIED_BYTES - rest, value)
        self._carried_bytes = rest + len(carried.data)
        return carried

    def _within(self, room: int, value: Pushed) -> Pushed:
        data = value.data if len(value.data) <= max(room, TINY_BYTES) else spill(self._storage, value.data)
        earlier = self._plain_files.pop(value.key, None)
        if is_sealed(value.data):
            if earlier:  # It may have been pushed before the task came to know the secret in it.
                self._storage.remove(earlier)
        elif data is not value.data and (name := spilled_name(data)):
            self._plain_files[value.key] = name
        return value if data is value.data else Pushed(value.key, data, value.length)

    def flush(self) -> None:
        """Wait until the values that reports do not carry are stored."""
        if self._others:
            self._others.drain_to(0)

    def close(self) -> None:
        if self._others:
            self._others.close()
