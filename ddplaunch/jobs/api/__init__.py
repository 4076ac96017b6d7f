"""This package submits and follows jobs from Python, through the code of the commands."""
