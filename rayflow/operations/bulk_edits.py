"""Creating, changing and deleting many Variables, Connections or pools in one transaction."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from rayflow.model.errors import ConflictError, InvalidError
from rayflow.operations.checks.stale_edits import require_version
from rayflow.operations.checks.text import check_name
from rayflow.operations.lookups import missing
from rayflow.operations.pools import delete_pool, put_pool
from rayflow.operations.secrets.secrets_store import SecretsStore
from rayflow.store import pools, secrets
from rayflow.store.db.database import Connection

Kind = Literal["variable", "connection", "pool"]

_TABLES = {"variable": secrets.variables, "connection": secrets.connections, "pool": pools.table}


@dataclass(frozen=True)
class BulkEdit:
    """One action on any number of entities of one kind."""

    kind: Kind
    action: Literal["create", "update", "delete"]
    if_exists: Literal["fail", "skip", "overwrite"]
    if_missing: Literal["fail", "skip"]

    def apply(
        self,
        conn: Connection,
        secrets_store: SecretsStore,
        name: str,
        version: str | None = None,
        changes: Callable[[], Mapping[str, Any]] | None = None,
    ) -> bool:
        """Apply the action to one entity, and return False if that was skipped.

        `changes` gives the fields to write. It is called only if they are written, so a skipped entity is not checked.
        """
        kind, table = self.kind, _TABLES[self.kind]
        check_name(f"A {kind}'s name", name)
        row = table.get(conn, name, lock=True)
        if row and self.action == "create" and self.if_exists != "overwrite":
            if self.if_exists == "fail":
                raise ConflictError(f"The {kind} {name!r} already exists, so nothing was changed")
            return False
        if not row and self.action != "create":
            if self.if_missing == "fail":
                missing(kind, name)
            return False
        if row and kind != "pool":
            secrets_store.require_own(kind, name, row)
        if row:
            require_version(f"The {kind} {name!r}", row, version)
        if self.action == "delete" and kind == "pool":
            delete_pool(conn, name)
        elif self.action == "delete":
            table.remove(conn, name)
        elif changes is None:
            raise InvalidError(f"To {self.action} the {kind} {name!r}, give its fields")
        elif kind == "pool":
            put_pool(conn, name, changes())
        else:
            secrets_store.put(conn, table, name, row, changes())
        return True
