"""From a checked recipe to a Slurm job."""
