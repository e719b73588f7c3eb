"""anyrank report: runs as one HTML file, with no script and no link to anything else."""
