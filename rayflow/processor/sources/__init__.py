"""Where a bundle's code comes from (a folder, a git repository or an upload), and noticing that it has changed."""
