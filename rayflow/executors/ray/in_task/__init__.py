"""Ray as a task's own code uses it. These modules run in the attempt's process."""
