"""This package reads a job's settings, writes its job file, and submits that."""
