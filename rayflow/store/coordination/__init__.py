"""How components work together through the database: the lease, the outbox, RPC and heartbeats."""
