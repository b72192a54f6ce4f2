"""Who sees the secrets in values. They are masked for all but the users who have the right to read secrets."""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple

from rayflow.model.access import Right, User
from rayflow.model.masking import may_hold_secrets
from rayflow.model.value_tags import MASKED, STORED_FILE
from rayflow.operations.lookups import find_run, missing
from rayflow.operations.secrets.cipher import Cipher
from rayflow.operations.secrets.data_keys import shared_keyring
from rayflow.operations.specs import SpecReader
from rayflow.operations.xcoms.values import file_pieces, pieces_of, shown
from rayflow.settings import Settings
from rayflow.storage.files import Storage
from rayflow.storage.sealed_values import MaskedStorage, SealingStorage, is_json
from rayflow.storage.spills import unspilled
from rayflow.store.db.database import Database
from rayflow.store.runs import xcoms


class TaskValues(NamedTuple):
    """One key's values of all the instances of a task."""

    snapshot_id: str
    is_mapped: bool
    # Each has one value, under its map index.
    pages: Iterator[dict[int, str]]


class ValueAccess:
    """Reads values from the database and from storage on behalf of a user."""

    def __init__(self, settings: Settings, database: Database, cipher: Cipher) -> None:
        self._url, self._database, self._cipher = settings.storage_url, database, cipher
        self._as_stored = Storage(self._url)
        self.masked = MaskedStorage(self._url)

    def storage_for(self, user: User) -> Storage:
        """Return the storage from which a user may read files, which cannot be masked."""
        return self._unmasked(user) if user.has(Right.READ_SECRETS) else self.masked

    def task_values(self, user: User, dag_id: str, run_id: str, task_id: str, key: str, *, reveal: bool) -> TaskValues:
        """Read a task's values, still encoded. With `reveal`, secrets are left unmasked if the user may read them."""
        with self._database.read() as conn:
            run = find_run(conn, dag_id, run_id)
            if not (task := SpecReader(conn).task(run.version_id, task_id, run.id)).operator:
                missing("task", task_id, f"run {run_id!r} of DAG {dag_id!r}")
        keyring = self._unmasked(user).keyring if reveal and user.has(Right.READ_SECRETS) else None

        def one_by_one() -> Iterator[dict[int, str]]:
            for page in xcoms.value_pages(self._database, run.id, task_id, key, None):
                for index, stored in page.items():
                    text = unspilled(self._as_stored, stored)
                    yield {index: keyring.open(text).text if keyring else shown(key, text)}

        return TaskValues(run.snapshot_id, task.has_indexes, one_by_one())

    def stored_value(self, user: User, name: str, *, reveal: bool) -> Iterator[bytes]:
        """Read a big value, or one part of a pack of files, by its name in storage. `reveal` is as above."""
        found = STORED_FILE.fullmatch(name)
        if not found or found["ending"] or len(name) >= 100:
            missing("stored value", name)
        is_unmasked = reveal and user.has(Right.READ_SECRETS)
        storage = self._unmasked(user) if is_unmasked else self.masked
        first = next(pieces := pieces_of(storage, name), b"")
        if is_unmasked or not is_json(name, first) or storage.exists(name + MASKED):
            return chain([first], pieces)
        # What an earlier Rayflow stored has no masked copy, and is masked only now.
        return file_pieces(storage, name, may_hold_secrets, partial(shown, None))

    def _unmasked(self, user: User) -> SealingStorage:
        return SealingStorage(self._url, shared_keyring(self._database, self._cipher, user.reach))
