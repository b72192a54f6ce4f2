"""Triggering, reading, clearing and marking DAG runs and their task instances, and answering approvals."""
