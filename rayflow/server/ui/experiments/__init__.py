"""What the pages show of params, metrics and artifacts."""
