"""The `hooklog` command: one module for each subcommand."""
