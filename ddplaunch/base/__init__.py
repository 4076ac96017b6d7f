"""This package holds the options, the errors and the utilities for processes.

It may import no other package of ours.
"""
