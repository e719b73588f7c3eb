"""The `anyrank` command and the Slurm job. Nothing here imports torch early."""
