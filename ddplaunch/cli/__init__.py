"""This package parses a command and prints its answer. Each command has a module.

It may import any package but `rank`.
"""
