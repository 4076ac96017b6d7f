"""This package holds all that is known of Slurm, apart from job files."""
