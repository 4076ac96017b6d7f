"""Real processes and a real Slurm for the tests."""
