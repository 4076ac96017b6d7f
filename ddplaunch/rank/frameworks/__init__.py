"""This package has each framework save between two steps, and resume from there."""
