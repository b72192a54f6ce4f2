"""Running attempts in a worker process, and watching workers from outside. Both executors share all of it."""
