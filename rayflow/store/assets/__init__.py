"""Assets, their events, and their links to DAGs."""
