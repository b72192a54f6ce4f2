"""The node agent: the daemon on each node that reads journals, ships logs and guards memory."""
