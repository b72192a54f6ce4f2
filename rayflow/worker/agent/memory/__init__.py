"""A node's memory: how much is left, who holds it, and who pays when it runs out."""
