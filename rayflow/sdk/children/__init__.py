"""Child tasks: what `submit` does in the parent's process, and how the child's process finds what to run."""
