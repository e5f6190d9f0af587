"""All that opens older files, and nothing else."""
