"""The routes of DAG runs and of all that belongs to them: task instances, logs, XComs and approvals."""
