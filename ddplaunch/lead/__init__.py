"""This package decides for the whole run when it has failed, why, and what comes next.

It may import `comms` and all below it.
"""
