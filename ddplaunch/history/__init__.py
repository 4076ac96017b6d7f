"""The record of runs: writing it, and reading it beside what Slurm knows."""
