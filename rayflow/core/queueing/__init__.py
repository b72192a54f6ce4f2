"""Which runs and task instances go next, within which limits."""
