"""The commands for DAGs, tasks, backfills, assets and approvals."""
