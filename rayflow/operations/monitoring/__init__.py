"""What Rayflow is doing and has used: health, the cluster, state changes, GPU use and tasks' metrics."""
