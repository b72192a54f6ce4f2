"""Neighbours that share a node's memory, disk and workers."""

NEIGHBOURS = []
