"""`rayflow doctor`: checking an installation and its cluster, and saying what to mend."""
