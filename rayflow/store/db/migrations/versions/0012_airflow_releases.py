"""Each bundle's files are read as one Airflow release. The DAGs that exist keep the one that they were read as."""

import json
from collections import defaultdict

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"

LATEST_HEADERS = "SELECT dag.dag_id, dag.file, v.header FROM dag JOIN dag_version v ON v.id = dag.version_id"


def upgrade() -> None:
    table = op.create_table(
        "airflow_release",
        sa.Column("bundle", sa.Text),
        sa.Column("version", sa.Integer),
        sa.Column("source", sa.Text, nullable=False),
        sa.Column("exceptions", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("bundle", name="airflow_release_pkey"),
    )
    by_bundle: dict[str, dict[str, int]] = defaultdict(dict)
    for dag_id, file, header in op.get_bind().execute(sa.text(LATEST_HEADERS)):
        bundle = file[1:].partition("/")[0] if file.startswith("@") else "dags-folder"
        version = json.loads(header or "{}").get("airflow_version")
        if version and bundle not in ("submitted", "deployed"):
            by_bundle[bundle][dag_id] = version
    rows = []
    for bundle, versions in by_bundle.items():
        if len(set(versions.values())) == 1:
            version, exceptions = next(iter(versions.values())), {}
        else:
            version, exceptions = None, versions
        rows.append({"bundle": bundle, "version": version, "source": "upgrade", "exceptions": json.dumps(exceptions)})
    op.bulk_insert(table, rows)
