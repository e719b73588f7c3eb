"""What a job needs of Slurm: its batch script, its srun command and its allocation."""
