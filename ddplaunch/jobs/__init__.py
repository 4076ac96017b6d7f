"""This package writes, submits and finds batch jobs.

It may import `report`, `schedulers`, `detect` and `base`.
"""
