"""These modules turn a checked recipe into a Slurm job, and submit it."""
