"""This package reads the machine and the script, without importing torch or running anything.

It may import `base`.
"""
