"""What an attempt reports: its output, metrics, values and usage."""
