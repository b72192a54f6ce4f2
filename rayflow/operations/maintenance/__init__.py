"""Deleting history, removing unused files, copying the database and changing keys."""
