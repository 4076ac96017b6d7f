"""This package turns facts into ranks, devices, networks and variables.

It may import `report`, `schedulers`, `detect` and `base`.
"""
