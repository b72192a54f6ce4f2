"""The bundles that were uploaded through the API, each with its snapshot and its owner."""

from rayflow.store.db import schema
from rayflow.store.db.keyed_table import KeyedTable

table = KeyedTable(schema.upload)
