"""Reading and changing the values that tasks pushed, and the files in them."""
