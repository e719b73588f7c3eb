"""A module or folder for each subcommand."""
