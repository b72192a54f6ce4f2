"""Nodes, the workers on them, and the batches in flight on those."""
