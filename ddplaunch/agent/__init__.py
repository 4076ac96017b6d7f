"""This package runs one node's ranks, and reports how the job ended.

It may import `lead`, `comms` and all below `comms`.
"""
