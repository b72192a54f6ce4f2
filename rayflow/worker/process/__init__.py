"""The processes that run DAG code.

A node's templates hold imported libraries. A worker has them fork a runner for each DAG file. The runner serves
proved attempts itself, and forks again for each of the others.
"""
