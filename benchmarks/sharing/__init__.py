"""Replays a GPU trace's arrivals through the scheduler's core, under several ways of sharing a cluster."""
