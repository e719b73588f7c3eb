"""The `anyrank` command, with a file for each subcommand. Nothing here imports torch early."""
