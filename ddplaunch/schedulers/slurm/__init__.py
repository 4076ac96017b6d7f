"""All that is known of Slurm, job files aside."""
