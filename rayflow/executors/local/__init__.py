"""Workers as child processes of a node agent on the scheduler's own machine."""
