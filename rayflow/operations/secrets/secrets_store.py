"""Variables and connections, whose secret parts are encrypted with a key that is not in the database."""

import copy
import json
from collections.abc import Mapping
from typing import Any, Self

from msgspec.structs import asdict

from rayflow.model import envelopes
from rayflow.model.access import NO_TEAM, Reach, team_phrase
from rayflow.model.api import rest
from rayflow.model.api.selection import Selection
from rayflow.model.errors import ConflictError, ForbiddenError
from rayflow.model.masking import MASK, redact_text
from rayflow.model.masking.restoring import refuse_masks, restore
from rayflow.model.protocol.work import ConnectionRecord
from rayflow.operations.checks.stale_edits import require_version, version_of
from rayflow.operations.checks.text import check_name, check_text
from rayflow.operations.lookups import missing
from rayflow.operations.secrets import data_keys
from rayflow.operations.secrets.cipher import Cipher
from rayflow.operations.teams import require_team
from rayflow.settings import Settings
from rayflow.store.db.database import Connection, Database
from rayflow.store.db.keyed_table import KeyedTable
from rayflow.store.db.paging import Record
from rayflow.store.secrets import connections, variables

# The columns of either table that are encrypted.
SECRET_COLUMNS = ("value", "password", "extra")
# Any of these can be a URL with a password. Only then is it sealed, since lists are ordered and filtered by them.
ADDRESS_COLUMNS = ("host", "schema", "login")
MASKED_COLUMNS = (*SECRET_COLUMNS, *ADDRESS_COLUMNS)


