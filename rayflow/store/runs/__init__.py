"""DAG runs and all that belongs to them: task instances, attempts, XComs, waits, metrics and backfills."""
