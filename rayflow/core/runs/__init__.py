"""The state of one run, and every step that changes it."""
