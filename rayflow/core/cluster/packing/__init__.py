"""Which of the nodes that have room for a worker it leaves most useful."""
