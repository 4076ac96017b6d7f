"""This package carries messages and output between our processes.

It may import `plan`, `report`, `schedulers`, `detect` and `base`.
"""
