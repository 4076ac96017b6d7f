"""This package holds every patch, handler, hook and thread that we put into the user's process.

Each difference that a script can notice has a row in the table of docs/torchrun.md.
"""
