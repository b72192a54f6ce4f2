"""Immutable snapshots of code: in storage, as zip files, and as copies on a node."""
