"""This package brings a rank's process into being, and runs the script in it."""
