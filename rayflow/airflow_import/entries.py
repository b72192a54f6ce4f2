"""Importing Variables, Connections, pools and the state of assets, without undoing what has been changed here."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

from rayflow.airflow_import.instances import storable
from rayflow.airflow_import.keys import AirflowKey
from rayflow.airflow_import.report import Finding, Report
from rayflow.airflow_import.values import read_xcom
from rayflow.model.dag_spec import DEFAULT_POOL
from rayflow.model.errors import ConflictError, InvalidError
from rayflow.model.masking import SHORTEST_GUESSED, Masker, secrets_in
from rayflow.model.phrases import first_few
from rayflow.operations.pools import UNLIMITED, put_pool
from rayflow.operations.secrets import data_keys
from rayflow.operations.secrets.secrets_store import SecretsStore
from rayflow.settings.sources import AIRFLOW_KEY
from rayflow.storage.sealed_values import SealingStorage
from rayflow.store import imports, pools, secrets, teams
from rayflow.store.airflow import assets, definitions
from rayflow.store.airflow.source import Source
from rayflow.store.db.database import Connection
from rayflow.store.runs import state_store

Kind = Literal["Variable", "Connection", "pool", "asset state"]
TABLES = {"Variable": secrets.variables, "Connection": secrets.connections, "pool": pools.table}
# As a new installation has it.
UNTOUCHED_POOL = {"slots": UNLIMITED, "description": "Default pool", "include_deferred": False}
_WORD = re.compile(r"[A-Za-z][a-z]{,9}")


class Entry(NamedTuple):
    kind: Kind
    name: str
    fields: dict[str, Any]
    team: str | None = None
    # Within an asset's state.
    key: str = ""

    @property
    def label(self) -> str:
        return f"the {self.kind} {self.name} {self.key}".rstrip()


def read_entries(source: Source, key: AirflowKey) -> list[Entry]:
    """Return Airflow's entries in the clear. If the key does not open them all, raise an error that names them."""
    locked: dict[str, None] = {}

    def opened(text: str | None, is_encrypted: bool, label: str) -> str | None:
        plain = key.decrypt(text) if text and is_encrypted else text
        if text and plain is None:
            locked[label] = None
        return plain

    entries = list(_unencrypted(source))
    for row in definitions.variables(source):
        value = opened(row.val, row.is_encrypted, f"the Variable {row.key}")
        fields = {"value": value or "", "description": storable(row.description)}
        entries.append(Entry("Variable", row.key, fields, row.team_name))
    for row in definitions.connections(source):
        label = f"the Connection {row.conn_id}"
        fields = {
            name: storable(getattr(row, name)) for name in ("conn_type", "description", "host", "schema", "login")
        }
        fields["port"] = row.port or None
        fields["password"] = opened(row.password, row.is_encrypted, label)
        fields["extra"] = opened(row.extra, row.is_extra_encrypted, label)
        entries.append(Entry("Connection", row.conn_id, fields, row.team_name))
    if locked:
        problem = "is the wrong key for" if key.is_given else "is not set, and it takes that key to decrypt"
        raise InvalidError(
            f"{AIRFLOW_KEY} {problem} {first_few(list(locked), 10)}. Set it to Airflow's [core] fernet_key, with any "
            "earlier keys after commas. Nothing was imported."
        )
    return [entry for entry in entries if entry.name]


def secrets_of(entries: Iterable[Entry]) -> Masker:
    """Return the secrets that Airflow's tasks may have read, and so may have put into their values."""
    found: set[str] = set()
    for entry in entries:
        if entry.kind == "Variable":
            found |= secrets_in(entry.fields["value"], entry.name)
        elif entry.kind == "Connection":
            found |= {entry.fields["password"] or "", *secrets_in({"extra": entry.fields["extra"]})}
    # Nobody knows which task read which, and a password such as `postgres` is an ordinary word in the others' values.
    return Masker(one for one in found if len(one) >= SHORTEST_GUESSED and not _WORD.fullmatch(one))


def _unencrypted(source: Source) -> Iterator[Entry]:
    for row in definitions.pools(source):
        fields = {"slots": row.slots or 0, "description": storable(row.description)}
        yield Entry("pool", row.pool, fields | {"include_deferred": bool(row.include_deferred)})
    for name, key, value in assets.states(source):
        yield Entry("asset state", name, {"value": read_xcom(value).text}, key=key)


def _digest(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


class Entries:
    """Compares entries with those here, and with what Airflow had at the last import."""

    def __init__(self, conn: Connection, store: SecretsStore, storage_url: str) -> None:
        self._conn, self._store = conn, store
        self._storage = SealingStorage(storage_url, data_keys.keyring(conn, store))

    def changed(self, entries: Sequence[Entry], report: Report) -> Iterator[tuple[Entry, bool]]:
        """Yield the entries that Airflow has changed since the last import, each with whether to write it."""
        known_teams = {None, *(team.name for team in teams.all_teams(self._conn))}
        for entry in entries:
            if (last := self._last_digest(entry)) == _digest(entry.fields):
                continue
            own = self._own_fields(entry)
            if entry.team not in known_teams:
                report.note(Finding.NO_TEAM, f"{entry.label}, of {entry.team}")
            elif own == entry.fields:
                yield entry, False
            elif own is None or _digest(own) == last or (entry.name, own) == (DEFAULT_POOL, UNTOUCHED_POOL):
                report.taken[entry.kind] += 1
                if own and last:
                    report.note(Finding.REPLACED, entry.label)
                yield entry, True
            else:
                report.note(Finding.KEPT, entry.label)

    def write(self, changed: Iterable[tuple[Entry, bool]]) -> None:
        for entry, is_needed in changed:
            if is_needed:
                self._put(entry)
            imports.entries.put(self._conn, {"name": entry.label, "digest": self._store.encrypt(_digest(entry.fields))})

    def _put(self, entry: Entry) -> None:
        if entry.kind == "pool":
            put_pool(self._conn, entry.name, entry.fields)
        elif entry.kind == "asset state":
            text = self._storage.to_envelope(entry.fields["value"], entry.key)
            state_store.put(self._conn, state_store.of_asset(entry.name, None), entry.key, text, None)
        else:
            # One that has no team in Airflow keeps the team that it has been given here.
            team = {"team": entry.team} if entry.team else {}
            self._store.put_unchecked(self._conn, TABLES[entry.kind], entry.name, entry.fields | team)

    def _last_digest(self, entry: Entry) -> str | None:
        row = imports.entries.get(self._conn, entry.label)
        with suppress(ConflictError):
            return self._store.decrypt(row.digest) if row else None
        return None

    def _own_fields(self, entry: Entry) -> dict[str, Any] | None:
        """Return the entry as it is here. One whose key is lost is as good as none."""
        with suppress(ConflictError):
            if entry.kind == "asset state":
                text = state_store.get(self._conn, state_store.of_asset(entry.name, None), entry.key, datetime.now(UTC))
                return None if text is None else {"value": self._storage.keyring.open(text).text}
            if row := TABLES[entry.kind].get(self._conn, entry.name):
                whole = self._store.in_the_clear(self._conn, row)
                return {name: whole[name] for name in entry.fields}
        return None
