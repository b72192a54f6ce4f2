"""Workers as detached Ray actors."""