class SecretsStore(Cipher):
    """Reads and writes Variables and Connections.

    The `get_` methods are for DAG code and give secrets in the clear. Whatever returns a reply masks them.
    It reads those of its `reach` and those of no team. Another team's are as if they did not exist, but for their names
    being taken.
    """

    def __init__(self, database: Database, settings: Settings, reach: Reach = NO_TEAM) -> None:
        super().__init__(settings)
        self._database, self.reach = database, reach

    def within(self, reach: Reach) -> Self:
        other = copy.copy(self)
        other.reach = reach
        return other

    def get_variable(self, key: str) -> str | None:
        row = self._find(variables, "variable", key)
        return None if row is None else self.decrypt(row.value)

    def get_variable_with_origin(self, key: str) -> tuple[str, str | None] | None:
        row = self._find(variables, "variable", key)
        return None if row is None else (self.decrypt(row.value), row.origin)

    def set_variable(self, key: str, value: str, description: str | None, origin: str | None = None) -> None:
        check_name("A variable's key", key)
        row = {"key": key, "value": value, "origin": origin}
        if description is not None:
            row["description"] = description
        with self._database.write() as conn:
            self._write(conn, variables, key, self._locked(conn, variables, "variable", key), row)

    def delete_variable(self, key: str) -> bool:
        return self._remove(variables, "variable", key)

    def add_variable(self, key: str, value: str, description: str | None, team: str | None = None) -> rest.Variable:
        self._add(variables, "variable", key, {"key": key, "value": value, "description": description}, team)
        return self.show_variable(key)

    def edit_variable(self, key: str, changes: Mapping[str, Any], version: str | None = None) -> rest.Variable:
        self._edit(variables, "variable", key, changes, version)
        return self.show_variable(key)

    def show_variable(self, key: str) -> rest.Variable:
        return self._shown_variable(self._find(variables, "variable", key) or missing("variable", key))

    def list_variables(self, selection: Selection) -> tuple[list[rest.Variable], int]:
        with self._database.read() as conn:
            rows, total = variables.page(conn, selection.where(*self.reach.seen()))
        return list(map(self._shown_variable, rows)), total

    def get_connection(self, conn_id: str) -> ConnectionRecord | None:
        if (row := self._find(connections, "connection", conn_id)) is None:
            return None
        with self._database.read() as conn:
            whole = self.in_the_clear(conn, row)
        del whole["team"]
        return ConnectionRecord(**whole)

    def delete_connection(self, conn_id: str) -> bool:
        return self._remove(connections, "connection", conn_id)

    def add_connection(self, record: ConnectionRecord, team: str | None = None) -> rest.Connection:
        self._add(connections, "connection", record.conn_id, asdict(record), team)
        return self.show_connection(record.conn_id)

    def edit_connection(self, conn_id: str, changes: Mapping[str, Any], version: str | None = None) -> rest.Connection:
        self._edit(connections, "connection", conn_id, changes, version)
        return self.show_connection(conn_id)

    def show_connection(self, conn_id: str) -> rest.Connection:
        return self._shown_connection(self._find(connections, "connection", conn_id) or missing("connection", conn_id))

    def list_connections(self, selection: Selection) -> tuple[list[rest.Connection], int]:
        with self._database.read() as conn:
            rows, total = connections.page(conn, selection.where(*self.reach.seen()))
        return list(map(self._shown_connection, rows)), total

    def _find(self, table: KeyedTable, kind: str, name: str) -> Record | None:
        check_text(f"A {kind}'s name", name)
        with self._database.read() as conn:
            row = table.get(conn, name)
        return row if row and self.reach.sees(row.team) else None

    def _remove(self, table: KeyedTable, kind: str, name: str) -> bool:
        check_text(f"A {kind}'s name", name)
        with self._database.write() as conn:
            return bool(self._locked(conn, table, kind, name)) and table.remove(conn, name)

    def _add(self, table: KeyedTable, kind: str, name: str, row: Mapping[str, Any], team: str | None) -> None:
        check_name(f"A {kind}'s name", name)
        with self._database.write() as conn:
            given = self._restored(conn, name, row, {}) | {"team": team or self.reach.team}
            if not table.add(conn, self._to_store(conn, name, given)):
                raise ConflictError(f"The {kind} {name!r} already exists")

    def _edit(self, table: KeyedTable, kind: str, name: str, changes: Mapping[str, Any], version: str | None) -> None:
        with self._database.write() as conn:
            row = self._locked(conn, table, kind, name) or missing(kind, name)
            require_version(f"The {kind} {name!r}", row, version)
            self.put(conn, table, name, row, changes)

    def _locked(self, conn: Connection, table: KeyedTable, kind: str, name: str) -> Record | None:
        """Lock a row in order to change it, and refuse one that is not the team's."""
        if row := table.get(conn, name, lock=True):
            self.require_own(kind, name, row)
        return row

    def require_own(self, kind: str, name: str, row: Record) -> None:
        self.reach.require(row.team, f"The {kind} {name!r}", "An admin can give it to a team, by its team_name.")

    def put(
        self, conn: Connection, table: KeyedTable, name: str, row: Record | None, changes: Mapping[str, Any]
    ) -> None:
        """Add a row, or change one that is locked and is the team's. A mask stands for the secret that is stored."""
        stored: dict[str, Any] = row._asdict() if row else {}
        restored = self._restored(conn, name, changes, stored)
        # A value that an editor has written is as trusted as they are.
        is_rewritten = (
            stored.get("origin") and "value" in restored and restored["value"] != self._readable(stored["value"])
        )
        if is_rewritten:
            restored["origin"] = None
        self._write(conn, table, name, row, restored)

    def in_the_clear(self, conn: Connection, row: Record) -> dict[str, Any]:
        return {column: self._whole(conn, column, text) for column, text in row._asdict().items()}

    def put_unchecked(self, conn: Connection, table: KeyedTable, name: str, fields: Mapping[str, Any]) -> None:
        """Add or change a row of any team. Its texts are whole, so nothing in them is taken for a mask."""
        table.put(conn, self._sealed(conn, {table.key: name, **fields}))

    def _write(
        self, conn: Connection, table: KeyedTable, name: str, row: Record | None, changes: Mapping[str, Any]
    ) -> None:
        changed = self._to_store(conn, name, {table.key: name, "team": row.team if row else self.reach.team, **changes})
        if row is None and table.add(conn, changed):
            return
        # Someone else may have added it meanwhile.
        row = row or self._locked(conn, table, "entry", name)
        table.put(conn, (row._asdict() if row else {}) | changed)

    def _to_store(self, conn: Connection, name: str, row: Mapping[str, Any]) -> dict[str, Any]:
        if not self.reach.owns(team := row["team"]):
            raise ForbiddenError(f"Only an admin can give {name!r} to {team_phrase(team)}")
        require_team(conn, team)
        return self._sealed(conn, row)

    def _restored(
        self, conn: Connection, name: str, changes: Mapping[str, Any], stored: Mapping[str, Any]
    ) -> dict[str, Any]:
        restored = dict(changes)
        for column, text in changes.items():
            if column in MASKED_COLUMNS and text and "*" in text:
                place, called = f"The {column} of {name!r}", name if column == "value" else column
                if old := stored.get(column):
                    restored[column] = restore(place, text, self._whole(conn, column, old), name=called)
                else:
                    refuse_masks(place, text, called)
        return restored

    def _whole(self, conn: Connection, column: str, stored: Any) -> Any:
        if stored and column in SECRET_COLUMNS:
            return self.decrypt(stored)
        if stored and column in ADDRESS_COLUMNS and envelopes.is_envelope(stored):
            return json.loads(data_keys.keyring(conn, self).open(stored).text)
        return stored

    def _shown_variable(self, row: Record) -> rest.Variable:
        value, version = self._redacted(row.key, row.value), version_of(row)
        return rest.Variable(
            key=row.key,
            value=value,
            description=row.description,
            is_encrypted=True,
            version=version,
            team_name=row.team,
        )

    def _shown_connection(self, row: Record) -> rest.Connection:
        fields = row._asdict()
        for column in fields.keys() & MASKED_COLUMNS:
            if text := fields[column]:
                fields[column] = self._redacted(column, text) if column in SECRET_COLUMNS else _shown_address(text)
        return rest.Connection(
            connection_id=fields.pop("conn_id"), team_name=fields.pop("team"), version=version_of(row), **fields
        )

    def _redacted(self, name: str, encrypted: str) -> str:
        """Decrypt and mask a secret. If its key is lost it is all mask, so that people can still see and replace it."""
        return MASK if (text := self._readable(encrypted)) is None else redact_text(text, name)

    def _readable(self, encrypted: str) -> str | None:
        try:
            return self.decrypt(encrypted)
        except ConflictError:
            return None

    def _sealed(self, conn: Connection, row: Mapping[str, Any]) -> dict[str, Any]:
        sealed = dict(row)
        for column, text in row.items():
            if isinstance(text, str) and column in SECRET_COLUMNS:
                sealed[column] = self.encrypt(text)
            elif isinstance(text, str):
                check_text(f"The {column}", text)
                if column in ADDRESS_COLUMNS and ((shown := redact_text(text)) != text or envelopes.is_envelope(text)):
                    keyring = data_keys.keyring(conn, self)
                    sealed[column] = keyring.to_envelope(json.dumps(text), json.dumps(shown), [text])
        return sealed


def _shown_address(stored: str) -> str:
    return redact_text(json.loads(envelopes.shown(stored)) if envelopes.is_envelope(stored) else stored)
