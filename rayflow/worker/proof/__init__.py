"""Proofs that code can neither leave nor see state in its process. Whatever they do not know is unproved."""
