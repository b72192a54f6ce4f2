"""Logging in, sessions, and the permission that each route needs."""
