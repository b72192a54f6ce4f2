"""Callbacks for training libraries. Each module imports its library, so none is imported here."""
