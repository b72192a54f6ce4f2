"""Moving requests and replies within bounds of time and memory: flow control, bodies and streams."""
