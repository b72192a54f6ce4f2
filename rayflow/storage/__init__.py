"""The storage root, where logs, code, big values, files and checkpoints live."""
