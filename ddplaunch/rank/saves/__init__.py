"""This package writes and reads checkpoints, and keeps one run out of another's folder."""
