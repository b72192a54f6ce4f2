"""The database itself: connections, the schema and its migrations, and what differs between Postgres and SQLite."""
