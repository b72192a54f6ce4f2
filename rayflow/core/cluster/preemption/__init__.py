"""Making room for a request by ending, preempting or moving other work."""
