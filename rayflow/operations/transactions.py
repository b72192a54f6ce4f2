"""The database as the callers of operations know it.

A caller opens a transaction, so that it can make several operations atomic, and hands the connection on. Only
operations run queries on it, which is why this module has no way to make one.
"""

from rayflow.store.db.database import OUTAGES, Connection, Database, LockedError, open_database
from rayflow.store.db.dialects import LOCK_SECONDS, is_timeout
from rayflow.store.db.paging import Record

__all__ = ["LOCK_SECONDS", "OUTAGES", "Connection", "Database", "LockedError", "Record", "is_timeout", "open_database"]
