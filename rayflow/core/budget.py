"""How much one pass of the scheduler takes on. The rest waits for the next pass, or is done beside the passes."""

# The rows that it reads, and again those that it changes, apart from those that workers report on.
ROWS = 4000
# What each run may still change once those are spent, so that small runs never wait for large ones.
FEW_ROWS = 50
# The runs that it loads, and likewise the ready queues, DAGs and waiting tasks that it looks at one by one.
RUNS = 100
# The time after which it creates no further run. A small run takes several passes, and waits this long in each.
CREATION_SECONDS = 0.015
