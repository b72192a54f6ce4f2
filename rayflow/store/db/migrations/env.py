"""Alembic's entry point. `Database.migrate` supplies the connection and owns the transaction."""

from alembic import context

from rayflow.store.db.schema import metadata

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=metadata,
    version_table="rayflow_version",
    render_as_batch=True,
)
context.run_migrations()
