"""Reports. Each one reads records and nothing else."""
