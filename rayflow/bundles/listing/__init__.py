"""Choosing which files of a folder or a project go into a snapshot."""
