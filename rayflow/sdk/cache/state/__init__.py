"""The present state of what a cached result can depend on: code, values, files, packages and the environment."""
