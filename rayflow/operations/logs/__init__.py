"""Reading the logs of tasks."""
