"""The runs that the leader holds in memory: loading, stepping and saving them."""
