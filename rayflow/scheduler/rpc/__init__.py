"""The leader's answers to what other components ask it."""
