"""Reading assets and their events, and posting events."""
