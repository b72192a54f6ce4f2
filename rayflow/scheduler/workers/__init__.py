"""The leader's side of the cluster: starting workers and sending them batches."""
