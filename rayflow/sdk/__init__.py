"""What DAG authors write, and what runs it in an attempt.

From the bottom up: `secrets`, `files` and `values` are what tasks read and pass on, `definitions` is what a file
declares, `context` is what a running task sees, `bases` is what authors subclass, and `execution` runs an attempt.
"""
