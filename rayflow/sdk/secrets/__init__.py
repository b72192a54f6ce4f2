"""Variables and Connections, the files that hold them, and masking their values."""
