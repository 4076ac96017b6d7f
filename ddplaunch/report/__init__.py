"""This package defines the result of a run, and the forms in which it is written.

It may import `schedulers`, `detect` and `base`.
"""
