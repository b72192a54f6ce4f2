"""Executing a bundle's files to get their DAGs."""
