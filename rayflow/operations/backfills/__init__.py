"""Creating, reading, pausing and cancelling backfills."""
