"""What task instances have recorded, and comparing them by it."""
