"""Files as values: from a task's working folder to storage, and from there or elsewhere to a reader's own copy."""
