"""Checks on what people send: text, params and stale edits, and a sandbox for those that may be slow."""
