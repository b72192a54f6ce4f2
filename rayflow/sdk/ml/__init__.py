"""Checkpoints and metrics, for tasks that train models."""
