"""Neighbours that keep the API server busy."""

NEIGHBOURS = []
