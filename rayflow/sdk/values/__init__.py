"""Values that pass between tasks: how they are encoded, stored and read back."""
