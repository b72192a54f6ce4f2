"""Stands for the main branch of a project, as a server has it installed."""
