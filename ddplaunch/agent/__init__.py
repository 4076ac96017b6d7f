"""This package runs one node's ranks, and has the job's last word.

It may import `lead`, `comms` and all below `comms`.
"""
