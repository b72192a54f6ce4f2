"""Encryption and its keys, and all that is stored under it: Variables, Connections, confs and environments."""
