"""`cache=True`: reusing a task's result while nothing that went into it has changed.

What is known before the task runs, its code and its arguments, makes a key. What it goes on to read is recorded as it
runs, kept with the result, and checked before the result is reused.
"""
