"""The `rayflow` command. Most subcommands call the REST API: on a server, or mounted in their own process."""
