"""This package records runs, and reads the records beside what Slurm knows."""
