"""Tracing what a cached task reads, imports and starts while it runs."""
