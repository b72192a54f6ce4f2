"""Running shell commands, and keeping trigger input from becoming their syntax."""
