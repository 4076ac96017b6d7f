"""This package writes the record of runs, and reads it beside what Slurm knows."""
