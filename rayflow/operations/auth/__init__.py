"""Users, their tokens, and the audit log."""
