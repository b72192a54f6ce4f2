"""Parsing one DAG file in a child process: both sides of it, and the fork server that starts it."""
